"""The one in-memory form of a demonstration."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from datamodules.images import Frame, Frames, decode, decode_depth


class EncodedImages(Mapping[str, Frames]):
    """JPEG or PNG frames for each view, decoded when a view is asked for."""

    def __init__(self, encoded: Mapping[str, Sequence[bytes]], *, bgr: bool = False) -> None:
        self.encoded = encoded
        self.bgr = bgr
        self._decoded: dict[str, Frames] = {}

    def frame(self, view: str, step: int) -> Frame:
        frame = decode(self.encoded[view][step])
        return frame[..., ::-1] if self.bgr else frame

    def __getitem__(self, view: str) -> Frames:
        if view not in self._decoded:
            self._decoded[view] = np.stack([self.frame(view, step) for step in range(len(self.encoded[view]))])
        return self._decoded[view]

    def __contains__(self, view: object) -> bool:
        return view in self.encoded

    def __iter__(self) -> Iterator[str]:
        return iter(self.encoded)

    def __len__(self) -> int:
        return len(self.encoded)


class EncodedDepths(EncodedImages):
    def frame(self, view: str, step: int) -> np.ndarray:
        return decode_depth(self.encoded[view][step])


@dataclass(frozen=True, kw_only=True, eq=False)
class Episode:
    name: str
    """Where it came from, for messages: a file and record, or a simulator's seed."""
    actions: Float[np.ndarray, "step action"]
    """In the robot's units. Action t is taken after seeing frame t."""
    instruction: str
    images: Mapping[str, Frames]
    """RGB frames by view: a camera role such as `primary`, or another view for that role such as `primary-2`."""
    depths: Mapping[str, Float[np.ndarray, "step height width"]] = field(default_factory=dict)
    """Metres along the camera's axis, by camera role."""
    state: Float[np.ndarray, "step state"] | None = None
    later_instructions: Mapping[int, str] = field(default_factory=dict)
    """If the instruction changes on the way: the step at which each new one begins."""
    held_out: bool = False
    """Held-out episodes are for validation. They enter neither training nor the statistics."""
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.actions)


@dataclass(frozen=True)
class Dropped:
    """Episodes that a source leaves out on purpose. They are counted and reported."""

    reason: str
    count: int = 1


@dataclass(frozen=True)
class Faulty:
    """Episodes that cannot be used as they are. They stop their shard, unless the user chose to drop them."""

    reason: str
    message: str
    count: int = 1
