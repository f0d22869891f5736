"""The paper's head: the trunk itself denoises the actions, as tokens after a timestep token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from datamodules.errors import InputError, require_positive
from dtp.model.interfaces import Head, HeadConfig
from dtp.model.randomness import Randomness
from dtp.model.schedule import Betas, NoiseSchedule, Prediction, Spacing
from dtp.model.trunk import Prefix, Trunk


@dataclass(frozen=True, kw_only=True)
class Diffusion(HeadConfig):
    betas: Betas = "cosine"
    timesteps: int = 100
    prediction: Prediction = "noise"
    """What the network outputs. Small networks learn much sooner to predict the action."""
    learned_tokens: bool = False
    """Whether actions enter through a learned layer, plus a learned token for each step, instead of padded with zeros.

    A small trunk is slow to tell the steps apart from their rotary positions alone.
    """
    draws: int = 4
    """Noise draws that each training window gets behind its one prefix."""
    steps: int = 10
    """DDIM steps when sampling."""
    spacing: Spacing = "trailing"

    def __post_init__(self) -> None:
        require_positive(self, "timesteps", "draws")
        if not 1 <= self.steps <= self.timesteps:
            raise InputError(f"steps must be from 1 to timesteps ({self.timesteps}), got {self.steps}.")

    def build(self, width: int, action_size: int, action_tokens: int) -> Head:
        if action_size > width:
            raise InputError(f"An action of {action_size} numbers does not fit a trunk of width {width}.")
        return DiffusionHead(self, width, action_size, action_tokens)


class _LearnedTokens(nn.Module):
    def __init__(self, width: int, action_size: int, action_tokens: int) -> None:
        super().__init__()
        self.action = nn.Linear(action_size, width, bias=False)
        self.steps = nn.Parameter(torch.randn(action_tokens, width))

    def forward(self, actions: Tensor) -> Tensor:
        return self.action(actions) + self.steps


class DiffusionHead(Head):
    timestep_tokens: Tensor

    def __init__(self, config: Diffusion, width: int, action_size: int, action_tokens: int) -> None:
        super().__init__()
        self.config = config
        self.schedule = NoiseSchedule(config.betas, config.timesteps)
        self.embed: nn.Module = nn.ZeroPad1d((0, width - action_size))
        if config.learned_tokens:
            self.embed = _LearnedTokens(width, action_size, action_tokens)
        self.output = nn.Linear(width, action_size, bias=False)
        nn.init.normal_(self.output.weight, std=0.02)
        angles = torch.arange(config.timesteps)[:, None] * 10_000 ** -torch.linspace(0, 1, width // 2)
        self.register_buffer("timestep_tokens", torch.cat([angles.sin(), angles.cos()], 1), persistent=False)

    def predictor(
        self, trunk: Trunk, prefix: Prefix, draws: int, tokens: int
    ) -> Callable[[Tensor, Tensor | int], Tensor]:
        """A function from noisy actions (window, draw, token, action) and their timesteps to the prediction."""
        run = trunk.continuation(prefix, draws, 1 + tokens)

        def predict(noisy: Tensor, timesteps: Tensor | int) -> Tensor:
            time = self.timestep_tokens[timesteps].expand(len(noisy), draws, -1)[:, :, None]
            return self.output(run(torch.cat([time, self.embed(noisy)], 2))[:, :, 1:])

        return predict

    def loss(
        self, trunk: Trunk, prefix: Prefix, actions: Float[Tensor, "window token action"], randomness: Randomness
    ) -> Float[Tensor, "window token"]:
        config, (windows, tokens, size) = self.config, actions.shape
        timesteps = (
            (randomness.uniform(windows, config.draws) * config.timesteps).long().clamp(max=config.timesteps - 1)
        )
        noise, clean = randomness.normal(windows, config.draws, tokens, size), actions[:, None]
        predict = self.predictor(trunk, prefix, config.draws, tokens)
        predicted = predict(self.schedule.add_noise(clean, noise, timesteps), timesteps)
        return (predicted.float() - (noise if config.prediction == "noise" else clean)).square().mean((1, 3))

    def sample(
        self, trunk: Trunk, prefix: Prefix, noise: Float[Tensor, "window token action"]
    ) -> Float[Tensor, "window token action"]:
        timesteps = self.schedule.sampling_timesteps(self.config.steps, self.config.spacing)
        predict = self.predictor(trunk, prefix, 1, noise.shape[1])
        return self.schedule.ddim(predict, noise[:, None], timesteps, self.config.prediction)[:, 0]
