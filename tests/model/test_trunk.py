import pytest
import torch
from transformers import LlamaConfig, LlamaModel

from dtp.model import Trunk, TrunkConfig
from dtp.policy.dita import rename_weights


@pytest.fixture
def pair():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
    llama = LlamaModel(LlamaConfig(vocab_size=4, rms_norm_eps=1e-6, **sizes)).eval()
    for parameter in llama.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    weights = rename_weights(
        {name: tensor for name, tensor in llama.state_dict(prefix="transformer.model.").items() if "embed" not in name}
    )
    trunk = Trunk(TrunkConfig(width=32, hidden=48, layers=3, heads=4)).eval()
    trunk.load_state_dict({name.removeprefix("trunk."): tensor for name, tensor in weights.items()})
    return trunk, lambda tokens: llama(inputs_embeds=tokens).last_hidden_state


def test_each_branch_after_a_prefix_equals_llama_on_the_whole_sequence(pair):
    trunk, llama = pair
    text, frames, branches = torch.randn(2, 5, 32), torch.randn(2, 6, 32), torch.randn(2, 3, 4, 32)

    outputs = trunk.continuation(trunk.read(frames, prefix=trunk.read(text)), 3, 4)(branches)

    for branch in range(3):
        torch.testing.assert_close(outputs[:, branch], llama(torch.cat([text, frames, branches[:, branch]], 1))[:, -4:])


def test_padding_is_neither_seen_nor_counted_as_a_position(pair):
    trunk, llama = pair
    text, actions, lengths = torch.randn(2, 7, 32), torch.randn(2, 1, 4, 32), [2, 7]

    outputs = trunk.continuation(trunk.read(text, torch.arange(7) < torch.tensor(lengths)[:, None]), 1, 4)(actions)

    for row, length in enumerate(lengths):
        torch.testing.assert_close(
            outputs[row, 0], llama(torch.cat([text[row, :length], actions[row, 0]])[None])[0, -4:]
        )
