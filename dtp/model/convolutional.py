"""A small image encoder that trains in a minute on a CPU: one convolution, FiLM, and a spatial softmax."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, relu

from datamodules.errors import InputError, require_positive
from dtp.model.blocks import cut_into_cells, silent_linear
from dtp.model.interfaces import VisionConfig, VisionEncoder

SHARPNESS = 4
"""Scales the softmax's scores. At 1, regions stay blurred for thousands of steps."""


@dataclass(frozen=True, kw_only=True)
class Convolutional(VisionConfig):
    width: int = 64
    channels: int = 32
    stride: int = 4
    """Pixels along the side of one cell of the feature map."""
    regions: int = 8

    def __post_init__(self) -> None:
        require_positive(self, "width", "channels", "stride", "regions")

    def build(self, image_size: int, text_width: int) -> VisionEncoder:
        if image_size % self.stride:
            raise InputError(f"The image size ({image_size}) must be a multiple of the stride ({self.stride}).")
        return ConvolutionalEncoder(self, image_size // self.stride, text_width)


class ConvolutionalEncoder(VisionEncoder):
    """Finds soft regions that depend on the instruction, and gives their places, sizes and directions as one token.

    The direction, from each region's second moments, is what lets so small a network line a gripper up with a block.
    """

    powers: Tensor

    def __init__(self, config: Convolutional, grid: int, text_width: int) -> None:
        super().__init__()
        self.width, self.grid = config.width, grid
        self.cells = nn.Conv2d(3, config.channels, config.stride, config.stride)
        self.film = nn.Linear(text_width, 2 * config.channels)
        self.scores = nn.Linear(config.channels, config.regions, bias=False)
        self.project = nn.Sequential(nn.Linear(5 * config.regions, config.width), nn.LayerNorm(config.width))
        y, x = torch.cartesian_prod(*[torch.linspace(-1, 1, grid)] * 2).T
        self.register_buffer("powers", torch.stack([x, y, x * x, y * y, x * y], 1), persistent=False)

    def add_depth(self) -> None:
        into_cells = silent_linear(self.cells.weight[0].numel(), self.cells.out_channels)
        into_token = silent_linear(3 * self.scores.out_features, self.width)
        self.depth = nn.ModuleDict({"cells": into_cells, "regions": into_token})

    def forward(
        self,
        images: Float[Tensor, "frame 3 size size"],
        text: Float[Tensor, "frame text_width"],
        depth: Float[Tensor, "frame 3 size size"] | None = None,
    ) -> Float[Tensor, "frame 1 width"]:
        regions = self._regions(images, text, depth)
        with torch.autocast(images.device.type, enabled=False):  # A variance is a small difference of large terms.
            x, y, xx, yy, xy = (regions @ self.powers).unbind(-1)
        xx, yy, xy = xx - x * x, yy - y * y, xy - x * y
        spread = xx + yy + 0.01
        token = self.project(torch.cat([3 * x, 3 * y, spread.sqrt(), (xx - yy) / spread, 2 * xy / spread], 1))
        if depth is not None:
            distances = regions @ avg_pool2d(depth, self.cells.stride).flatten(2).mT
            token = token + self.depth["regions"](distances.flatten(1))
        return token[:, None]

    def locate(self, weights: Float[Tensor, "frame 1"], images: Tensor, text: Tensor, **depth: Tensor) -> Tensor:
        return super().locate(weights * self._regions(images, text, **depth).mean(1), images, text)

    def _regions(self, images: Tensor, text: Tensor, depth: Tensor | None = None) -> Float[Tensor, "frame region cell"]:
        scale, shift = self.film(text)[:, None].chunk(2, -1)
        cells = self.cells(images).flatten(2).transpose(1, 2)
        if depth is not None:
            cells = cells + self.depth["cells"](cut_into_cells(depth, self.grid))
        features = relu(torch.addcmul(shift, cells, 1 + scale))
        return (SHARPNESS * self.scores(features).transpose(1, 2).float()).softmax(-1)
