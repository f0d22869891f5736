"""What the policy sees and predicts at one step."""

from dataclasses import dataclass, replace
from typing import Self

from datamodules.conventions import Conventions
from datamodules.errors import InputError, require_positive


@dataclass(frozen=True, kw_only=True)
class Window:
    cameras: tuple[str, ...] = ("primary",)
    """The camera roles that the policy reads."""
    depth: tuple[str, ...] = ()
    """Those of the cameras whose depth it reads too."""
    image_size: int = 224
    """The side of the square frames that the network gets."""
    state: bool = False
    """Whether the policy also reads the robot's state."""
    frames: int = 2
    """Consecutive observations, ending with the current one."""
    horizon: int = 15
    """Actions predicted from the current step on."""

    def __post_init__(self) -> None:
        require_positive(self, "image_size", "frames", "horizon")
        if not self.cameras or len(set(self.cameras)) != len(self.cameras):
            raise InputError(f"cameras must list at least one camera, each once, got {list(self.cameras)}.")
        if not set(self.depth) <= set(self.cameras) or len(set(self.depth)) != len(self.depth):
            raise InputError(
                f"data.window.depth must be among the cameras {list(self.cameras)}, each once, got {list(self.depth)}."
            )

    @property
    def action_tokens(self) -> int:
        """The actions start at the oldest frame. Those before the current step are learned, and never executed."""
        return self.frames - 1 + self.horizon

    def within(self, conventions: Conventions) -> Self:
        """Less the inputs that a dataset lacks, which the network masks."""
        cameras = tuple(camera for camera in self.cameras if camera in conventions.cameras)
        if not cameras:
            raise InputError(
                f"The policy reads camera {self.cameras[0]!r}, but {conventions.name} has only: "
                f"{', '.join(conventions.cameras)}. Change --data.window.cameras, or convert it again with that camera."
            )
        depth = tuple(camera for camera in self.depth if camera in (conventions.depth or ()))
        return replace(self, cameras=cameras, depth=depth, state=self.state and conventions.state_size > 0)

    @property
    def inputs(self) -> list[str]:
        """For messages."""
        cameras = [f"camera {camera!r}" for camera in self.cameras]
        return [*cameras, *(f"depth of {camera!r}" for camera in self.depth), *["robot state"] * self.state]
