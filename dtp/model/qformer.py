"""The Q-Former: summarises a frame's patches as a few tokens, steered by the instruction."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import gelu

from datamodules.errors import require_positive
from dtp.model.blocks import Block, attend, require_whole_heads, split_heads


@dataclass(frozen=True, kw_only=True)
class QFormerConfig:
    queries: int = 32
    """Tokens for each step's frames."""
    layers: int = 4
    heads: int = 12
    mlp_ratio: int = 4

    def __post_init__(self) -> None:
        require_positive(self, "queries", "layers", "heads", "mlp_ratio")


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

    def compute(self, tokens: Tensor, patches: Tensor, text: Tensor) -> Tensor:
        tokens = tokens + self.self_out(attend(*split_heads(self.qkv(self.self_norm(tokens)), 3, self.heads)))
        (query,) = split_heads(self.query(self.cross_norm(tokens)), 1, self.heads)
        tokens = tokens + self.cross_out(attend(query, *split_heads(self.key_value(patches), 2, self.heads)))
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

    def forward(
        self,
        patches: Float[Tensor, "frame patch patch_width"],
        text: Float[Tensor, "frame text_width"],
        state: Float[Tensor, "frame width"] | None = None,
    ) -> Float[Tensor, "frame query width"]:
        tokens = self.queries.repeat(len(patches), 1, 1) if state is None else self.queries + state[:, None]
        for block in self.blocks:
            tokens = block(tokens, patches, text)
        return self.norm(tokens)
