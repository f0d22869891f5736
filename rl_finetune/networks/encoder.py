"""HACMan's PointNet++ segmentation encoder (Qi et al., 2017).

The weights are torch-geometric's `MLP`s, and the outputs those of its `PointNetConv`. The arithmetic is reordered: a
linear layer commutes with gathering and interpolating, so each MLP's first layer runs where there are fewest rows.
"""

import functools

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import MLP, BatchNorm
from torch_geometric.utils import scatter

from rl_finetune.networks.config import EncoderConfig
from rl_finetune.networks.geometry import Geometry, Level


class PointEncoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        given, width = 7 if config.offsets else 4, config.width
        mlp = functools.partial(MLP, norm="batch_norm" if config.batch_norm else None)
        self.fine = mlp([given + 3, width // 2, width // 2, width])
        self.coarse = mlp([width + 3, width, width, 2 * width])
        self.whole = mlp([2 * width + 3, 2 * width, 4 * width, 8 * width])
        self.to_coarse = mlp([10 * width, 2 * width, 2 * width])
        self.to_fine = mlp([3 * width, 2 * width, width])
        self.to_points = mlp([width + given, width, width, width])

    def forward(
        self, cloud: Geometry, *, learning: bool = False, at: Int[Tensor, " batch"] | None = None
    ) -> Float[Tensor, "batch candidate width"]:
        """Features of the object's points, or of one point in each cloud.

        `learning` normalises by the batch's statistics and updates the running ones. It stands for `train()` and
        `eval()`, since one update uses the same encoder both ways.
        """
        fine = _abstract(self.fine, cloud.features, cloud.fine, learning)
        coarse = _abstract(self.coarse, fine, cloud.coarse, learning)
        whole = self.whole.lins[0](torch.cat([coarse, cloud.coarse.centres], 2))
        whole = self.whole.lins[-1](_hidden(self.whole, whole, learning))
        whole = whole.max(1, True).values if whole.requires_grad else whole.amax(1, True)  # The faster in each case.

        coarse = self.to_coarse.lins[-1](_propagate(self.to_coarse, whole, None, coarse, learning))
        fine = self.to_fine.lins[-1](_propagate(self.to_fine, coarse, cloud.coarse.interpolation, fine, learning))
        # The background's features are never used, but they count in the batch's statistics.
        rows = slice(None if learning else cloud.object_points)
        points = _propagate(self.to_points, fine, cloud.fine.interpolation[:, rows], cloud.features[:, rows], learning)
        points = points[:, : cloud.object_points] if at is None else points.take_along_dim(at[:, None, None], 1)
        return self.to_points.lins[-1](points)


class StateEncoder(nn.Module):
    """The state is the feature of the only candidate."""

    def forward(
        self, state: Float[Tensor, "batch width"], *, learning: bool = False, at: Tensor | None = None
    ) -> Float[Tensor, "batch 1 width"]:
        return state[:, None]


def _abstract(
    mlp: MLP, features: Float[Tensor, "batch point given"], level: Level, learning: bool
) -> Float[Tensor, "batch centre width"]:
    """The maximum over each centre's neighbours of `mlp(feature, offset)`."""
    first, centres = mlp.lins[0], level.centres.shape[:2]
    own = functional.linear(features.flatten(0, 1), first.weight[:, :-3], first.bias).index_select(0, level.sources)
    own.addmm_(level.offsets.to(own.dtype), first.weight[:, -3:].T.to(own.dtype))
    messages = mlp.lins[-1](_hidden(mlp, own, learning, level.shares))
    if level.shares is None and messages.requires_grad:
        # This remembers where each maximum was, which makes a CPU's backward pass three times as fast.
        starts = torch.searchsorted(level.targets, torch.arange(centres.numel(), device=own.device))
        pooled = functional.embedding_bag(torch.arange(len(own), device=own.device), messages, starts, mode="max")
    else:
        pooled = scatter(messages, level.targets, dim_size=centres.numel(), reduce="max")
    return pooled.unflatten(0, centres)


def _propagate(
    mlp: MLP,
    features: Float[Tensor, "batch centre coarse"],
    interpolation: Float[Tensor, "batch point centre"] | None,
    skipped: Float[Tensor, "batch point fine"],
    learning: bool,
) -> Float[Tensor, "batch point hidden"]:
    """`mlp(interpolated features, skipped features)`, short of its last layer."""
    first, split = mlp.lins[0], features.shape[2]
    spread = functional.linear(features, first.weight[:, :split], first.bias)
    own = functional.linear(skipped, first.weight[:, split:])
    return _hidden(mlp, own + spread if interpolation is None else own.baddbmm(interpolation, spread), learning)


def _hidden(mlp: MLP, first: Tensor, learning: bool, shares: Tensor | None = None) -> Tensor:
    """From the output of an MLP's first layer to the input of its last."""
    rows = first.flatten(0, -2)
    for number, norm in enumerate(mlp.norms):
        rows = mlp.lins[number](rows) if number else rows
        rows = _normalise(norm.module, rows, learning, shares).relu_() if isinstance(norm, BatchNorm) else rows.relu()
    return rows.unflatten(0, first.shape[:-1])


def _normalise(
    norm: nn.BatchNorm1d, rows: Float[Tensor, "row width"], learning: bool, shares: Float[Tensor, "row 1"] | None
) -> Float[Tensor, "row width"]:
    assert norm.running_mean is not None
    assert norm.running_var is not None
    assert norm.momentum is not None
    if not learning:  # In place, because on a CPU fresh memory for every edge costs more than the arithmetic.
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return rows.mul_(scale).add_(norm.bias - norm.running_mean * scale)
    if shares is None:
        statistics = norm.running_mean, norm.running_var
        return functional.batch_norm(rows, *statistics, norm.weight, norm.bias, True, norm.momentum, norm.eps)
    mean = (rows * shares).sum(0)
    centred = rows - mean
    variance = (centred.square() * shares).sum(0)
    with torch.no_grad():
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance / (1 - shares[0]), norm.momentum)  # Unbiased, as PyTorch keeps it.
    return norm.bias.addcmul(centred, norm.weight * (variance + norm.eps).rsqrt()).to(rows.dtype)
