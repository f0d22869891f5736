"""A small text encoder that learns from the demonstrations alone, for when there is nothing to download."""

from dataclasses import dataclass

from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from datamodules.errors import require_positive
from dtp.model.interfaces import TextConfig, TextEncoder
from dtp.model.tokens import VOCABULARY


@dataclass(frozen=True, kw_only=True)
class Words(TextConfig):
    width: int = 64

    def __post_init__(self) -> None:
        require_positive(self, "width")

    def build(self) -> TextEncoder:
        return WordEncoder(self.width)


class WordEncoder(TextEncoder):
    """Each token has a fixed random code, and an MLP learns what the codes mean.

    A learned table would cost the optimiser more than the rest of a small network. Word order is left to the trunk.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.codes = nn.Embedding(VOCABULARY, width).requires_grad_(False)
        self.meaning = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width), nn.LayerNorm(width)
        )

    def forward(
        self, tokens: Int[Tensor, "batch token"], valid: Bool[Tensor, "batch token"]
    ) -> Float[Tensor, "batch token width"]:
        return self.meaning(self.codes(tokens))
