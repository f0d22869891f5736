"""What a dataset's numbers and pictures mean. This travels from recipe to shards to checkpoint to policy."""

from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field, PositiveFloat, StringConstraints

from datamodules.errors import InputError
from datamodules.record import IF_SET, Record

Resize: TypeAlias = Literal["pad", "stretch"]
Role: TypeAlias = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,39}$")]
ViewWeights: TypeAlias = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]

GRIPPER_SLACK = 0.05


class ActionSpace(Record):
    names: tuple[str, ...] = ("dx", "dy", "dz", "droll", "dpitch", "dyaw", "gripper")
    """One for each column. A name that ends in `gripper` is an opening from 0 (closed) to 1, and is not rescaled."""
    units: str = "metres and radians"
    frame: str = "base"
    absolute: bool | None = IF_SET
    """Whether actions are targets, such as joint positions, rather than changes. Grippers then keep their own units."""
    own_gripper_units: bool | None = IF_SET
    """Whether, among changes, a column with `gripper` in its name is a target in the robot's units, such as degrees."""

    @property
    def brief_names(self) -> str:
        return ", ".join(self.names if len(self.names) <= 16 else [*self.names[:3], "...", self.names[-1]])

    @property
    def targets(self) -> list[bool]:
        """The columns that are positions in the robot's units. A policy must be able to reach their whole range."""
        return [bool(self.absolute or (self.own_gripper_units and "gripper" in name.lower())) for name in self.names]

    @property
    def grippers(self) -> list[bool]:
        """The columns that are openings from 0 to 1."""
        return [name.endswith("gripper") and not target for name, target in zip(self.names, self.targets, strict=True)]

    @property
    def held(self) -> list[bool]:
        """The columns that keep their last value past an episode's end. The others are motions, and stop."""
        return [target or gripper for target, gripper in zip(self.targets, self.grippers, strict=True)]

    def check_grippers(self, actions: np.ndarray, source: str) -> None:
        for name, is_gripper, values in zip(self.names, self.grippers, actions.T, strict=True):
            if is_gripper and (values.min() < -GRIPPER_SLACK or values.max() > 1 + GRIPPER_SLACK):
                raise InputError(
                    f"{source} gives `{name}` values from {values.min():.3g} to {values.max():.3g}, and a gripper must "
                    "run from 0 (closed) to 1. Apply `clip` or `invert` to it, or add `own_gripper_units: true` to "
                    "`action_space`, so that it is normalised like the rest."
                )


class Conventions(Record):
    name: Annotated[str, StringConstraints(pattern=r"^[\w.-]+$")]
    robot: str
    control_hz: PositiveFloat | None
    action: ActionSpace = ActionSpace()
    cameras: dict[Role, ViewWeights] = {"primary": (1.0,)}
    """For each camera role, the weight of each view that can fill it. Training draws one view per clip."""
    resize: Resize = "pad"
    """How a frame becomes square: centred on black with its shape kept, or stretched."""
    state_size: Annotated[int, Field(ge=0, le=100_000)] = 0
    action_limits: tuple[PositiveFloat, ...] | None = IF_SET
    """If the actions have a range of their own, as CALVIN's do, it maps to [-1, 1] instead of the percentiles."""
    depth: tuple[Role, ...] | None = IF_SET
    """The cameras whose depth is stored too."""
    scenes: tuple[str, ...] | None = IF_SET
    """The scenes of a benchmark that the episodes show."""
    scripted: bool | None = IF_SET
    """Whether a benchmark that has human demonstrations was played by a script instead."""

    def views(self, role: str) -> list[str]:
        """The names under which a role's views are stored: `primary`, `primary-2`, ..."""
        return [role, *(f"{role}-{number}" for number in range(2, len(self.cameras[role]) + 1))]

    @property
    def all_views(self) -> list[str]:
        return [view for role in sorted(self.cameras) for view in self.views(role)]
