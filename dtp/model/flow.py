"""Flow matching (Lipman et al., 2023): straight paths from noise to actions, followed in a few Euler steps."""

import itertools
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from dtp.model.denoising import Denoising, DenoisingHead, Predictor
from dtp.model.interfaces import Head


@dataclass(frozen=True, kw_only=True)
class Flow(Denoising):
    steps: int = 2
    """Euler steps when sampling."""
    prediction: Literal["velocity", "action"] = "velocity"
    """What the network outputs. Small networks learn much sooner to predict the action."""

    def build(self, width: int, action_size: int, action_tokens: int) -> Head:
        return FlowHead(self, width, action_size, action_tokens)


class FlowHead(DenoisingHead):
    """Timestep t of T is (t + 1) / T of the way from the action to the noise, so the last is pure noise."""

    def __init__(self, config: Flow, width: int, action_size: int, action_tokens: int) -> None:
        super().__init__(config, width, action_size, action_tokens)
        self.config = config

    def corrupt(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        velocity, share = noise - clean, (timesteps[..., None, None] + 1) / self.config.timesteps
        return clean + share * velocity, velocity if self.config.prediction == "velocity" else clean

    def denoise(self, predict: Predictor, noise: Tensor) -> Tensor:
        sample, total, steps = noise, self.config.timesteps, self.config.steps
        levels = [round(total * left / steps) for left in range(steps, -1, -1)]
        for now, after in itertools.pairwise(levels):
            output = predict(sample, now - 1).float()
            clean = sample.sub(output, alpha=now / total) if self.config.prediction == "velocity" else output
            # Euler's step, written towards the clean estimate so that this can be clipped as DDIM's is.
            sample = clean.clamp(-1, 1).lerp(sample, after / now)
        return sample
