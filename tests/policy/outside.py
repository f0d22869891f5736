"""A vision encoder as a user would write one."""

from dataclasses import dataclass

from torch import nn

from dtp.model import VisionConfig, VisionEncoder


@dataclass(frozen=True)
class Pooled(VisionConfig):
    width: int = 16

    def build(self, image_size, text_width):
        return PooledEncoder(self.width)


class PooledEncoder(VisionEncoder):
    def __init__(self, width):
        super().__init__()
        self.width, self.project = width, nn.Linear(3, width)

    def forward(self, images, text):
        return self.project(nn.functional.adaptive_avg_pool2d(images, 2).flatten(2).transpose(1, 2))
