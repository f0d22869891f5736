"""The trunk's continuation as five Triton kernels a layer, for the dozen rows of one robot's denoising step.

With so few rows a GPU spends its time starting kernels, and a compiled block has twice as many. Tests hold the result
to `Trunk.continuation`, on the CPU through Triton's interpreter.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from dtp.model.trunk import Layout, Prefix, Trunk

MAX_ROWS = 64
"""Beyond this, the library's matrix products are faster."""
_ROWS, _COLUMNS, _STRIDE, _KEYS = 16, 16, 256, 256


@triton.jit
def _linear_kernel(
    inputs: tl.tensor, weight: tl.tensor, norm: tl.tensor, residual: tl.tensor, outputs: tl.tensor,
    rows: tl.int32, eps: tl.float32, DEPTH: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, STRIDE), tl.float32)
    for start in range(0, DEPTH, STRIDE):
        inner = start + tl.arange(0, STRIDE)
        values = tl.load(inputs + row * DEPTH + inner[None, :], row < rows, 0.0)
        if norm is not None:
            squares += values * values
            values = (values * tl.load(norm + inner)[None, :]).to(weight.dtype.element_ty)
        total = tl.dot(values, tl.load(weight + column * DEPTH + inner[:, None]), total)
        if GATED:
            up = tl.dot(values, tl.load(weight + (WIDTH + column) * DEPTH + inner[:, None]), up)
    if norm is not None:  # A row's scale commutes with the product.
        scale = tl.rsqrt(tl.sum(squares, 1) / DEPTH + eps)[:, None]
        total, up = total * scale, up * scale
    if GATED:
        total = total * tl.sigmoid(total) * up
    if residual is not None:
        total += tl.load(residual + row * WIDTH + column, row < rows)
    tl.store(outputs + row * WIDTH + column, total, row < rows)


@triton.jit
def _turned(heads: tl.tensor, cos: tl.tensor, sin: tl.tensor, real: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, CHANNELS)[None, :]
    straight, rolled = tl.load(heads + channel, real, 0.0), tl.load(heads + (channel ^ CHANNELS // 2), real, 0.0)
    turned = straight * tl.load(cos + channel, real, 0.0) + rolled * tl.load(sin + channel, real, 0.0)
    return turned.to(heads.dtype.element_ty)


@triton.jit
def _attention_kernel(
    fused: tl.tensor, keys: tl.tensor, values: tl.tensor, cos: tl.tensor, sin: tl.tensor, mask: tl.tensor,
    outputs: tl.tensor, LENGTH: tl.constexpr, EARLIER: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    head, batch = tl.program_id(0), tl.program_id(1)
    token, channel = tl.arange(0, TOKENS), tl.arange(0, CHANNELS)[None, :]
    row, real = (batch * LENGTH + token)[:, None], token[:, None] < LENGTH
    own, cos, sin = fused + (3 * row * HEADS + head) * CHANNELS, cos + row * CHANNELS, sin + row * CHANNELS
    query = _turned(own, cos, sin, real, CHANNELS)
    key = _turned(own + HEADS * CHANNELS, cos, sin, real, CHANNELS)
    value = tl.load(own + 2 * HEADS * CHANNELS + channel, real, 0.0)
    mask += row * (EARLIER + LENGTH)
    # A running softmax. It begins with the new tokens, each of which sees itself, so the maximum is never infinite.
    scores = tl.dot(query, tl.trans(key)) * CHANNELS**-0.5
    scores += tl.load(mask + EARLIER + token[None, :], real & (token[None, :] < LENGTH), -1e30)
    top = tl.max(scores, 1)
    weights = tl.exp(scores - top[:, None])
    total, mixed = tl.sum(weights, 1), tl.dot(weights.to(value.dtype), value)
    for start in tl.static_range(0, EARLIER, KEYS):
        past = start + tl.arange(0, KEYS)
        place, stored = ((batch * HEADS + head) * EARLIER + past[:, None]) * CHANNELS + channel, past[:, None] < EARLIER
        scores = tl.dot(query, tl.trans(tl.load(keys + place, stored, 0.0))) * CHANNELS**-0.5
        scores += tl.load(mask + past[None, :], real & (past[None, :] < EARLIER), -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        fade, weights, top = tl.exp(top - higher), tl.exp(scores - higher[:, None]), higher
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value.dtype), tl.load(values + place, stored, 0.0), mixed * fade[:, None])
    tl.store(outputs + (row * HEADS + head) * CHANNELS + channel, mixed / total[:, None], real)


def _linear(
    inputs: Float[Tensor, "row depth"],
    layer: Any,
    *,
    norm: Any = None,
    residual: Tensor | None = None,
    gated: bool = False,
) -> Float[Tensor, "row width"]:
    """`residual + layer(norm(inputs))`. If `gated`, the halves of the layer's outputs go through a SwiGLU."""
    weight, rows = layer.prepared_weight, len(inputs)
    width, depth = weight.shape[0] // (1 + gated), weight.shape[1]
    outputs = inputs.new_empty(rows, width, dtype=weight.dtype if residual is None else residual.dtype)
    scale, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    tile = _ROWS, _COLUMNS, min(depth & -depth, _STRIDE)
    kernel = _linear_kernel[width // _COLUMNS, triton.cdiv(rows, _ROWS)]
    kernel(inputs, weight, scale, residual, outputs, rows, eps, depth, width, gated, *tile)
    return outputs


def _attend(
    fused: Float[Tensor, "row fused"], keys: Tensor, values: Tensor, layout: Layout
) -> Float[Tensor, "row width"]:
    (batch, heads, earlier, channels), length = keys.shape, layout.mask.shape[2]
    outputs = fused.new_empty(len(fused), heads * channels)
    tile = max(_ROWS, triton.next_power_of_2(length)), _KEYS
    _attention_kernel[heads, batch](fused, keys, values, *layout, outputs, length, earlier, heads, channels, *tile)
    return outputs


def fits(trunk: Trunk) -> bool:
    block: Any = trunk.blocks[0]
    layers = (block.qkv, block.out, block.gate_up, block.down)
    whole_tiles = all(hasattr(layer, "prepared_weight") and layer.weight.shape[1] % 64 == 0 for layer in layers)
    return whole_tiles and len(trunk.frequencies) in (16, 32, 64, 128)


def continuation(trunk: Trunk, prefix: Prefix, branches: int, length: int) -> Callable[[Tensor], Tensor]:
    """As `Trunk.continuation`, with prepared layers and no gradients."""
    layout = trunk.layout(prefix.valid, prefix.valid.new_ones(len(prefix.valid), length), branches)
    layout = Layout(*(each.contiguous() for each in layout))
    blocks: list[Any] = list(trunk.blocks)
    past = [(key.contiguous(), value.contiguous()) for key, value in zip(prefix.keys, prefix.values, strict=True)]

    def run(tokens: Tensor) -> Tensor:
        rows = tokens.flatten(0, 2).float().contiguous()
        for block, (keys, values) in zip(blocks, past, strict=True):
            mixed = _attend(_linear(rows, block.qkv, norm=block.attention_norm), keys, values, layout)
            rows = _linear(mixed, block.out, residual=rows)
            rows = _linear(_linear(rows, block.gate_up, norm=block.mlp_norm, gated=True), block.down, residual=rows)
        return trunk.norm(rows).view(tokens.shape)

    return run
