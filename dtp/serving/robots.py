"""What existing clients expect of an action. The robot that a policy was trained for decides which applies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

OPENING = (0.0, 1.0)
"""A gripper's values for closed and for open, as dtp has them."""


@dataclass(frozen=True, kw_only=True)
class Robot:
    benchmarks: tuple[str, ...] = ()
    """The harness's benchmarks that simulate it, by their package's name."""
    gripper: tuple[float, float] = OPENING
    in_openpi: bool = False
    """Whether openpi has a client for it, with the same gripper."""
    world_frame: bool = False
    """Whether motions in the tool's frame must be turned, by the pose that starts the harness's `states`."""
    rotation: str = "euler_xyz"
    same_state: bool = False
    """Whether those benchmarks' `states` are laid out as its dataset's are."""
    task_prefix: str = ""
    """Of the harness's `task_name`, where one benchmark has several robots."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """What the benchmark is to be constructed with."""


ROBOTS = {
    # Its deltas are in metres and radians, as ours are, and not CALVIN's `rel_actions`.
    "Franka in CALVIN": Robot(
        benchmarks=("calvin",), gripper=(-1, 1), world_frame=True, parameters={"absolute_action": False}
    ),
    # The dataset's states have robosuite's axis-angles, which do not flip at pi as the harness's default does.
    "Franka in LIBERO": Robot(
        benchmarks=("libero", "libero_mem", "libero_plus", "libero_pro"),
        gripper=(1, -1),
        in_openpi=True,
        same_state=True,
        rotation="axis_angle",
        parameters={"absolute_action": False, "quat_no_antipodal": True},
    ),
    # SimplerEnv's adapter opens above 0.5 in both modes, although its spec says that a positive value closes.
    "WidowX": Robot(benchmarks=("simpler",), task_prefix="widowx", parameters={"gripper_mode": "binary"}),
    "Google robot": Robot(benchmarks=("simpler",), task_prefix="google_robot", parameters={"gripper_mode": "sticky"}),
}

DROID_GRIPPER, DROID_CHUNK = (1.0, 0.0), (10, 8)
"""openpi's DROID client asserts this shape: seven joint velocities and the gripper."""
