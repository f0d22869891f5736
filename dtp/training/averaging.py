"""An exponential moving average of the trained weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Average:
    def __init__(self, network: nn.Module, decay: float, start: Mapping[str, Tensor]) -> None:
        """Weights that are not in `start` begin at the network's own."""
        self._decay = decay
        self._trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        self.weights = {
            name: start.get(name, own).detach().to(own.device, copy=True) for name, own in self._trained.items()
        }

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Early on it averages over about the last tenth of the steps, and so forgets the initial weights."""
        decay = min(self._decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(list(self.weights.values()), list(self._trained.values()), 1 - decay)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        own = {name: parameter.data for name, parameter in self._trained.items()}
        self._point_at(self.weights)
        try:
            yield
        finally:
            self._point_at(own)

    def _point_at(self, tensors: Mapping[str, Tensor]) -> None:
        for name, parameter in self._trained.items():
            parameter.data = tensors[name]
