"""The Q-Former: summarises a frame's patches as a few tokens, steered by the instruction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn.functional import gelu

from datamodules.errors import require_positive
from dtp.model.blocks import Block, attend, require_whole_heads, silent_linear, split_heads


@dataclass(frozen=True, kw_only=True)
class QFormerConfig:
    queries: int = 32
    """Tokens for each step's frames."""
    layers: int = 4
    heads: int = 12
    mlp_ratio: int = 4

    def __post_init__(self) -> None:
        require_positive(self, "queries", "layers", "heads", "mlp_ratio")


class Sight(NamedTuple):
    """Patches that the queries attend to in one softmax."""

    patches: Float[Tensor, "frame patch patch_width"]
    valid: Bool[Tensor, "frame patch"] | None = None
    added: str | None = None
    """The camera, if it was added to a trained network, and so has an output layer of its own."""


class QFormerBlock(Block):
    def __init__(self, config: QFormerConfig, width: int, patch_width: int, text_width: int) -> None:
        super().__init__()
        self.heads = config.heads
        self.self_norm, self.cross_norm, self.mlp_norm = (nn.LayerNorm(width) for _ in range(3))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.self_out = nn.Linear(width, width)
        self.query = nn.Linear(width, width, bias=False)
        self.key_value = nn.Linear(patch_width, 2 * width, bias=False)
        self.cross_out = nn.Linear(width, width)
        self.up = nn.Linear(width, config.mlp_ratio * width)
        self.down = nn.Linear(config.mlp_ratio * width, width)
        self.film = nn.Linear(text_width, 2 * width)
        for linear in self.children():
            if isinstance(linear, nn.Linear):
                nn.init.xavier_uniform_(linear.weight, gain=0.0 if linear is self.film else 1.0)
                if linear.bias is not None:
                    nn.init.zeros_(linear.bias)
        self.added = nn.ModuleDict()

    def compute(self, tokens: Tensor, sights: Sequence[Sight], text: Tensor) -> Tensor:
        tokens = tokens + self.self_out(attend(*split_heads(self.qkv(self.self_norm(tokens)), 3, self.heads)))
        (query,) = split_heads(self.query(self.cross_norm(tokens)), 1, self.heads)
        for sight in sights:
            out = self.cross_out if sight.added is None else self.added[sight.added]
            key, value = split_heads(self.key_value(sight.patches), 2, self.heads)
            if sight.valid is None:
                tokens = tokens + out(attend(query, key, value))
            else:  # A softmax over nothing is not a number, so such frames attend to all, and are then dropped.
                sees = sight.valid.any(1, keepdim=True)
                mixed = attend(query, key, value, mask=(sight.valid | ~sees)[:, None, None])
                tokens = tokens + out(mixed) * sees[..., None]
        tokens = tokens + self.down(gelu(self.up(self.mlp_norm(tokens))))
        scale, shift = self.film(text)[:, None].chunk(2, -1)
        return tokens * (1 + scale) + shift


class QFormer(nn.Module):
    def __init__(self, config: QFormerConfig, width: int, patch_width: int, text_width: int) -> None:
        super().__init__()
        require_whole_heads(width, config.heads)
        self.queries = nn.Parameter(0.02 * torch.randn(config.queries, width))
        self.blocks = nn.ModuleList(QFormerBlock(config, width, patch_width, text_width) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width)

    def add_camera(self, camera: str) -> None:
        width = self.queries.shape[1]
        for block in self.blocks:
            block.get_submodule("added").add_module(camera, silent_linear(width, width))

    def forward(
        self,
        sights: Sequence[Sight],
        text: Float[Tensor, "frame text_width"],
        state: Float[Tensor, "frame width"] | None = None,
    ) -> Float[Tensor, "frame query width"]:
        tokens = self.queries.repeat(len(text), 1, 1) if state is None else self.queries + state[:, None]
        for block in self.blocks:
            tokens = block(tokens, sights, text)
        return self.norm(tokens)
