import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from datamodules import InputError
from dtp import Policy
from dtp.model import ClipText
from dtp.model.text import Text
from dtp.policy.dita import import_dita
from tests.conftest import shared

NO_DOWNLOAD = ClipText(pretrained=None, layers=1)


def their_layout():
    """The names and shapes in the authors' checkpoints."""
    width = 768

    def linear(name, rows, columns=width, bias=True):
        return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})

    def norms(*names):
        return {f"{name}.{kind}": (width,) for name in names for kind in ("weight", "bias")}

    def repeat(prefix, count, block):
        return {f"{prefix}.{n}.{name}": shape for n in range(count) for name, shape in block.items()}

    mlp = linear("mlp.fc1", 3072) | linear("mlp.fc2", width, 3072)
    vision = {"cls_token": (1, 1, width), "reg_token": (1, 4, width), "pos_embed": (1, 256, width)} | norms("norm")
    vision |= {"patch_embed.proj.weight": (width, 3, 14, 14), "patch_embed.proj.bias": (width,)}
    block = linear("attn.qkv", 2304) | linear("attn.proj", width) | {"ls1.gamma": (width,), "ls2.gamma": (width,)}
    vision |= repeat("blocks", 12, block | norms("norm1", "norm2") | mlp)
    block = linear("self_attn.qkv", 2304, bias=False) | linear("cross_attn.q", width, bias=False)
    block |= linear("cross_attn.kv", 1536, bias=False) | norms("norm1", "norm1_1", "norm2") | mlp
    for name in ("self_attn.proj", "cross_attn.proj", "film_layer._projection_add", "film_layer._projection_mult"):
        block |= linear(name, width)
    qformer = {"queries": (1, 32, width), "num_iter": (1,)} | norms("norm") | repeat("blocks", 4, block)
    block = {f"self_attn.{x}_proj.weight": (width, width) for x in "qkvo"}
    block |= {
        "mlp.gate_proj.weight": (2048, width),
        "mlp.up_proj.weight": (2048, width),
        "mlp.down_proj.weight": (width, 2048),
    }
    block |= {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    trunk = repeat("model.layers", 12, block) | {"model.norm.weight": (width,), "lm_head.weight": (7, width)}
    parts = {"image_tokenizer.tokenizer": vision, "image_tokenizer.qformer": qformer, "transformer": trunk}
    return {f"{prefix}.{name}": shape for prefix, part in parts.items() for name, shape in part.items()}


def draw(seed, name, shape):
    return np.random.RandomState(zlib.crc32(f"{seed}:{name}".encode())).standard_normal(shape)


def golden_weight(seed, name, shape):
    values = draw(seed, name, shape)
    if name.endswith(".weight") and len(shape) > 1:
        return torch.tensor(values / np.sqrt(np.prod(shape[1:])), dtype=torch.float32)
    return torch.tensor(0.1 * values + name.endswith((".weight", ".gamma")), dtype=torch.float32)


def test_the_layout_above_is_the_real_one():
    real = json.loads(shared("dita/state_dict_layout.json").read_text())

    assert their_layout() == {name: tuple(shape) for name, shape in real.items()}


@pytest.mark.parametrize(("preset", "file"), [("dita-calvin", "golden_cosine100"), ("dita-oxe", "golden_linear1000")])
def test_imported_weights_reproduce_the_authors_outputs(preset, file, tmp_path):
    golden = json.loads((Path(__file__).parents[1] / "data" / f"{file}.json").read_text())
    seed, checkpoint, statistics = golden["seed"], tmp_path / "theirs.pth", tmp_path / "statistics.json"
    torch.save(
        {"parameter": {name: golden_weight(seed, name, shape) for name, shape in their_layout().items()}}, checkpoint
    )
    high = [0.03] * 4 + [0.0, 0.1, 1.0]  # Like Fanuc's pitch, the fifth column nearly never moves.
    action = {"q01": [-x for x in high], "q99": high, "min": [-2] * 7, "max": [1] * 7, "mean": [0] * 7, "std": [1] * 7}
    statistics.write_text(json.dumps({"bridge_orig": {"action": action}}))
    policy = Policy(
        import_dita(checkpoint, preset, statistics=statistics if preset == "dita-oxe" else None, text=NO_DOWNLOAD),
        device="cpu",
    )
    checkpoint.unlink()
    shapes = {"image": (1, 2, 3, 224, 224), "text": (1, 77, 768), "noise": (1, golden["action_tokens"], 7)}
    images, states, noise = (
        torch.tensor(draw(seed, name, shape), dtype=torch.float32) for name, shape in shapes.items()
    )
    network, text = policy.network, Text(states, torch.ones(1, 77, dtype=torch.bool))

    with torch.no_grad():
        tokens = network.frame_tokens({"primary": images[0]}, text.summary().expand(2, -1))
        prefix = network.trunk.read(tokens.flatten(0, 1)[None], prefix=network.text_prefix(text))
        predicted = network.head.predictor(network.trunk, prefix, 1, noise.shape[1])(noise[:, None], golden["timestep"])
    outputs = {
        "image_tokens_first8": tokens[..., :8],
        "predicted_noise": predicted[0, 0],
        "ddim_actions": network.sample(images, states, noise)[0],
    }

    for name, output in outputs.items():
        torch.testing.assert_close(output, torch.tensor(golden[name]), atol=1e-3, rtol=0)
    limits = [0.02] * 3 + [0.05] * 3 + [1] if preset == "dita-calvin" else high
    assert (
        np.abs(policy.act({"primary": np.zeros((200, 200, 3), np.uint8)}, "open the drawer")) <= np.float32(limits)
    ).all()


def test_a_checkpoint_of_another_architecture_is_refused_by_name(tmp_path):
    weights = {name: torch.zeros(1).expand(shape) for name, shape in their_layout().items()}
    torch.save({"parameter": weights | {"diffuse_action_head.weight": torch.zeros(2, 2)}}, tmp_path / "other.pth")

    with pytest.raises(InputError, match=r"diffuse_action_head\.weight is unexpected"):
        import_dita(tmp_path / "other.pth", "dita-calvin", text=NO_DOWNLOAD)


def test_a_checkpoint_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"parameter": MakesAFolder()}, tmp_path / "bad.pth")

    with pytest.raises(InputError, match="could run code"):
        import_dita(tmp_path / "bad.pth", "dita-calvin")
    assert not (tmp_path / "made").exists()
