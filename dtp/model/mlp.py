"""The paper's first baseline: the trunk runs once, and a small MLP denoises each action from the trunk's output."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from datamodules.errors import require_positive
from dtp.model.blocks import Block, silent_linear
from dtp.model.denoising import Predictor
from dtp.model.diffusion import Diffusion, DiffusionHead
from dtp.model.interfaces import Head
from dtp.model.trunk import Prefix, Trunk


@dataclass(frozen=True, kw_only=True)
class MlpDiffusion(Diffusion):
    layers: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "layers")

    def build(self, width: int, action_size: int, action_tokens: int) -> Head:
        return MlpDiffusionHead(self, width, action_size, action_tokens)


def _adaptive_norm(hidden: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return layer_norm(hidden, hidden.shape[-1:]) * (1 + scale) + shift


class _AdaptiveBlock(Block):
    """A residual MLP whose norm and gate depend on a condition. It starts as the identity (Peebles and Xie, 2023)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = silent_linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def compute(self, hidden: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(condition).chunk(3, -1)
        return hidden + gate * self.down(silu(self.up(_adaptive_norm(hidden, shift, scale))))


class MlpDiffusionHead(DiffusionHead):
    def __init__(self, config: MlpDiffusion, width: int, action_size: int, action_tokens: int) -> None:
        super().__init__(config, width, action_size, action_tokens)
        self.queries = nn.Parameter(torch.randn(action_tokens, width))
        self.time, self.condition = nn.Linear(width, width), nn.Linear(width, width)
        self.blocks = nn.ModuleList(_AdaptiveBlock(width) for _ in range(config.layers))
        self.modulation = nn.Linear(width, 2 * width)

    def predictor(self, trunk: Trunk, prefix: Prefix, draws: int, tokens: int) -> Predictor:
        seen = self.condition(trunk.answer(prefix, self.queries))[:, None]

        def predict(noisy: Tensor, timesteps: Tensor | int) -> Tensor:
            time = self.time(self.timestep_tokens[timesteps]).expand(len(noisy), draws, -1)[:, :, None]
            hidden, condition = self.embed(noisy), silu(seen + time)
            for block in self.blocks:
                hidden = block(hidden, condition)
            return self.output(_adaptive_norm(hidden, *self.modulation(condition).chunk(2, -1)))

        return predict
