"""A recipe: what each raw field of one dataset means."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self, TypeAlias

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from datamodules.conventions import ActionSpace, Resize, Role
from datamodules.errors import InputError, unknown
from datamodules.recipes.transforms import SPANNING, STEPWISE, WIDTHS
from datamodules.record import IF_SET, Record

Steps: TypeAlias = Mapping[str, ArrayLike]
"""An episode's raw arrays, keyed by their path under `steps/`."""
StepCount: TypeAlias = Annotated[int, Field(ge=0, le=10_000)]
Names: TypeAlias = Annotated[tuple[str, ...], BeforeValidator(lambda one: (one,) if isinstance(one, str) else one)]
Views: TypeAlias = Annotated[
    dict[str, PositiveFloat],
    Field(min_length=1),
    BeforeValidator(lambda one: {one: 1} if isinstance(one, str) else one),
]


class Term(Record):
    """Some columns of the action or the state."""

    key: Names = ()
    """One field, or several whose columns are joined."""
    columns: tuple[int, ...] | None = None
    apply: Names = ()
    """Transforms, in order."""
    ahead: StepCount = 0
    """How far on to look: the span of `difference` or `pose_change`, otherwise the step whose value is taken."""
    constant: tuple[float, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.key) == bool(self.constant):
            raise ValueError("give either `key` or `constant`")
        for name in self.apply:
            if name not in STEPWISE | SPANNING:
                raise unknown("transform", name, STEPWISE | SPANNING)
        spanning = [name for name in self.apply if name in SPANNING]
        if len(spanning) > 1 or (spanning and not self.ahead):
            raise ValueError(f"`{spanning[0]}` can be applied once, and needs `ahead: 1` or more")
        return self

    def compute(self, steps: Steps, first: int, length: int) -> Float[np.ndarray, "step column"]:
        if self.constant:
            return np.tile(self.constant, (length, 1))
        fields = [np.asarray(steps[key], np.float64)[first:] for key in self.key]
        values = np.hstack([field.reshape(len(field), -1) for field in fields])
        if self.columns is not None:
            if not all(-values.shape[1] <= column < values.shape[1] for column in self.columns):
                raise InputError(
                    f"The recipe takes columns {list(self.columns)} of {self}, which has {values.shape[1]}."
                )
            values = values[:, self.columns]
        # Checked here, because a gripper transform would turn NaN into a plausible number.
        if not np.isfinite(values).all():
            step = first + np.argwhere(~np.isfinite(values))[0, 0]
            raise ValueError(f"{self} is not finite at step {step}")
        for name in self.apply:
            if values.shape[1] != WIDTHS.get(name, values.shape[1]):
                raise InputError(f"`{name}` takes {WIDTHS[name]} columns, and gets {values.shape[1]} from {self}.")
            values = SPANNING[name](values, self.ahead) if name in SPANNING else STEPWISE[name](values)
        start = 0 if SPANNING.keys() & self.apply else self.ahead
        return values[start : start + length]

    def __str__(self) -> str:
        return " + ".join(self.key)


class DropRule(Record):
    """Leaves out the episodes whose episode-level field `key` matches."""

    reason: str
    key: str
    equals: bool | int | str | None = None
    contains: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.equals is None) == (self.contains is None):
            raise ValueError("give either `equals` or `contains`")
        return self

    def matches(self, value: object) -> bool:
        return value == self.equals if self.contains is None else self.contains in str(value)


class Recipe(Record):
    name: str
    aliases: Names = ()
    """Other names of the dataset, such as the one in its `dataset_info.json`."""
    url: str | None = None
    robot: str
    control_hz: PositiveFloat
    signature: dict[str, PositiveInt] = {}
    """Fields, with their number of columns, that tell this dataset from others."""
    common_schema: bool = False
    """Other datasets have the same fields, so the name in `dataset_info.json` must agree as well."""
    cameras: Annotated[dict[Role, Views], Field(min_length=1)]
    """For each role, a field, or several with the weights by which training draws among them."""
    frame_size: tuple[PositiveInt, PositiveInt] | None = None
    """Height and width of the published primary frames, by which a resized copy is recognised."""
    resize: Resize = "pad"
    colour_order: Literal["rgb", "bgr"] = "rgb"
    instruction: str
    default_instruction: str | None = IF_SET
    """For the steps of a LeRobot dataset that have none."""
    action: Annotated[tuple[Term, ...], Field(min_length=1)]
    action_space: ActionSpace = ActionSpace()
    state: tuple[Term, ...] = ()
    first_step: StepCount = 0
    drop: tuple[DropRule, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not any(term.key for term in self.action):
            raise ValueError("the action must read at least one field")
        return self

    @property
    def numeric_keys(self) -> list[str]:
        return list(dict.fromkeys(key for term in (*self.action, *self.state) for key in term.key))

    @property
    def image_keys(self) -> list[str]:
        return [key for views in self.cameras.values() for key in views]

    def kept_steps(self, steps: Steps) -> range:
        """The raw steps that have an action."""
        total = len(np.asarray(steps[next(term.key[0] for term in self.action if term.key)]))
        return range(self.first_step, total - max(term.ahead for term in self.action))

    def actions(self, steps: Steps) -> Float[np.ndarray, "step action"]:
        if not self.kept_steps(steps):
            return np.zeros((0, len(self.action_space.names)), np.float32)
        actions = self._join(self.action, steps)
        if actions.shape[1] != len(self.action_space.names):
            raise InputError(
                f"The action of recipe {self.name} has {actions.shape[1]} columns, but `action_space.names` has "
                f"{len(self.action_space.names)}: {', '.join(self.action_space.names)}."
            )
        return actions

    def states(self, steps: Steps) -> Float[np.ndarray, "step state"] | None:
        return self._join(self.state, steps) if self.state else None

    def _join(self, terms: Sequence[Term], steps: Steps) -> Float[np.ndarray, "step column"]:
        kept = self.kept_steps(steps)
        return np.hstack([term.compute(steps, kept.start, len(kept)) for term in terms]).astype(np.float32)
