"""The networks' sizes. The defaults are the paper's."""

from dataclasses import dataclass
from typing import Literal

from datamodules.errors import InputError, require_at_least, require_positive


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    width: int = 128
    """Features for each point. The layers are from half to eight times as wide."""
    ratios: tuple[float, float] = (0.2, 0.25)
    """The share of its points that each of the two levels keeps as centres."""
    radii: tuple[float, float] = (0.2, 0.4)
    """Of each level's neighbourhoods, in a cloud that is scaled to fit [-1, 1]."""
    neighbours: int = 64
    """The most points in a neighbourhood. The first by index are kept."""
    batch_norm: bool = True
    """A cloud's points all have much the same flow, so a small batch's statistics blur it. Off, learning is faster."""
    flow_scale: float = 1.0
    """Multiplies the goal flow, which is in metres."""
    offsets: bool = False
    """Also tell each of the object's points where it is on the object. Not in the paper; it helps small clouds."""

    def __post_init__(self) -> None:
        require_at_least(2, width=self.width)
        require_positive(self, "neighbours", "flow_scale")
        if not (min(self.ratios) > 0 and max(self.ratios) <= 1 and min(self.radii) > 0):
            raise InputError(f"ratios must be in (0, 1] and radii above 0, got {self.ratios} and {self.radii}.")

    def squared_radius(self, level: int) -> float:
        """Halfway between two of the values that a squared distance can take, so that rounding never decides."""
        return (int((self.radii[level] * GRID) ** 2) + 0.5) / GRID**2


GRID = 1024
"""Positions are multiples of 1 / GRID. They are then exact in float16, and squared distances in float32."""


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    encoder: EncoderConfig = EncoderConfig()
    hidden: tuple[int, ...] = (128, 128, 128)
    """The hidden layers of the actor's head and of each Q head."""
    denoising_steps: int = 5
    """Steps of the diffusion actor, or time points of the consistency actor."""
    denoiser_activation: Literal["mish", "silu", "relu"] = "mish"
    """On a CPU, Mish costs more than the layers around it."""

    def __post_init__(self) -> None:
        require_at_least(2, denoising_steps=self.denoising_steps)
        if not self.hidden or min(self.hidden) < 1:
            raise InputError(f"hidden must list at least one width above 0, got {list(self.hidden)}.")
