"""The three replaceable parts. Each is a module, built by a frozen dataclass that `class_path` chooses."""

import math
from abc import ABC, abstractmethod

from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from datamodules.errors import InputError
from dtp.model.randomness import Randomness
from dtp.model.trunk import Prefix, Trunk


class Encoder(nn.Module):
    width: int
    """Of its outputs."""
    is_backbone = False
    """A backbone trains at `optimizer.backbone_scale` times the learning rate."""

    def load_pretrained(self) -> None:
        """Called once, when a run starts and has no other weights for this part. Building must not download."""


class TextEncoder(Encoder, ABC):
    """If none of its parameters is trained, its states are cached."""

    @abstractmethod
    def forward(
        self, tokens: Int[Tensor, "batch token"], valid: Bool[Tensor, "batch token"]
    ) -> Float[Tensor, "batch token width"]:
        """CLIP's token ids, padded on the right with its end-of-text id."""


class VisionEncoder(Encoder, ABC):
    @abstractmethod
    def forward(
        self, images: Float[Tensor, "frame 3 size size"], text: Float[Tensor, "frame text_width"]
    ) -> Float[Tensor, "frame patch width"]:
        """Images have ImageNet's normalisation. `text` is the mean of the instruction's states."""

    def add_depth(self) -> None:
        """Optional: makes `self.depth`, after which `forward` may be given `depth=`, of (frame, 3, size, size).

        While its weights are new, and wherever the input is zero, it must add nothing.
        """
        raise InputError(f"{type(self).__name__} cannot read depth. Give it `add_depth`, or empty data.window.depth.")

    def locate(
        self, weights: Float[Tensor, "frame patch"], images: Tensor, text: Tensor, **depth: Tensor
    ) -> Float[Tensor, "frame row column"]:
        """Spreads a weight for each output over the picture. By default, the outputs are the cells of a square grid."""
        return weights.unflatten(1, (math.isqrt(weights.shape[1]), -1))


class Head(nn.Module, ABC):
    """Turns the trunk's reading of text and frames into normalised actions."""

    @abstractmethod
    def loss(
        self, trunk: Trunk, prefix: Prefix, actions: Float[Tensor, "window token action"], randomness: Randomness
    ) -> Float[Tensor, "window token"]: ...

    @abstractmethod
    def sample(
        self, trunk: Trunk, prefix: Prefix, noise: Float[Tensor, "window token action"]
    ) -> Float[Tensor, "window token action"]:
        """Takes all its randomness from `noise`, and never waits for the device: it may run in a CUDA graph."""


class TextConfig(ABC):
    @abstractmethod
    def build(self) -> TextEncoder: ...


class VisionConfig(ABC):
    @abstractmethod
    def build(self, image_size: int, text_width: int) -> VisionEncoder: ...


class HeadConfig(ABC):
    @abstractmethod
    def build(self, width: int, action_size: int, action_tokens: int) -> Head: ...
