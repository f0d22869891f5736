"""The causal Llama-type trunk, with a prefix whose keys and values are computed once and continued many times."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn.functional import silu

from datamodules.errors import InputError, require_positive
from dtp.model.blocks import Block, attend

ROTARY_BASE = 10_000


@dataclass(frozen=True, kw_only=True)
class TrunkConfig:
    width: int = 768
    layers: int = 12
    heads: int = 12
    hidden: int = 2048
    """The width inside each SwiGLU."""
    attention_dropout: float = 0.1

    def __post_init__(self) -> None:
        require_positive(self, "width", "layers", "heads", "hidden")
        if self.width % (2 * self.heads):
            raise InputError(f"The trunk's width ({self.width}) must be a multiple of twice its heads ({self.heads}).")


class Prefix(NamedTuple):
    """The tokens read so far, as each layer's keys and values of (batch, head, token, channel)."""

    keys: tuple[Tensor, ...]
    values: tuple[Tensor, ...]
    valid: Bool[Tensor, "batch token"]


class Layout(NamedTuple):
    cos: Float[Tensor, "batch token 1 channel"]
    sin: Float[Tensor, "batch token 1 channel"]
    """Negated in the first half of the channels, so that rotating the halves is one roll."""
    mask: Float[Tensor, "batch 1 token key"]


def _repeat(rows: Tensor, batch: int) -> Tensor:
    """Neighbouring sequences may share a prefix, as the windows of a clip share their text."""
    if len(rows) == batch:
        return rows
    return rows[:, None].expand(-1, batch // len(rows), *rows.shape[1:]).flatten(0, 1)


class TrunkBlock(Block):
    def __init__(self, config: TrunkConfig) -> None:
        super().__init__()
        self.heads, self.dropout = config.heads, config.attention_dropout
        self.attention_norm = nn.RMSNorm(config.width, eps=1e-6)
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)
        self.mlp_norm = nn.RMSNorm(config.width, eps=1e-6)
        self.gate_up = nn.Linear(config.width, 2 * config.hidden, bias=False)
        self.down = nn.Linear(config.hidden, config.width, bias=False)

    def compute(
        self, tokens: Tensor, layout: Layout, past: tuple[Tensor, Tensor] | None, keys_only: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3 * self.heads, -1))
        turning, value = heads.split([2 * self.heads, self.heads], 2)
        turned = torch.addcmul(turning * layout.cos, turning.roll(turning.shape[-1] // 2, -1), layout.sin)
        (query, key), value = turned.to(value.dtype).transpose(1, 2).chunk(2, 1), value.transpose(1, 2)
        if past is not None:
            key = torch.cat([_repeat(past[0], len(key)), key], 2)
            value = torch.cat([_repeat(past[1], len(value)), value], 2)
        if not keys_only:
            dropout = self.dropout if self.training else 0.0
            tokens = tokens + self.out(attend(query, key, value, mask=layout.mask.to(key.dtype), dropout=dropout))
            gate, up = self.gate_up(self.mlp_norm(tokens)).chunk(2, -1)
            tokens = tokens + self.down(silu(gate) * up)
        return tokens, key, value


class Trunk(nn.Module):
    frequencies: Tensor

    def __init__(self, config: TrunkConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(TrunkBlock(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, eps=1e-6)
        channels = config.width // config.heads
        frequencies = ROTARY_BASE ** -(torch.arange(0, channels, 2) / channels)
        self.register_buffer("frequencies", torch.cat([-frequencies, frequencies]), persistent=False)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                # Llama's 0.02 at the paper's width. A narrow trunk would barely hear its inputs at that scale.
                nn.init.normal_(module.weight, std=0.02 * (768 / config.width) ** 0.5)

    def read(
        self,
        tokens: Float[Tensor, "batch token width"],
        valid: Bool[Tensor, "batch token"] | None = None,
        prefix: Prefix | None = None,
    ) -> Prefix:
        """The prefix with these tokens appended. Tokens that are not valid take no position and are never seen."""
        if valid is None:
            valid = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        earlier = valid[:, :0] if prefix is None else _repeat(prefix.valid, len(tokens))
        layout, tokens = self.layout(earlier, valid, branches=1), tokens.float()
        keys, values = [], []
        for layer, block in enumerate(self.blocks):
            past = None if prefix is None else (prefix.keys[layer], prefix.values[layer])
            # Nothing reads a prefix token's output, so the last layer stops at its keys and values.
            tokens, key, value = block(tokens, layout, past, layer == len(self.blocks) - 1)
            keys.append(key)
            values.append(value)
        return Prefix(tuple(keys), tuple(values), torch.cat([earlier, valid], 1))

    def continuation(self, prefix: Prefix, branches: int, length: int) -> Callable[[Tensor], Tensor]:
        """A function from tokens to outputs, both (batch, branch, length, width).

        Each branch continues the prefix as if it were alone.
        """
        layout = self.layout(prefix.valid, prefix.valid.new_ones(len(prefix.valid), length), branches)

        def run(tokens: Tensor) -> Tensor:
            tokens = tokens.flatten(1, 2).float()
            for block, key, value in zip(self.blocks, prefix.keys, prefix.values, strict=True):
                tokens, _, _ = block(tokens, layout, (key, value), False)
            return self.norm(tokens).unflatten(1, (branches, length))

        return run

    def answer(self, prefix: Prefix, queries: Float[Tensor, "token width"]) -> Float[Tensor, "batch token width"]:
        """The outputs for the same few tokens after each prefix."""
        return self.continuation(prefix, 1, len(queries))(queries.expand(len(prefix.valid), 1, -1, -1))[:, 0]

    def layout(self, earlier: Tensor, valid: Tensor, branches: int) -> Layout:
        length = valid.shape[1]
        positions = (earlier.sum(1, keepdim=True) + valid.cumsum(1) - 1).repeat(1, branches)
        angles = positions[:, :, None, None] * self.frequencies
        index = torch.arange(branches * length, device=valid.device)
        causal = (index[:, None] >= index) & (index[:, None] // length == index // length)
        own = causal & (valid.repeat(1, branches)[:, None] | (index[:, None] == index))
        visible = torch.cat([earlier[:, None].expand(-1, len(index), -1), own], 2)
        return Layout(angles.cos(), angles.sin(), torch.where(visible[:, None], 0.0, -torch.inf))
