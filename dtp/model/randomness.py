"""Random numbers that do not depend on how a step's clips are split among devices and accumulated batches."""

import torch
from torch import Tensor


class Randomness:
    """Draws for all `total` clips, and returns the share of the `count` clips from `first` on.

    The first axis of each shape must run over those clips, in order, with the same number of rows for each.
    """

    def __init__(self, seed: int, device: torch.device, *, first: int = 0, count: int = 1, total: int = 1) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)
        self._device, self._total = device, total
        self._mine = torch.arange(first, first + count, device=device) % total

    def normal(self, *shape: int) -> Tensor:
        return self._everyones(shape).normal_(generator=self._generator)[self._mine].flatten(0, 1)

    def uniform(self, *shape: int) -> Tensor:
        return self._everyones(shape).uniform_(generator=self._generator)[self._mine].flatten(0, 1)

    def _everyones(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(self._total, shape[0] // len(self._mine), *shape[1:], device=self._device)
