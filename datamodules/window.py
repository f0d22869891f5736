"""What the policy sees and predicts at one step."""

from dataclasses import dataclass

from datamodules.errors import InputError, require_positive


@dataclass(frozen=True, kw_only=True)
class Window:
    cameras: tuple[str, ...] = ("primary",)
    """The camera roles that the policy reads."""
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

    @property
    def action_tokens(self) -> int:
        """The actions start at the oldest frame. Those before the current step are learned, and never executed."""
        return self.frames - 1 + self.horizon
