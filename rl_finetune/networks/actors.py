"""The three motion heads. Each turns a point's feature and some noise into a motion in [-1, 1].

Noise is an argument, `draws` vectors of it for each point, so a head is a pure function and gradients pass through
every step. A head with a learned variance ends in the final draw of SAC: a Gaussian squashed by tanh.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from dtp.model.schedule import NoiseSchedule
from rl_finetune.networks.config import NetworkConfig
from rl_finetune.networks.layers import Head

Features: TypeAlias = Float[Tensor, "batch point width"]
Noise: TypeAlias = Float[Tensor, "draw batch point motion"]
Vectors: TypeAlias = Float[Tensor, "batch point motion"]

UNIT_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)
LOG_STD_RANGE = (-5.0, 1.0)
LOWEST_NOISE, HIGHEST_NOISE, DATA_STD = 0.002, 80.0, 0.5


class Motions(NamedTuple):
    motion: Vectors
    unbounded: Vectors
    """Before the final tanh or clip."""
    final_entropy: Float[Tensor, "batch point"] | float = 0.0
    inner_entropy: Float[Tensor, "batch point"] | float = 0.0
    """Of the learned transitions before the final draw."""


class MotionHead(nn.Module):
    draws: int
    """Noise vectors that one sample takes. The last is the final draw's, if the variance is learned."""
    highest_inner_entropy = 0.0

    def __init__(self, size: int, learned_variance: bool) -> None:
        super().__init__()
        self.size, self.learned_variance = size, learned_variance
        self._outputs = 2 * size if learned_variance else size

    def imitation_loss(self, features: Features, motions: Vectors) -> Float[Tensor, ""]:
        raise NotImplementedError


class DirectHead(MotionHead):
    """One pass: HACMan's deterministic actor, or HySAC's Gaussian."""

    def __init__(self, width: int, size: int, config: NetworkConfig, learned_variance: bool) -> None:
        super().__init__(size, learned_variance)
        self.draws = int(learned_variance)
        self.mlp = Head(width, 0, config.hidden, self._outputs)

    def forward(self, features: Features, noise: Noise) -> Motions:
        output = self.mlp(features)
        mean, spread = output[..., : self.size], output[..., self.size :]
        return _final_draw(mean, spread, noise[-1]) if self.learned_variance else Motions(mean.tanh(), mean)

    def imitation_loss(self, features: Features, motions: Vectors) -> Float[Tensor, ""]:
        return _squashed_error(self.mlp(features)[..., : self.size], motions)


class Denoiser(nn.Module):
    """An MLP on a feature, a noisy motion, and one of a fixed list of times."""

    sinusoids: Tensor

    def __init__(self, width: int, size: int, outputs: int, times: Sequence[float], config: NetworkConfig) -> None:
        super().__init__()
        angles = torch.tensor(times)[:, None] * 10_000 ** (-torch.arange(8) / 7)
        self.register_buffer("sinusoids", torch.cat([angles.sin(), angles.cos()], 1), persistent=False)
        self.time = nn.Sequential(nn.Linear(16, 32), nn.Mish(), nn.Linear(32, 16))
        self.mlp = Head(width, 16 + size, config.hidden, outputs, getattr(functional, config.denoiser_activation))

    def forward(self, features: Features) -> Callable[[Vectors, int], Float[Tensor, "batch point output"]]:
        """A function of the noisy motion and the time's place in the list."""
        mlp, width = self.mlp, features.shape[-1]
        context, times = mlp.project(features, 0), mlp.project(self.time(self.sinusoids), width)
        return lambda motion, index: mlp.finish(mlp.project(motion, width + 16).add_(context).add_(times[index]))


class DiffusionHead(MotionHead):
    """DDPM's ancestral sampler. A learned variance lies between the two fixed choices (Nichol and Dhariwal, 2021)."""

    def __init__(self, width: int, size: int, config: NetworkConfig, learned_variance: bool) -> None:
        super().__init__(size, learned_variance)
        count = config.denoising_steps
        schedule = NoiseSchedule("cosine", count)
        self.steps = [schedule.reverse_step(timestep) for timestep in range(count)]
        self.draws = count + learned_variance
        self.highest_inner_entropy = size * sum(0.5 * math.log(step.beta) + UNIT_ENTROPY for step in self.steps[1:])
        self.denoiser = Denoiser(width, size, self._outputs, range(count), config)

    def forward(self, features: Features, noise: Noise) -> Motions:
        denoise, sample, log_stds = self.denoiser(features), noise[0], []
        for draw, timestep in enumerate(reversed(range(len(self.steps))), 1):
            step, output = self.steps[timestep], denoise(sample, timestep)
            predicted_noise, spread = output[..., : self.size], output[..., self.size :]
            clean = sample.sub(predicted_noise, alpha=(1 - step.signal) ** 0.5) / step.signal**0.5
            if timestep == 0:
                break
            mean = (step.clean_weight * clean.clamp(-1, 1)).add(sample, alpha=step.sample_weight)
            if self.learned_variance:
                log_stds.append(_between(0.5 * math.log(step.variance), 0.5 * math.log(step.beta), spread))
                sample = mean.addcmul(log_stds[-1].exp(), noise[draw])
            else:
                sample = mean.add(noise[draw], alpha=step.variance**0.5)
        return _final_draw(clean, spread, noise[-1], log_stds) if self.learned_variance else _clipped(clean)

    def imitation_loss(self, features: Features, motions: Vectors) -> Float[Tensor, ""]:
        """The denoising loss, at every step. Before a final draw, it is the squashed mean that has to match."""
        denoise, losses = self.denoiser(features), []
        for timestep, step in enumerate(self.steps):
            noise, signal, spread = torch.randn_like(motions), step.signal**0.5, (1 - step.signal) ** 0.5
            noisy = signal * motions + spread * noise
            predicted = denoise(noisy, timestep)[..., : self.size]
            if timestep == 0 and self.learned_variance:
                losses.append(_squashed_error((noisy - spread * predicted) / signal, motions) * (signal / spread) ** 2)
            else:
                losses.append(functional.mse_loss(predicted, noise))
        return torch.stack(losses).mean()


class ConsistencyHead(MotionHead):
    """Multistep consistency sampling (Song et al., 2023): denoise all the way, add less noise, and again."""

    def __init__(self, width: int, size: int, config: NetworkConfig, learned_variance: bool) -> None:
        super().__init__(size, learned_variance)
        self.draws = config.denoising_steps
        if learned_variance:  # At the lowest time the model is the identity, so the draw before it is the final one.
            self.times = torch.linspace(HIGHEST_NOISE, LOWEST_NOISE, self.draws)[:-1].tolist()
            self.highest_inner_entropy = size * (len(self.times) - 1) * (LOG_STD_RANGE[1] + UNIT_ENTROPY)
        else:
            self.times = torch.linspace(HIGHEST_NOISE, 2, self.draws).tolist()
        self.denoiser = Denoiser(width, size, self._outputs, self.times, config)

    def forward(self, features: Features, noise: Noise) -> Motions:
        denoise, sample, log_stds = self.denoiser(features), HIGHEST_NOISE * noise[0], []
        for index, time in enumerate(self.times):
            output = denoise(sample, index)
            mean, spread = self._clean(sample, output, time), output[..., self.size :]
            if index + 1 == len(self.times):
                break
            if self.learned_variance:
                log_stds.append(_between(*LOG_STD_RANGE, spread))
                sample = mean.addcmul(log_stds[-1].exp(), noise[index + 1])
            else:
                sample = mean.add(noise[index + 1], alpha=math.sqrt(self.times[index + 1] ** 2 - LOWEST_NOISE**2))
        return _final_draw(mean, spread, noise[-1], log_stds) if self.learned_variance else _clipped(mean)

    def imitation_loss(self, features: Features, motions: Vectors) -> Float[Tensor, ""]:
        """From every time, the model must give back the motion that was noised."""
        denoise, losses = self.denoiser(features), []
        for index, time in enumerate(self.times):
            noisy = motions + time * torch.randn_like(motions)
            mean = self._clean(noisy, denoise(noisy, index), time)
            is_squashed = self.learned_variance and index + 1 == len(self.times)
            losses.append(_squashed_error(mean, motions) if is_squashed else functional.mse_loss(mean, motions))
        return torch.stack(losses).mean()

    def _clean(self, sample: Vectors, output: Tensor, time: float) -> Vectors:
        skip = DATA_STD**2 / ((time - LOWEST_NOISE) ** 2 + DATA_STD**2)
        scale = DATA_STD * (time - LOWEST_NOISE) / math.hypot(time, DATA_STD)
        return (skip * sample).add(output[..., : self.size], alpha=scale)


HEADS = {"direct": DirectHead, "diffusion": DiffusionHead, "consistency": ConsistencyHead}


def _between(low: float, high: float, logit: Tensor) -> Tensor:
    return low + (high - low) * logit.sigmoid()


def _squashed_error(mean: Vectors, motions: Vectors) -> Float[Tensor, ""]:
    """A tanh never reaches 1, and an actor that was driven there would have no gradient left for RL."""
    return functional.mse_loss(mean.tanh(), motions.clamp(-0.95, 0.95))


def _clipped(mean: Vectors) -> Motions:
    return Motions(mean.clamp(-1, 1), mean)


def _final_draw(mean: Vectors, spread: Vectors, noise: Vectors, inner_log_stds: Sequence[Vectors] = ()) -> Motions:
    log_std = _between(*LOG_STD_RANGE, spread)
    unbounded = mean.addcmul(log_std.exp(), noise)
    log_slope = 2 * (math.log(2) - unbounded - functional.softplus(-2 * unbounded))  # log(1 - tanh^2), stably.
    inner = (torch.cat(list(inner_log_stds), -1) + UNIT_ENTROPY).sum(-1) if inner_log_stds else 0.0
    return Motions(unbounded.tanh(), unbounded, (log_std + UNIT_ENTROPY + log_slope).sum(-1), inner)
