"""A batch of clouds with its neighbourhoods. They depend on no weights, so every encoder of an update shares them."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from rl_finetune.networks.config import EncoderConfig


class Level(NamedTuple):
    """Points, the centres chosen among them, and the edges from each centre's neighbours to it, sorted by centre.

    Edges count through the whole batch. Where shapes must be fixed, the list is filled up with repeats of its start.
    A repeat cannot change a maximum, so only the batch statistics need to know.
    """

    centres: Float[Tensor, "batch centre 3"]
    sources: Int[Tensor, " edge"]
    targets: Int[Tensor, " edge"]
    offsets: Float[Tensor, "edge 3"]
    """From the centre to the neighbour."""
    shares: Float[Tensor, "edge 1"] | None
    """Each edge's weight in the batch statistics, if there are repeats."""
    interpolation: Float[Tensor, "batch point centre"]
    """Inverse squared distances to the three nearest centres, normalised."""

    @classmethod
    def of(
        cls,
        points: Float[Tensor, "batch point 3"],
        chosen: Int[Tensor, "batch centre"],
        nearest: Int[Tensor, "batch point 3"],
        squared_radius: float,
        neighbours: int,
        slots: int | None,
    ) -> Self:
        centres = points.take_along_dim(chosen[..., None], 1)
        count, kept = points.shape[1], centres.shape[1]
        # Exact, because positions lie on a grid. So the host's count of the edges is also the device's.
        distances = torch.baddbmm(centres.square().sum(2, True), centres, points.mT, alpha=-2)
        distances += points.square().sum(2)[:, None]
        inside = distances < squared_radius
        if neighbours < count:
            inside &= inside.cumsum(2, dtype=torch.int16) <= neighbours
        if slots is None:
            edges, shares = inside.flatten().nonzero()[:, 0], None
        else:
            seen, numbers = inside.flatten().cumsum(0), torch.arange(slots, device=points.device)
            edges = torch.searchsorted(seen, numbers % seen[-1] + 1)
            shares = (numbers < seen[-1])[:, None] / seen[-1]
        targets = edges // count
        sources = targets // kept * count + edges % count
        offsets = points.flatten(0, 1).index_select(0, sources) - centres.flatten(0, 1).index_select(0, targets)

        weights = distances.mT.gather(2, nearest).clamp(min=1e-16).reciprocal()
        interpolation = points.new_zeros(len(points), count, kept).scatter_(2, nearest, weights / weights.sum(2, True))
        return cls(centres, sources, targets, offsets, shares, interpolation)


class Geometry(NamedTuple):
    features: Float[Tensor, "batch point feature"]
    """The mask, the flow, and perhaps the place on the object. All are zero on the background."""
    object_points: int
    fine: Level
    coarse: Level

    @classmethod
    def of(cls, fields: Mapping[str, Tensor], config: EncoderConfig, slots: tuple[int, int] | None = None) -> Self:
        """`fields` are a `CloudFormat`'s. With `slots` for each level's edges, nothing here waits for the device."""
        points, flow = fields["positions"].float(), fields["flow"].float()
        count = flow.shape[1]
        features = [torch.ones_like(flow[..., :1]), flow * config.flow_scale]
        if config.offsets:
            # From the bounding box's centre, which depends far less than the mean on which points were drawn.
            low, high = points[:, :count].aminmax(dim=1, keepdim=True)
            length = (high - low).amax(2, True).clamp(min=1e-6)
            features.append(4 * (points[:, :count] - (low + high) / 2) / length)
        padded = torch.nn.functional.pad(torch.cat(features, 2), (0, 0, 0, points.shape[1] - count))

        levels = []
        for level, name in enumerate(("fine", "coarse")):
            chosen, nearest = fields[f"{name}_centres"].long(), fields[f"{name}_nearest"].long()
            reach = config.squared_radius(level)
            levels.append(Level.of(points, chosen, nearest, reach, config.neighbours, slots[level] if slots else None))
            points = levels[-1].centres
        return cls(padded, count, *levels)
