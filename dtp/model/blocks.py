"""What the transformers here share: attention heads, and blocks that can be compiled or recomputed."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from datamodules.errors import InputError


class Block(nn.Module):
    """A repeated layer. Subclasses define `compute`, which is compiled once and shared by all layers of the class."""

    compute: Callable[..., Any]
    recompute = False

    def forward(self, *inputs: object) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self.compute, *inputs, use_reentrant=False)
        return self.compute(*inputs)


def tune_blocks(network: nn.Module, *, compiled: bool = False, recompute: bool = False) -> None:
    if compiled:
        # The trunk's block alone meets three kinds of input, each at several lengths.
        torch._dynamo.config.cache_size_limit = max(torch._dynamo.config.cache_size_limit, 64)
    for block in network.modules():
        if isinstance(block, Block):
            block.recompute = recompute
            if compiled:
                block.compute = torch.compile(block.compute, fullgraph=True)


def split_heads(fused: Float[Tensor, "batch token fused"], parts: int, heads: int) -> tuple[Tensor, ...]:
    """A fused projection as `parts` tensors of (batch, head, token, channel)."""
    return tuple(part.transpose(1, 2) for part in fused.unflatten(-1, (parts, heads, -1)).unbind(2))


def attend(
    query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None = None, dropout: float = 0.0
) -> Float[Tensor, "batch token width"]:
    return scaled_dot_product_attention(query, key, value, mask, dropout).transpose(1, 2).flatten(2)


def silent_linear(inputs: int, outputs: int) -> nn.Linear:
    """Starts at zero, so that a network which gains an input through it starts from its own outputs."""
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(linear.weight)
    return linear


def cut_into_cells(images: Float[Tensor, "frame channel size size"], grid: int) -> Float[Tensor, "frame cell value"]:
    cells = images.unflatten(3, (grid, -1)).unflatten(2, (grid, -1))
    return cells.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)


def require_whole_heads(width: int, heads: int) -> None:
    if width % heads:
        raise InputError(f"The width ({width}) must be a multiple of the number of heads ({heads}).")
