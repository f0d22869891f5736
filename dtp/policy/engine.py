"""The three computations of acting, each on fixed shapes: read an instruction, see a frame, plan a chunk."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from datamodules.window import Window
from dtp.model import Network, Prefix
from dtp.model.blocks import tune_blocks
from dtp.model.tokens import MAX_TOKENS
from dtp.policy.acceleration import Graphed, fuse_continuation, prepare_linears

INSTRUCTIONS_KEPT = 128


class Reading(NamedTuple):
    """An instruction as the trunk has read it.

    It is always padded to 77 tokens. Masked keys cost next to nothing, and with one shape a robot's actions do not
    depend on which other instructions are in its batch.
    """

    keys_and_values: Float[Tensor, "batch 2 layer head 77 channel"]
    valid: Bool[Tensor, "batch 77"]
    summary: Float[Tensor, "batch text_width"]


def network_inputs(
    network: Network, window: Window, frames: Sequence[Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The normalised images and the depths, by camera, from frames in the order that `Engine.see` takes."""
    count = len(window.cameras)
    images = [network.normalise_images(pixels.permute(0, 3, 1, 2) / 255) for pixels in frames[:count]]
    return dict(zip(window.cameras, images, strict=True)), dict(zip(window.depth, frames[count:], strict=True))


class Engine:
    def __init__(self, network: Network, window: Window, device: torch.device, *, compiled: bool) -> None:
        self._window, self._compiled = window, compiled
        self.network, self.device = network.eval().requires_grad_(False).to(device), device
        self._half = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        tune_blocks(network, compiled=compiled)
        for part in (network.vision, network.qformer, network.trunk):
            prepare_linears(part, device, half=self._half)
        if compiled and self._half:
            fuse_continuation(network.trunk)
        self._see, self._plan = self._fast(self._encode_frames), self._fast(self._sample)
        self._read_one = functools.lru_cache(INSTRUCTIONS_KEPT)(self._encode_text)
        self.read = functools.lru_cache(1)(self._read_all)

    def see(self, frames: Sequence[Tensor], state: Tensor, reading: Reading) -> Tensor:
        """The tokens of one step: the window's cameras as (batch, size, size, 3) bytes, and then its depths."""
        return self._see(reading.summary, state, *frames)

    def plan(self, tokens: Float[Tensor, "batch token width"], noise: Tensor, reading: Reading) -> Tensor:
        return self._plan(reading.keys_and_values, reading.valid, tokens, noise)

    def _read_all(self, instructions: tuple[str, ...]) -> Reading:
        return Reading(*map(torch.cat, zip(*map(self._read_one, instructions), strict=True)))

    def _encode_text(self, instruction: str) -> Reading:
        # Eager, because compiling for every length of text would cost far more than it could save.
        with self._autocast(), torch.compiler.set_stance("force_eager") if self._compiled else nullcontext():
            text = self.network.read_text([instruction], self.device)
            prefix = self.network.text_prefix(text)
        stacked = torch.stack([torch.stack(prefix.keys, 1), torch.stack(prefix.values, 1)], 1)
        padding = MAX_TOKENS - text.valid.shape[1]
        return Reading(pad(stacked, (0, 0, 0, padding)), pad(text.valid, (0, padding)), text.summary())

    def _encode_frames(self, summary: Tensor, state: Tensor, *frames: Tensor) -> Tensor:
        images, depths = network_inputs(self.network, self._window, frames)
        return self.network.frame_tokens(images, summary, state if self._window.state else None, depths)

    def _sample(self, keys_and_values: Tensor, valid: Tensor, tokens: Tensor, noise: Tensor) -> Tensor:
        text = Prefix(keys_and_values[:, 0].unbind(1), keys_and_values[:, 1].unbind(1), valid)
        return self.network.sample_after(self.network.trunk.read(tokens, prefix=text), noise).float()

    def _autocast(self) -> torch.autocast:
        return torch.autocast("cuda" if self._half else "cpu", torch.bfloat16, enabled=self._half, cache_enabled=False)

    def _fast(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(*inputs: Tensor) -> Tensor:
            with self._autocast():
                return function(*(tensor.to(self.device) for tensor in inputs))

        return Graphed(run, self.device) if self.device.type == "cuda" else run
