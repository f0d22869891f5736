"""The MLP that every head is made of."""

import itertools
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn


class Head(nn.Module):
    """An MLP on a point's feature and some further inputs.

    The first layer is split, so that a feature is projected once however many denoising steps follow.
    """

    def __init__(
        self,
        feature_size: int,
        further_size: int,
        hidden: Sequence[int],
        output_size: int,
        activation: Callable[[Tensor], Tensor] = torch.relu_,
    ) -> None:
        super().__init__()
        self._activation = activation
        self.first = nn.Linear(feature_size + further_size, hidden[0])
        self.middle = nn.ModuleList(nn.Linear(*sizes) for sizes in itertools.pairwise(hidden))
        self.last = nn.Linear(hidden[-1], output_size)

    def forward(self, *inputs: Float[Tensor, "*batch _"]) -> Float[Tensor, "*batch output"]:
        return self.finish(self.first(torch.cat(inputs, -1)))

    def project(self, inputs: Float[Tensor, "*batch size"], start: int) -> Float[Tensor, "*batch hidden"]:
        """What the inputs from column `start` on add to the first layer. The bias comes with column 0."""
        weight = self.first.weight[:, start : start + inputs.shape[-1]]
        return nn.functional.linear(inputs, weight, None if start else self.first.bias)

    def finish(self, first: Float[Tensor, "*batch hidden"]) -> Float[Tensor, "*batch output"]:
        """Always in float32: the choice of a contact divides Q by 0.01, and bfloat16 has two digits."""
        hidden = self._activation(first)
        for layer in self.middle:
            hidden = self._activation(layer(hidden))
        with torch.autocast(hidden.device.type, enabled=False):
            return self.last(hidden.float())
