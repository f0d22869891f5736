"""Experts with a planted fault, on both benchmarks. Each gives its episodes' traces."""

from dataclasses import asdict, replace

import numpy as np

from dtp.evaluation.calvin import Calvin
from dtp.evaluation.calvin.chains import official_chain
from dtp.evaluation.calvin.scenes import COLOURS as CALVIN_COLOURS
from dtp.evaluation.calvin.scenes import Snapshot
from dtp.evaluation.tabletop import Tabletop
from dtp.evaluation.tabletop.expert import expert_action
from dtp.evaluation.tabletop.world import COLOURS
from dtp.inspection.diagnosis import Cause

CAUSES = {
    "offset": Cause.MISSED_GRASP,
    "wrong block": Cause.WRONG_OBJECT,
    "early release": Cause.DROPPED,
    "reversed": Cause.WRONG_WAY,
    "freeze": Cause.STALLED,
}
OPPOSITE = {"left": "right", "right": "left"}


def failures(benchmark, simulator, episodes, make_actor, fault, size):
    """`size` is metres for an offset and for the height of a release, and steps for a freeze."""
    for episode in episodes:
        task = simulator.reset(0, episode)[0]
        simulator.begin(task)
        angle = np.random.default_rng(episode).uniform(0, 2 * np.pi)
        offset = np.array([np.cos(angle), np.sin(angle), 0]) * size * (fault == "offset")
        act, height = make_actor(simulator, task, fault, offset)
        states, actions, rest, opened = [simulator.world_state().copy()], [], height(), -99
        for step in range(task.max_steps):
            action = act()
            if fault == "early release" and height() > rest + size:
                opened = step
            if step < opened + benchmark.conventions.control_hz / 3:
                action = np.eye(7)[6]
            if fault == "freeze" and step >= size:
                action = actions[-1] * np.eye(7)[6]
            actions.append(action)
            if simulator.step(action):
                break
            states.append(simulator.world_state().copy())
        else:
            yield episode, benchmark.trace(asdict(task), np.array(states), np.array(actions))


def tabletop_failures(fault, size, episodes):
    tasks = {"offset": ("lift", "place"), "early release": ("lift", "place"), "reversed": ("push",)}
    benchmark = Tabletop(tasks=tasks.get(fault, ("lift", "push", "place")))
    return failures(benchmark, benchmark.simulator(), episodes, _tabletop_actor, fault, size)


class _Misjudged:
    def __init__(self, world, offset):
        self._world, self._offset = world, offset

    def __getattr__(self, name):
        return getattr(self._world, name)

    def position(self, colour):
        return self._world.position(colour) + self._offset


def _tabletop_actor(simulator, task, fault, offset):
    goal = simulator._told
    if fault == "wrong block":
        goal = replace(goal, colour=COLOURS[COLOURS.index(goal.colour) - 1])
    if fault == "reversed":
        goal = replace(goal, side=OPPOSITE[goal.side])
    world = _Misjudged(simulator.world, offset)
    return lambda: expert_action(world, goal), lambda: simulator.world.position(goal.colour)[2]


def calvin_failures(fault, size, count, first=0, simulator=None):
    """On the first tasks of official chains that the fault can apply to."""
    verbs = {"reversed": ("push", "rotate"), "wrong block": ("lift", "push", "rotate"), "freeze": ("",)}
    firsts = {n: official_chain(n).tasks[0] for n in range(first, 1000)}
    fitting = [n for n, task in firsts.items() if task.startswith(verbs.get(fault, "lift")) and "into" not in task]
    benchmark = Calvin(renderer="tiny")
    return failures(benchmark, simulator or benchmark.simulator(), fitting[:count], _calvin_actor, fault, size)


def _calvin_actor(simulator, task, fault, offset):
    words = task.name.split("_")
    block = CALVIN_COLOURS.index(words[1]) if words[1] in CALVIN_COLOURS else 0
    if fault == "wrong block":
        words[1] = CALVIN_COLOURS[block - 1]
    if fault == "reversed":
        words[3] = OPPOSITE[words[3]]
    simulator.expert.begin("_".join(words), simulator.now)

    def act():
        seen = Snapshot(simulator.now.values.copy())
        seen.blocks[block, :3] += offset
        return simulator.expert.act(seen)

    return act, lambda: simulator.now.blocks[block, 2]
