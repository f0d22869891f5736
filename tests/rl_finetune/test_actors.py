"""The samplers against their equations, with a denoiser whose output is a known constant."""

import math

import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from dtp.model.schedule import NoiseSchedule
from rl_finetune.networks.actors import HEADS
from rl_finetune.networks.config import NetworkConfig

# beta, alpha-bar, posterior variance, and the weights of the clean estimate and of the sample.
TABLE = [
    (0.101294, 0.898706, 0, 1, 0),
    (0.279544, 0.647478, 0.080325, 0.751749, 0.243894),
    (0.473635, 0.340810, 0.253291, 0.578157, 0.387988),
    (0.724052, 0.094046, 0.526835, 0.466573, 0.382224),
    (0.999, 0.000094, 0.905134, 0.306391, 0.028651),
]
NOISE = [0.3, -0.2, 0.1, 0.4, -0.5, 0.6]
UNIT = 0.5 * math.log(2 * math.pi * math.e)


def sample(kind, *outputs):
    """One number of motion from a head whose network always gives `outputs`: a mean, and perhaps a spread."""
    head = HEADS[kind](4, 1, NetworkConfig(hidden=(8,)), learned_variance=len(outputs) == 2)
    last = (head if kind == "direct" else head.denoiser).mlp.last
    last.weight.data.zero_()
    last.bias.data = torch.tensor(outputs)
    drawn = head(torch.ones(1, 1, 4), torch.tensor(NOISE[: head.draws]).view(-1, 1, 1, 1))
    return head, [
        float(torch.as_tensor(each).detach()) for each in (drawn.motion, drawn.final_entropy, drawn.inner_entropy)
    ]


def final_draw(mean, noise):
    """With a spread of 0, log sigma is halfway between -5 and 1."""
    motion = math.tanh(mean + math.exp(-2) * noise)
    return [motion, -2 + UNIT + math.log(1 - motion**2)]


def test_the_schedule_has_the_tables_values():
    np.testing.assert_allclose([NoiseSchedule("cosine", 5).reverse_step(k) for k in range(5)], TABLE, atol=1e-6)


@pytest.mark.parametrize("learned", [False, True])
def test_the_diffusion_head_follows_the_ancestral_sampler(learned):
    x, inner = NOISE[0], 0
    for (beta, signal, variance, c0, c1), noise in zip(TABLE[:0:-1], NOISE[1:], strict=False):
        clean = np.clip((x - math.sqrt(1 - signal) * 0.25) / math.sqrt(signal), -1, 1)
        sigma = (beta * variance) ** 0.25 if learned else math.sqrt(variance)
        x, inner = c0 * clean + c1 * x + sigma * noise, inner + math.log(sigma) + UNIT
    clean = (x - math.sqrt(1 - TABLE[0][1]) * 0.25) / math.sqrt(TABLE[0][1])

    _, drawn = sample("diffusion", *[0.25, 0.0][: 1 + learned])

    assert abs(clean) < 1
    assert drawn == pytest.approx([*final_draw(clean, NOISE[5]), inner] if learned else [clean, 0, 0], abs=1e-5)


@pytest.mark.parametrize("learned", [False, True])
def test_the_consistency_head_follows_the_multistep_sampler(learned):
    def model(x, t):
        return 0.25 / ((t - 0.002) ** 2 + 0.25) * x + 0.5 * (t - 0.002) / math.sqrt(t**2 + 0.25) * 0.25

    mean = model(80 * NOISE[0], 80)
    for t, noise in zip([60.0005, 40.001, 20.0015] if learned else [60.5, 41, 21.5, 2], NOISE[1:], strict=False):
        mean = model(mean + (math.exp(-2) if learned else math.sqrt(t**2 - 0.002**2)) * noise, t)

    _, drawn = sample("consistency", *[0.25, 0.0][: 1 + learned])

    assert drawn == pytest.approx([*final_draw(mean, NOISE[4]), 3 * (UNIT - 2)] if learned else [mean, 0, 0], abs=1e-5)


def test_the_direct_heads_squash_by_tanh():
    assert sample("direct", 0.25)[1] == pytest.approx([math.tanh(0.25), 0, 0])
    assert sample("direct", 0.25, 0.0)[1] == pytest.approx([*final_draw(0.25, NOISE[0]), 0], abs=1e-6)


@pytest.mark.parametrize("kind", HEADS)
def test_the_highest_inner_entropy_is_reached_at_the_widest_spread(kind):
    head, (_, _, inner) = sample(kind, 0.0, 30.0)
    assert inner == pytest.approx(head.highest_inner_entropy, abs=1e-5)


def test_the_final_entropy_is_on_average_that_of_a_squashed_gaussian():
    torch.manual_seed(0)
    head, _ = sample("direct", 0.5, 1.0)
    squashed = TransformedDistribution(Normal(0.5, math.exp(-5 + 6 / (1 + math.exp(-1)))), TanhTransform())

    drawn = head(torch.ones(1, 20_000, 4), torch.randn(1, 1, 20_000, 1))

    assert drawn.final_entropy.mean().item() == pytest.approx(-squashed.log_prob(drawn.motion).mean().item(), abs=0.02)


@pytest.mark.parametrize("kind", ["diffusion", "consistency"])
def test_the_split_first_layer_equals_the_joined_one_and_gradients_reach_the_first_noise(kind):
    torch.manual_seed(0)
    head = HEADS[kind](4, 2, NetworkConfig(hidden=(8, 8)), learned_variance=True)
    features, noise = torch.randn(2, 3, 4), torch.randn(head.draws, 2, 3, 2, requires_grad=True)
    time = head.denoiser.time(head.denoiser.sinusoids)[2].expand(2, 3, -1)

    head(features, noise).motion.sum().backward()

    torch.testing.assert_close(head.denoiser(features)(noise[0], 2), head.denoiser.mlp(features, time, noise[0]))
    assert noise.grad.flatten(1).abs().amax(1).min() > 0
