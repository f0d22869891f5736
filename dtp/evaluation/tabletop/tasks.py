"""The three tasks: their wordings, their random starts, and what counts as success."""

from dataclasses import dataclass

import numpy as np

from dtp.evaluation.tabletop.world import COLOURS, REST_HEIGHT, World

WORDINGS = {
    "lift": (
        "lift the {colour} block",
        "pick up the {colour} block",
        "raise the {colour} one",
        "grab the {colour} brick and hold it up",
    ),
    "push": (
        "push the {colour} block {side}",
        "slide the {colour} block to the {side}",
        "shove the {colour} one {side}",
        "nudge the {colour} brick to the {side}",
    ),
    "place": (
        "place the {colour} block on the plate",
        "put the {colour} block on the plate",
        "set the {colour} one on the dish",
        "carry the {colour} brick to the plate",
    ),
}
SIDES = {"left": -1, "right": 1}
MAX_STEPS = 50

LIFT_HEIGHT = 0.06
PUSH_DISTANCE = 0.06
PLATE_TOLERANCE = 0.03
"""Between the centres of the block and the plate."""

_AREA = np.array([0.13, 0.1])
_SPACING = 0.1


@dataclass(frozen=True)
class Goal:
    kind: str
    colour: str
    side: str
    wording: int

    @property
    def instruction(self) -> str:
        return WORDINGS[self.kind][self.wording].format(colour=self.colour, side=self.side)


def set_up(world: World, kind: str, random: np.random.Generator) -> Goal:
    """Arranges the table and picks a goal. The arrangement does not hint at which block is meant."""
    while True:
        places = random.uniform(-_AREA, _AREA, (len(COLOURS) + 1, 2))
        gaps = np.linalg.norm(places[:, None] - places, axis=-1)[np.triu_indices(len(places), 1)]
        if gaps.min() > _SPACING:
            break
    hand = np.array(
        [*random.uniform(-0.6 * _AREA, 0.6 * _AREA), random.uniform(0.09, 0.12), 0, 0, random.uniform(-0.3, 0.3)]
    )
    world.arrange(hand, np.column_stack([places[1:], random.uniform(-np.pi, np.pi, len(COLOURS))]), places[0])
    colour, side = COLOURS[random.integers(len(COLOURS))], list(SIDES)[random.integers(len(SIDES))]
    return Goal(kind, colour, side, int(random.integers(len(WORDINGS[kind]))))


class Judge:
    def __init__(self, world: World, goal: Goal) -> None:
        self._world, self._goal = world, goal
        self._start = world.position(goal.colour)
        self._was_lifted = False

    def solved(self) -> bool:
        """Call it after every step."""
        world, goal = self._world, self._goal
        position = world.position(goal.colour)
        height = position[2] - REST_HEIGHT
        self._was_lifted |= height > 0.015
        if goal.kind == "lift":
            return bool(height > LIFT_HEIGHT and world.fingers_on(goal.colour) == 2)
        if goal.kind == "push":
            along, across = SIDES[goal.side] * (position[0] - self._start[0]), abs(position[1] - self._start[1])
            return bool(along > max(PUSH_DISTANCE, across) and not self._was_lifted)
        on_plate = np.linalg.norm(position[:2] - world.plate) < PLATE_TOLERANCE and height < 0.003
        return bool(on_plate and self._was_lifted and not world.fingers_on(goal.colour))
