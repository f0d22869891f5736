"""Tries a user's own parts on a few random inputs, and names a mistake that would fail deep in the network."""

import torch
from torch import Tensor

from datamodules.errors import InputError
from datamodules.window import Window
from dtp.model.config import BUILT_IN, NetworkConfig
from dtp.model.interfaces import Encoder, Head, VisionEncoder
from dtp.model.randomness import Randomness
from dtp.model.tokens import tokenize
from dtp.model.trunk import Trunk

_CPU, _ROWS = torch.device("cpu"), 3


@torch.no_grad()
def try_parts(config: NetworkConfig, window: Window, action_size: int) -> None:
    if {type(config.text), type(config.vision), type(config.head)} <= set(BUILT_IN.values()):
        return
    with torch.random.fork_rng(devices=[]):
        text = config.text.build().eval()
        _expect(text, "forward", text(*tokenize(["go"] * _ROWS, 4, _CPU)), batch=_ROWS, token=4, width=_width(text))
        _try_vision(config.vision.build(window.image_size, text.width).eval(), window, text.width)
        head = config.head.build(config.trunk.width, action_size, window.action_tokens).eval()
        _try_head(head, config, torch.rand(_ROWS, window.action_tokens, action_size))


def _try_vision(encoder: VisionEncoder, window: Window, text_width: int) -> None:
    inputs = torch.randn(_ROWS, 3, window.image_size, window.image_size), torch.randn(_ROWS, text_width)
    if window.depth:
        encoder.add_depth()
    patches = encoder(*inputs)
    _expect(encoder, "forward", patches, frame=_ROWS, patch=None, width=_width(encoder))
    if window.depth and not torch.allclose(patches, encoder(*inputs, depth=torch.randn_like(inputs[0]))):
        raise InputError(
            f"{type(encoder).__name__}.add_depth must make a layer that adds nothing at first. "
            "Give it no bias, and set its weights to zero."
        )


def _try_head(head: Head, config: NetworkConfig, actions: Tensor) -> None:
    trunk, (_, tokens, size) = Trunk(config.trunk).eval(), actions.shape
    prefix = trunk.read(torch.randn(_ROWS, 2, config.trunk.width))
    losses = head.loss(trunk, prefix, actions, Randomness(0, _CPU))
    _expect(head, "loss", losses, window=_ROWS, token=tokens)
    _expect(head, "sample", head.sample(trunk, prefix, actions), window=_ROWS, token=tokens, action=size)


def _width(encoder: Encoder) -> int:
    if not hasattr(encoder, "width"):
        raise InputError(f"{type(encoder).__name__} must set `self.width` to the width of its outputs.")
    return encoder.width


def _expect(part: object, method: str, result: object, **axes: int | None) -> None:
    """None stands for any size."""
    found = tuple(result.shape) if isinstance(result, Tensor) else ()
    if len(found) != len(axes) or any(size not in (None, own) for size, own in zip(axes.values(), found, strict=True)):
        expected = ", ".join(f"{axis}={size}" if size else axis for axis, size in axes.items())
        got = found if isinstance(result, Tensor) else type(result).__name__
        raise InputError(f"{type(part).__name__}.{method} must return a tensor of ({expected}), and returned {got}.")
