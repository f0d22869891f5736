"""What the agent is asked to do."""

from dataclasses import dataclass
from typing import Literal

from datamodules.errors import InputError, require_at_least, require_positive


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    name: str = "bin"
    """`bin`, `simple`, or the id of a Gymnasium task with box spaces."""
    goal: Literal["6d", "translation", "upright"] = "6d"
    """A stable pose, the start's orientation, or upright at any yaw. Each lies anywhere on the bin's floor."""
    start: Literal["dropped", "stable"] = "dropped"
    """Dropped in a random orientation, or put down in one of its stable poses."""
    object: str | None = None
    """The one object to use. By default, each episode draws one from the split."""
    split: str | None = None
    """A named group of objects. By default, the training objects."""
    sizes: tuple[float, ...] | None = None
    """Each episode scales its object by one of these. By default 0.8 to 1.2, and 1 for your own meshes."""
    object_points: int = 400
    """Points on the object, each a possible contact."""
    background_points: int = 400
    episode_steps: int | None = None
    """The time limit. By default 10 pokes, or a Gymnasium task's own."""

    def __post_init__(self) -> None:
        require_at_least(8, object_points=self.object_points)
        require_at_least(0, background_points=self.background_points)
        require_positive(self, "episode_steps")
        if self.object is not None and self.split is not None:
            raise InputError(f"Give an object ({self.object}) or a split ({self.split}); set the other to null.")
        if self.sizes is not None and not (self.sizes and min(self.sizes) > 0):
            raise InputError(f"sizes must be factors above 0, got {list(self.sizes)}.")

    @property
    def has_clouds(self) -> bool:
        return self.name in ("bin", "simple")
