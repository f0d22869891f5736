import pytest
import torch

from dtp.model import Diffusion, Discrete, Flow, MlpDiffusion, Randomness, Trunk, TrunkConfig

CPU = torch.device("cpu")
HEADS = [
    Diffusion(prediction="action", learned_tokens=True),
    Flow(learned_tokens=True, prediction="action"),
    MlpDiffusion(prediction="action", layers=1),
    Discrete(),
]


def parts(config):
    torch.manual_seed(0)
    return Trunk(TrunkConfig(width=32, layers=1, heads=2, hidden=32, attention_dropout=0)), config.build(32, 2, 3)


@pytest.mark.parametrize("config", HEADS, ids=lambda config: type(config).__name__)
def test_a_head_learns_the_actions_that_go_with_a_prefix(config):
    trunk, head = parts(config)
    seen, actions = torch.randn(4, 2, 32), 2 * torch.rand(4, 3, 2) - 1
    optimizer = torch.optim.Adam([*trunk.parameters(), *head.parameters()], 0.01, fused=True)
    for step in range(150):
        optimizer.zero_grad()
        head.loss(trunk, trunk.read(seen), actions, Randomness(step, CPU)).mean().backward()
        optimizer.step()

    error = (head.sample(trunk, trunk.read(seen), torch.randn(4, 3, 2)) - actions).abs()

    assert error.mean() < 0.1 < (actions - actions.mean(0)).abs().mean() / 3
    assert not isinstance(config, Discrete) or error.max() <= 1 / 255


@pytest.mark.parametrize("config", HEADS, ids=lambda config: type(config).__name__)
def test_sampling_never_reads_a_value_back_from_the_device(config):
    trunk, head = (part.to("meta") for part in parts(config))

    with torch.device("meta"):
        assert head.sample(trunk, trunk.read(torch.zeros(1, 2, 32)), torch.zeros(1, 3, 2)).shape == (1, 3, 2)


@pytest.mark.parametrize("prediction", ["velocity", "action"])
@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_flow_follows_the_straight_line_that_it_was_trained_on(steps, prediction):
    head = Flow(steps=steps, prediction=prediction).build(32, 2, 3)
    clean, noise, asked = 2 * torch.rand(1, 1, 3, 2) - 1, torch.randn(1, 1, 3, 2), []

    def perfect(sample, timestep):
        noisy, target = head.corrupt(clean, noise, torch.tensor([[timestep]]))
        torch.testing.assert_close(sample, noisy)
        asked.append(timestep)
        return target

    torch.testing.assert_close(head.denoise(perfect, noise), clean)
    assert asked == {1: [99], 2: [99, 49], 3: [99, 66, 32], 4: [99, 74, 49, 24]}[steps]
