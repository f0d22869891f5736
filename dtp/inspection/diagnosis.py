"""Why a task failed, from its trace: the stage that it reached, the cause, the deciding step and the evidence."""

import enum
from typing import NamedTuple

import numpy as np

from dtp.evaluation.trace import Trace


class Cause(enum.StrEnum):
    NEVER_APPROACHED = "never approached"
    WRONG_OBJECT = "wrong object"
    MISSED_GRASP = "missed grasp"
    DROPPED = "dropped"
    WRONG_WAY = "wrong direction or place"
    STALLED = "stalled"
    OUT_OF_TIME = "out of time"
    IMPOSSIBLE = "made impossible by an earlier task"
    UNEXPLAINED = "unexplained"


class Finding(NamedTuple):
    cause: Cause
    step: int
    """From the task's start."""
    evidence: str


STAGES = ("started", "approached", "touched", "grasped", "moved")
MOVED, REVERSED = 0.3, -0.6
"""The progress from which the target has been moved, or moved the wrong way, and not just bumped."""
ENDING = 0.2
"""The share of a task's steps that tell how it ended."""
STILL = 0.012
"""Metres. A hand that stays within this is at rest."""
LIFTED = 0.008
FLICKER_SECONDS = 0.15


def stage(trace: Trace) -> str:
    case = _Case(trace)
    reached = [True, case.near.any(), case.target.touched.any(), len(case.grips), case.has_moved]
    return STAGES[max(number for number, is_reached in enumerate(reached) if is_reached)]


def diagnose(trace: Trace) -> Finding:
    """The first rule that applies decides. A mistake that the policy recovered from is not the cause."""
    case = _Case(trace)
    if case.has_handled_target:
        rules = [case.reversed, case.lost, case.fell, case.refused, case.stalled, case.advancing, case.astray]
        rules += [case.abandoned]
    else:
        rules = [case.let_go, case.wrong_object, case.closed_beside, case.fell, case.blocked, case.withdrew]
        rules += [case.stalled, case.arriving, case.never_near, case.no_effect]
    if trace.obstacle:
        return Finding(Cause.IMPOSSIBLE, 0, f"At the start, {trace.obstacle}.")
    if trace.mishap:
        return Finding(Cause.WRONG_WAY, *trace.mishap)
    found = next(filter(None, (rule() for rule in rules)), None)
    return found or Finding(Cause.UNEXPLAINED, case.end, f"It got {max(trace.progress):.0%} of the way.")


def spans(flags: np.ndarray, gap: int = 0) -> list[tuple[int, int]]:
    """The first index of each run of true values, and the one after its last. Runs up to `gap` apart are one."""
    found = np.flatnonzero(flags)
    groups = np.split(found, np.flatnonzero(np.diff(found) > gap + 1) + 1) if len(found) else []
    return [(int(group[0]), int(group[-1]) + 1) for group in groups]


def closings(trace: Trace) -> list[int]:
    """The steps at which open fingers were told to close, with the hand at the target. A flicker does not count."""
    distance = np.linalg.norm(trace.hand[1:] - trace.things[trace.target].position[:-1], axis=1)
    closed = spans(trace.actions[:, -1] <= 0.5, gap=int(FLICKER_SECONDS * trace.control_hz))
    is_new = ~trace.things[trace.target].held
    return [step for step, _ in closed if step and is_new[step] and distance[step] < 1.5 * trace.reach]


def _cm(metres: float) -> str:
    return f"{100 * metres:.1f} cm"


class _Case:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.name, self.target = trace, trace.target, trace.things[trace.target]
        self.end, self.progress = len(trace.actions), trace.progress
        self.ending = max(1, self.end - max(1, round(ENDING * self.end)))
        self.distance = np.linalg.norm(trace.hand - self.target.position, axis=1)
        self.near = (self.distance < trace.reach) | self.target.touched
        # Contacts flicker, so a short gap does not end a grip, and a single state does not make one.
        self.grips = [(first, last) for first, last in spans(self.target.held, gap=2) if not first or last - first > 1]
        height = self.target.position[:, 2] - self.target.position[0, 2]
        self.carries = [
            (first, last)
            for first, last in self.grips
            if not first or (height[first:last].max() > LIFTED and not self._slips_off_an_edge(first, last))
        ]
        self.has_moved = self.progress.max() > MOVED or self.progress.min() < REVERSED
        self.has_handled_target = bool(self.carries) if trace.must_carry else self.has_moved

    def _slips_off_an_edge(self, first: int, last: int) -> bool:
        """Such a grasp was off from the start, so it is a miss and not a drop."""
        stayed_closed = last <= self.end and self.trace.actions[first:last, -1].max() <= 0.5
        return bool(stayed_closed and self.distance[first] > 0.4 * self.trace.reach)

    # After the target has been picked up or moved.

    def reversed(self) -> Finding | None:
        if self.trace.must_carry or self.progress.min() > min(REVERSED, -self.progress.max()):
            return None
        evidence = f"It moved {self.name} the opposite way, by {-self.progress.min():.0%} of what was asked."
        return Finding(Cause.WRONG_WAY, int(np.argmax(self.progress < REVERSED)), evidence)

    def lost(self) -> Finding | None:
        ended = [last for _, last in self.carries if last <= self.end]
        has_recovered = len(ended) == 1 and self.target.held[-1] and self.progress[-1] > 1
        if not self.trace.must_carry or not ended or has_recovered:
            return None
        height, destination = self.target.position[:, 2], self.trace.destination
        falls = {step: height[step - 1] - height[step - 1 : step + 12].min() for step in ended}
        drops = [step for step in ended if not destination or (falls[step] > LIFTED and self.progress[step - 1] < 0.9)]
        if not drops:
            evidence = f"It let go of {self.name} {self.progress[ended[0] - 1]:.0%} of the way to {destination}"
            return Finding(Cause.WRONG_WAY, ended[0], f"{evidence}, and it did not come to rest there.")
        step, again = drops[0], f" That happened {len(drops)} times." * (len(drops) > 1)
        has_opened = self.trace.actions[max(step - 3, 0) : step, -1].max() > 0.5
        what = f"fell {_cm(falls[step])}" if falls[step] > LIFTED else "was put back down"
        evidence = f"{'The fingers opened' if has_opened else 'The grip slipped'}, and {self.name} {what}.{again}"
        return Finding(Cause.DROPPED, step, evidence)

    def refused(self) -> Finding | None:
        is_waiting = self.trace.destination and self.target.held[-1]
        if self.progress.max() < 1 or is_waiting:
            return None
        evidence = f"It moved {self.name} far enough, but {self.trace.refusal}."
        return Finding(Cause.WRONG_WAY, int(np.argmax(self.progress >= 1)), evidence)

    def advancing(self) -> Finding | None:
        if self.progress[-1] < self.progress[: self.ending].max() + 0.1:
            return None
        return Finding(Cause.OUT_OF_TIME, self.end, f"It was {self.progress[-1]:.0%} of the way, and still gaining.")

    def astray(self) -> Finding | None:
        shift = np.linalg.norm(self.target.position - self.target.position[0], axis=1)
        is_held = self.trace.must_carry and self.target.held[-1]
        if not is_held and (shift.max() < 0.08 or self.progress.max() > 0.6):
            return None
        evidence = f"It moved {self.name} {_cm(shift.max())}, and ended {self.progress[-1]:.0%} of the way."
        return Finding(Cause.WRONG_WAY, int(np.argmax(shift > shift.max() / 2)), evidence)

    def abandoned(self) -> Finding | None:
        step = int(np.argmax(self.progress > 0.95 * self.progress.max()))
        if self.target.touched[step:].all():
            evidence = f"It stayed on {self.name}, but got no further than {self.progress.max():.0%} of the way."
            return Finding(Cause.STALLED, step, evidence) if step < self.ending else None
        step += int(np.argmin(self.target.touched[step:]))
        return Finding(Cause.DROPPED, step, f"It lost hold of {self.name} {self.progress.max():.0%} of the way.")

    # Before that.

    def let_go(self) -> Finding | None:
        """It had a firm grip, and opened the fingers. One that slips out before it has moved anything is a miss."""
        firm = [last for first, last in self.grips if last - first > 1.5 * FLICKER_SECONDS * self.trace.control_hz]
        opened = [last for last in firm if last <= self.end and self.trace.actions[last - 1, -1] > 0.5]
        if not opened or self.target.held[-1]:
            return None
        evidence = f"It gripped {self.name}, and let go after only {max(0, self.progress.max()):.0%} of the way."
        return Finding(Cause.DROPPED, opened[0], evidence)

    def wrong_object(self) -> Finding | None:
        found = []
        for name, thing in self.trace.things.items():
            is_near = np.linalg.norm(self.trace.hand - thing.position, axis=1) < self.trace.reach
            # What the hand starts on belongs to the task before, until it has left it.
            own = int(np.argmin(np.append((is_near | thing.touched)[:-1], False))) if thing.touched[:3].any() else 0
            near, shift = is_near[own:], np.linalg.norm(thing.position[own:] - thing.position[own], axis=1)
            handled = near & (thing.held[own:] | (thing.touched[own:] & (shift > 0.01)))
            handled[max(0, self.ending - own) :] = False
            if name != self.name and handled.any():
                found.append((int(near.sum()), own + int(np.argmax(handled)), name))
        if not found:
            return None
        dwell, step, name = max(found)
        stayed_at_target = self.target.touched[:step].any() and dwell <= (self.distance < self.trace.reach).sum()
        if stayed_at_target or min(closings(self.trace), default=step) < step:
            return None
        return Finding(Cause.WRONG_OBJECT, step, f"It went for {name}, not {self.name}.")

    def closed_beside(self) -> Finding | None:
        # A grasp that still holds at the end is not a miss, whatever came before it.
        if not self.trace.must_carry or self.target.held[-1] or not (steps := closings(self.trace)):
            return None
        step = steps[0]
        tries = f" It tried {len(steps)} times." * (len(steps) > 1)
        return Finding(
            Cause.MISSED_GRASP, step, f"The fingers closed {_cm(self.distance[step + 1])} from {self.name}.{tries}"
        )

    def blocked(self) -> Finding | None:
        pressing = self.target.touched[1:] & ~self.target.held[1:] & (self._effort > 0.002)
        if pressing[self.ending - 1 :].mean() < 0.5:
            return None
        step = spans(pressing, gap=2)[-1][0]
        evidence = f"The fingers pressed on {self.name}, {_cm(self.distance[step])} from its middle, without moving it."
        return Finding(Cause.MISSED_GRASP, step, evidence)

    def withdrew(self) -> Finding | None:
        step = int(self.distance.argmin())
        if (
            not (self.target.touched.any() or closings(self.trace))
            or self.distance[step:].max() < self.distance[step] + 0.05
        ):
            return None
        return self.no_effect()

    def arriving(self) -> Finding | None:
        if self.near[: self.ending].any() or self.distance[-1] > self.distance[: self.ending].min() - STILL:
            return None
        return Finding(
            Cause.OUT_OF_TIME, self.end, f"It was {_cm(self.distance[-1])} from {self.name}, and closing in."
        )

    def never_near(self) -> Finding | None:
        if self.near.any():
            return None
        evidence = f"The hand came no nearer to {self.name} than {_cm(self.distance.min())}."
        return Finding(Cause.NEVER_APPROACHED, int(self.distance.argmin()), evidence)

    def no_effect(self) -> Finding | None:
        step = int(self.distance.argmin())
        if self.grips:
            evidence = f"It had {self.name} between its fingers, but moved it only {max(0, self.progress.max()):.0%}."
            return Finding(Cause.STALLED if self.target.held[-1] else Cause.MISSED_GRASP, self.grips[0][0], evidence)
        return Finding(
            Cause.MISSED_GRASP, step, f"It came within {_cm(self.distance[step])} of {self.name}, to no effect."
        )

    # At any stage.

    def fell(self) -> Finding | None:
        fall = self.target.position[0, 2] - self.target.position[:, 2]
        if self.trace.destination or fall[-1] < 0.08:
            return None
        step = int(np.argmax(fall > LIFTED))
        if self.target.held[max(0, step - 10) : step].any():
            return Finding(Cause.DROPPED, step, f"It lost {self.name} over an edge, and it fell {_cm(fall[-1])}.")
        return Finding(Cause.WRONG_WAY, step, f"It knocked {self.name} over an edge, and it fell {_cm(fall[-1])}.")

    def stalled(self) -> Finding | None:
        moving = (np.linalg.norm(self.trace.hand - self.trace.hand[-1], axis=1) > STILL) | (
            np.abs(self.progress - self.progress[-1]) > 0.1
        )
        step = int(np.flatnonzero(moving).max(initial=-1)) + 1
        if step > self.ending:
            return None
        where = f"holding {self.name}" if self.target.held[-1] else f"{_cm(self.distance[-1])} from {self.name}"
        return Finding(Cause.STALLED, step, f"The hand stood still for the last {self.end - step} steps, {where}.")

    @property
    def _effort(self) -> np.ndarray:
        return np.linalg.norm(self.trace.actions[:, :3], axis=1)
