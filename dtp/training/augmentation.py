"""Random crops and colour changes for a whole batch at once, on the training device."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import grid_sample

from datamodules.errors import InputError

DRAWS = 8
"""Uniform numbers that each clip needs."""


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The authors' recipe. All frames of a clip get the same change, and each camera its own."""

    enabled: bool = True
    crop_area: float = 0.8
    """The smallest share of the frame that a crop keeps."""
    crop_aspect: float = 0.1
    brightness: float = 0.1
    contrast: float = 0.1
    saturation: float = 0.1
    hue: float = 0.05
    """In full turns of the colour wheel."""

    def __post_init__(self) -> None:
        if not 0 < self.crop_area <= 1 or not 0 <= self.crop_aspect < 1:
            raise InputError(
                f"crop_area must be in (0, 1] and crop_aspect in [0, 1), got {self.crop_area} and {self.crop_aspect}."
            )

    def apply(
        self, images: Float[Tensor, "clip frame 3 size size"], draws: Float[Tensor, "clip 8"]
    ) -> Float[Tensor, "clip frame 3 size size"]:
        """Pixels are in [0, 1], before and after."""
        images = self._crop(images, draws, "bilinear")
        brightness, contrast, saturation, hue = (2 * draws[:, 4:, None, None, None, None] - 1).unbind(1)
        images = (images + self.brightness * brightness).clamp(0, 1)
        mean = images.mean((3, 4), keepdim=True)
        images = (mean + (images - mean) * (1 + self.contrast * contrast)).clamp(0, 1)
        return _change_colour(images, 1 + self.saturation * saturation, self.hue * hue)

    def apply_to_depth(
        self, depth: Float[Tensor, "clip frame size size"], draws: Float[Tensor, "clip 8"]
    ) -> Float[Tensor, "clip frame size size"]:
        """The crop that the same draws give the camera's frames."""
        return self._crop(depth, draws, "nearest")

    def _crop(self, images: Tensor, draws: Tensor, mode: str) -> Tensor:
        area, aspect, left, top = draws[:, :4].unbind(1)
        area = 1 - (1 - self.crop_area) * area
        low, high = math.log(1 - self.crop_aspect), math.log(1 + self.crop_aspect)
        aspect = (low + (high - low) * aspect).exp()
        size = images.shape[-1]
        centres = (2 * torch.arange(size, device=images.device) + 1) / size - 1

        def axis(extent: Tensor, place: Tensor) -> Tensor:
            extent = extent.sqrt().clamp(max=1)[:, None]
            return extent * centres + (1 - extent) * (2 * place[:, None] - 1)

        x, y = axis(area * aspect, left)[:, None, :], axis(area / aspect, top)[:, :, None]
        grid = torch.stack(torch.broadcast_tensors(x, y), -1)
        return grid_sample(images.flatten(1, -3), grid, mode, "border", align_corners=False).reshape(images.shape)


def _change_colour(images: Tensor, saturation: Tensor, turn: Tensor) -> Tensor:
    """Scales the saturation and turns the hue, in HSV."""
    red, green, blue = images.split(1, 2)
    value = images.amax(2, keepdim=True)
    chroma = value - images.amin(2, keepdim=True)
    safe = chroma.clamp(min=1e-8)
    sixths = torch.where(
        value == red,
        (green - blue) / safe,
        torch.where(value == green, (blue - red) / safe + 2, (red - green) / safe + 4),
    )
    phase = (sixths + 6 * turn + torch.arange(5, 0, -2, device=images.device)[:, None, None]) % 6
    return value - torch.minimum(chroma * saturation, value) * torch.minimum(phase, 4 - phase).clamp(0, 1)
