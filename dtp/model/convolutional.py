"""A small image encoder that trains in minutes on a CPU: two convolutions, FiLM, and a spatial softmax."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import relu

from datamodules.errors import InputError, require_positive
from dtp.model.interfaces import VisionConfig, VisionEncoder


@dataclass(frozen=True, kw_only=True)
class Convolutional(VisionConfig):
    width: int = 64
    channels: int = 32
    stride: int = 4
    """Pixels along the side of one cell of the feature map."""
    keypoints: int = 16
    tokens: int = 4

    def __post_init__(self) -> None:
        require_positive(self, "width", "channels", "stride", "keypoints", "tokens")

    def build(self, image_size: int, text_width: int) -> VisionEncoder:
        if image_size % self.stride:
            raise InputError(f"The image size ({image_size}) must be a multiple of the stride ({self.stride}).")
        return ConvolutionalEncoder(self, image_size // self.stride, text_width)


class ConvolutionalEncoder(VisionEncoder):
    """Finds keypoints that depend on the instruction, and reports where each is and what it looks like."""

    places: Tensor

    def __init__(self, config: Convolutional, grid: int, text_width: int) -> None:
        super().__init__()
        self.width, channels = config.width, config.channels
        self.cells = nn.Conv2d(3, channels, config.stride, config.stride)
        self.film = nn.Linear(text_width, 2 * channels)
        self.context = nn.Conv2d(channels, channels, 3, padding=1)
        self.scores = nn.Linear(channels, config.keypoints)
        self.locate = nn.Linear(2 * config.keypoints, config.tokens * config.width)
        self.describe = nn.Linear(channels * config.keypoints, config.tokens * config.width)
        self.norm = nn.LayerNorm(config.width)
        line = torch.linspace(-1, 1, grid)
        self.register_buffer("places", torch.cartesian_prod(line, line), persistent=False)

    def forward(
        self, images: Float[Tensor, "frame 3 size size"], text: Float[Tensor, "frame text_width"]
    ) -> Float[Tensor, "frame patch width"]:
        scale, shift = self.film(text)[..., None, None].chunk(2, 1)
        cells = relu(torch.addcmul(shift, self.cells(images), 1 + scale))
        features = relu(self.context(cells)).flatten(2).transpose(1, 2)
        attention = (4 * self.scores(features).transpose(1, 2)).softmax(-1)
        tokens = self.locate((attention @ self.places).flatten(1)) + self.describe((attention @ features).flatten(1))
        return self.norm(tokens.unflatten(1, (-1, self.width)))
