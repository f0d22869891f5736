"""The DDPM noise schedule (Ho et al., 2020) and the DDIM sampler (Song et al., 2021)."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import torch
from jaxtyping import Int
from torch import Tensor, nn

Betas: TypeAlias = Literal["cosine", "linear"]
Prediction: TypeAlias = Literal["noise", "action"]
Spacing: TypeAlias = Literal["trailing", "leading"]


class ReverseStep(NamedTuple):
    """One ancestral step: a Gaussian whose mean mixes the clean estimate and the current sample."""

    beta: float
    signal: float
    variance: float
    clean_weight: float
    sample_weight: float


class NoiseSchedule(nn.Module):
    signal: Tensor
    """The share of the variance that is still signal at each timestep: alpha-bar in the papers."""

    def __init__(self, kind: Betas, timesteps: int) -> None:
        super().__init__()
        if kind == "linear":
            betas = torch.linspace(1e-4, 0.02, timesteps)
        else:  # Nichol and Dhariwal, 2021.
            curve = ((torch.arange(timesteps + 1).double() / timesteps + 0.008) / 1.008 * math.pi / 2).cos() ** 2
            betas = (1 - curve[1:] / curve[:-1]).clamp(max=0.999).float()
        self.register_buffer("signal", (1 - betas).cumprod(0), persistent=False)
        self._signal: list[float] = self.signal.tolist()

    def add_noise(self, clean: Tensor, noise: Tensor, timesteps: Int[Tensor, "*batch"]) -> Tensor:
        signal = self.signal[timesteps].reshape(timesteps.shape + (1,) * (noise.ndim - timesteps.ndim))
        return signal.sqrt() * clean + (1 - signal).sqrt() * noise

    def reverse_step(self, timestep: int) -> ReverseStep:
        """Equation 7 of Ho et al."""
        now, before = self._signal[timestep], self._signal[timestep - 1] if timestep else 1.0
        beta = 1 - now / before
        share = (1 - before) / (1 - now)
        return ReverseStep(beta, now, beta * share, beta * before**0.5 / (1 - now), (1 - beta) ** 0.5 * share)

    def sampling_timesteps(self, steps: int, spacing: Spacing) -> list[int]:
        """`trailing` starts at the last timestep. `leading`, the authors', takes pure noise for an earlier one."""
        total = len(self._signal)
        if spacing == "leading":
            return [step * (total // steps) for step in reversed(range(steps))]
        return [round(total - step * total / steps) - 1 for step in range(steps)]

    def ddim(
        self, predict: Callable[[Tensor, int], Tensor], noise: Tensor, timesteps: list[int], prediction: Prediction
    ) -> Tensor:
        """Deterministic sampling. The clean estimate is clipped to [-1, 1], and the noise estimate is not redone."""
        sample, levels = noise, [self._signal[timestep] for timestep in timesteps]
        for timestep, now, after in zip(timesteps, levels, [*levels[1:], 1.0], strict=True):
            output = predict(sample, timestep).float()
            if prediction == "noise":
                clean, noise = sample.sub(output, alpha=(1 - now) ** 0.5) / now**0.5, output
            else:
                clean, noise = output, sample.sub(output, alpha=now**0.5) / (1 - now) ** 0.5
            sample = (after**0.5 * clean.clamp(-1, 1)).add(noise, alpha=(1 - after) ** 0.5)
        return sample
