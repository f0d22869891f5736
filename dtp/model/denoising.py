"""What diffusion and flow matching share: the trunk predicts from a timestep token and the noisy actions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from datamodules.errors import InputError, require_positive
from dtp.model.interfaces import Head, HeadConfig
from dtp.model.randomness import Randomness
from dtp.model.trunk import Prefix, Trunk

Predictor: TypeAlias = Callable[[Tensor, Tensor | int], Tensor]
"""From noisy actions of (window, draw, token, action), and their timesteps, to the prediction."""


@dataclass(frozen=True, kw_only=True)
class Denoising(HeadConfig, ABC):
    timesteps: int = 100
    learned_tokens: bool = False
    """Whether actions enter through a learned layer, plus a learned token for each step, instead of padded with zeros.

    A small trunk is slow to tell the steps apart from their rotary positions alone.
    """
    draws: int = 4
    """Noise draws that each training window gets behind its one prefix."""
    steps: int = 10
    """Denoising steps when sampling."""

    def __post_init__(self) -> None:
        require_positive(self, "timesteps", "draws")
        if not 1 <= self.steps <= self.timesteps:
            raise InputError(f"steps must be from 1 to timesteps ({self.timesteps}), got {self.steps}.")


class _LearnedTokens(nn.Module):
    def __init__(self, width: int, action_size: int, action_tokens: int) -> None:
        super().__init__()
        self.action = nn.Linear(action_size, width, bias=False)
        self.steps = nn.Parameter(torch.randn(action_tokens, width))

    def forward(self, actions: Tensor) -> Tensor:
        return self.action(actions) + self.steps


class DenoisingHead(Head, ABC):
    timestep_tokens: Tensor

    def __init__(self, config: Denoising, width: int, action_size: int, action_tokens: int) -> None:
        super().__init__()
        if action_size > width:
            raise InputError(f"An action of {action_size} numbers does not fit a trunk of width {width}.")
        self.draws = config.draws
        self.embed: nn.Module = nn.ZeroPad1d((0, width - action_size))
        if config.learned_tokens:
            self.embed = _LearnedTokens(width, action_size, action_tokens)
        self.output = nn.Linear(width, action_size, bias=False)
        nn.init.normal_(self.output.weight, std=0.02)
        angles = torch.arange(config.timesteps)[:, None] * 10_000 ** -torch.linspace(0, 1, width // 2)
        self.register_buffer("timestep_tokens", torch.cat([angles.sin(), angles.cos()], 1), persistent=False)

    @abstractmethod
    def corrupt(self, clean: Tensor, noise: Tensor, timesteps: Int[Tensor, "window draw"]) -> tuple[Tensor, Tensor]:
        """The noisy actions, and what the network should predict from them."""

    @abstractmethod
    def denoise(self, predict: Predictor, noise: Tensor) -> Tensor: ...

    def predictor(self, trunk: Trunk, prefix: Prefix, draws: int, tokens: int) -> Predictor:
        run = trunk.continuation(prefix, draws, 1 + tokens)

        def predict(noisy: Tensor, timesteps: Tensor | int) -> Tensor:
            time = self.timestep_tokens[timesteps].expand(len(noisy), draws, -1)[:, :, None]
            return self.output(run(torch.cat([time, self.embed(noisy)], 2))[:, :, 1:])

        return predict

    def loss(
        self, trunk: Trunk, prefix: Prefix, actions: Float[Tensor, "window token action"], randomness: Randomness
    ) -> Float[Tensor, "window token"]:
        (windows, tokens, size), total = actions.shape, len(self.timestep_tokens)
        timesteps = (randomness.uniform(windows, self.draws) * total).long().clamp(max=total - 1)
        noisy, target = self.corrupt(actions[:, None], randomness.normal(windows, self.draws, tokens, size), timesteps)
        predicted = self.predictor(trunk, prefix, self.draws, tokens)(noisy, timesteps)
        return (predicted.float() - target).square().mean((1, 3))

    def sample(
        self, trunk: Trunk, prefix: Prefix, noise: Float[Tensor, "window token action"]
    ) -> Float[Tensor, "window token action"]:
        return self.denoise(self.predictor(trunk, prefix, 1, noise.shape[1]), noise[:, None])[:, 0]
