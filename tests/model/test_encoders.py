import pytest
import torch
from safetensors.torch import save_file
from transformers import CLIPTextConfig, CLIPTextModel, Dinov2WithRegistersConfig, Dinov2WithRegistersModel

from datamodules import InputError
from dtp.model import ClipText, Dinov2
from dtp.model.clip import WEIGHTS
from dtp.model.text import TextReader
from dtp.model.tokens import END_OF_TEXT, token_ids, tokenize

CPU = torch.device("cpu")
SMALL_CLIP = {"width": 32, "layers": 2, "heads": 4}


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module.eval()


@pytest.fixture
def clip_pair(tmp_path):
    config = CLIPTextConfig(hidden_size=32, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
    model = randomised(CLIPTextModel(config))
    theirs = {name.removeprefix("text_model."): tensor for name, tensor in model.state_dict().items()}
    weights = {
        "token_embedding.weight": theirs["embeddings.token_embedding.weight"],
        "positional_embedding": theirs["embeddings.position_embedding.weight"],
        "visual.proj": torch.zeros(1),
    }
    for kind in ("weight", "bias"):
        weights[f"ln_final.{kind}"] = theirs[f"final_layer_norm.{kind}"]
        for n in range(2):
            old, new = f"encoder.layers.{n}", f"transformer.resblocks.{n}"
            weights[f"{new}.attn.in_proj_{kind}"] = torch.cat(
                [theirs[f"{old}.self_attn.{x}_proj.{kind}"] for x in "qkv"]
            )
            names = {
                "attn.out_proj": "self_attn.out_proj",
                "ln_1": "layer_norm1",
                "ln_2": "layer_norm2",
                "mlp.c_fc": "mlp.fc1",
                "mlp.c_proj": "mlp.fc2",
            }
            weights |= {f"{new}.{ours}.{kind}": theirs[f"{old}.{name}.{kind}"] for ours, name in names.items()}
    save_file(weights, tmp_path / WEIGHTS)
    encoder = ClipText(pretrained=str(tmp_path), **SMALL_CLIP).build()
    encoder.load_pretrained()
    return encoder, model


def test_all_77_states_equal_transformers_clip_with_an_attention_mask(clip_pair):
    encoder, model = clip_pair
    instructions = ["open the drawer", "Put the carrot on the plate, then close the lid."]
    tokens, valid = tokenize(instructions, 77, CPU)

    text = TextReader(encoder, read_padding=True)(instructions, CPU)

    assert tokens[0].tolist() == [49406, 1488, 518, 23219] + [END_OF_TEXT] * 73
    assert text.valid.all()
    torch.testing.assert_close(text.states, model(input_ids=tokens, attention_mask=valid.long()).last_hidden_state)


def test_trimming_keeps_the_real_states_and_the_cache_stays_bounded(clip_pair):
    encoder, _ = clip_pair
    reader, instructions = (
        TextReader(encoder, read_padding=False, cache_bytes=2000),
        [f"go {'far ' * n}" for n in range(12)],
    )
    whole = TextReader(encoder, read_padding=True)(instructions, CPU)

    for _ in range(2):
        text = reader(instructions, CPU)
        assert text.valid.sum(1).tolist() == list(range(3, 15))
        torch.testing.assert_close(text.states[text.valid], whole.states[:, :14][text.valid])
        assert 0 < sum(states.nbytes for states in reader._cache.values()) <= 2000


def test_77_tokens_pass_and_78_are_refused():
    assert len(token_ids("go " * 75)) == 77
    with pytest.raises(InputError, match="has 78 tokens; the limit is 77"):
        token_ids("go " * 76)


def test_dinov2_equals_transformers_at_another_resolution(tmp_path):
    config = Dinov2WithRegistersConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=4, patch_size=14, image_size=98
    )
    model = randomised(Dinov2WithRegistersModel(config))
    model.save_pretrained(tmp_path)
    encoder = Dinov2(pretrained=str(tmp_path), width=32, layers=2, heads=4).build(56, 8).eval()
    images = torch.randn(2, 3, 56, 56)

    encoder.load_pretrained()

    torch.testing.assert_close(encoder(images, torch.zeros(2, 8)), model(images).last_hidden_state[:, 5:])
    with pytest.raises(InputError, match="do not fit the network"):
        Dinov2(pretrained=str(tmp_path), width=32, layers=3, heads=4).build(56, 8).load_pretrained()


@pytest.mark.hub
def test_the_real_backbones_equal_their_libraries():
    import open_clip

    vision, text = Dinov2().build(224, 768).eval(), ClipText().build().eval()
    vision.load_pretrained()
    text.load_pretrained()
    images, (tokens, valid) = torch.randn(1, 3, 224, 224), tokenize(["open the drawer"], 77, CPU)
    clip = open_clip.create_model("ViT-L-14-quickgelu", pretrained="openai").eval()

    with torch.no_grad():
        expected = Dinov2WithRegistersModel.from_pretrained(Dinov2().pretrained)(images).last_hidden_state[:, 5:]
        torch.testing.assert_close(vision(images, torch.zeros(1, 768)), expected, atol=1e-3, rtol=0)
        pooled = text(tokens, valid)[:, 4] @ clip.text_projection
        torch.testing.assert_close(pooled, clip.encode_text(open_clip.tokenize("open the drawer")), atol=1e-4, rtol=0)
