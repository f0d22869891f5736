"""The paper's second baseline: each number of an action is one of so many bins, and the trunk classifies it."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from datamodules.errors import require_at_least
from dtp.model.interfaces import Head, HeadConfig
from dtp.model.randomness import Randomness
from dtp.model.trunk import Prefix, Trunk


@dataclass(frozen=True, kw_only=True)
class Discrete(HeadConfig):
    bins: int = 256
    """Evenly spaced from -1 to 1, both included."""

    def __post_init__(self) -> None:
        require_at_least(2, bins=self.bins)

    def build(self, width: int, action_size: int, action_tokens: int) -> Head:
        return DiscreteHead(self.bins, width, action_size, action_tokens)


class DiscreteHead(Head):
    """One token for each step gives all its numbers at once. Sampling takes the likeliest bins, and no noise."""

    def __init__(self, bins: int, width: int, action_size: int, action_tokens: int) -> None:
        super().__init__()
        self.bins, self.spacing = bins, 2 / (bins - 1)
        self.queries = nn.Parameter(torch.randn(action_tokens, width))
        self.classes = nn.Linear(width, action_size * bins)

    def loss(
        self, trunk: Trunk, prefix: Prefix, actions: Float[Tensor, "window token action"], randomness: Randomness
    ) -> Float[Tensor, "window token"]:
        target = ((actions.clamp(-1, 1) + 1) / self.spacing).round().long()
        return -self._logits(trunk, prefix).log_softmax(-1).gather(-1, target[..., None]).mean((2, 3))

    def sample(
        self, trunk: Trunk, prefix: Prefix, noise: Float[Tensor, "window token action"]
    ) -> Float[Tensor, "window token action"]:
        return self._logits(trunk, prefix).argmax(-1) * self.spacing - 1

    def _logits(self, trunk: Trunk, prefix: Prefix) -> Float[Tensor, "window token action bin"]:
        return self.classes(trunk.answer(prefix, self.queries)).float().unflatten(-1, (-1, self.bins))
