"""The 1000 official chains with their start states, and random chains for demonstrations."""

import functools
import re
from dataclasses import dataclass
from importlib.resources import files

import numpy as np

from dtp.evaluation.calvin.scenes import COLOURS, DRAWER_TRAVEL, SCENES, SLIDER_TRAVEL, SWITCH_TRAVEL

OFFICIAL_CHAINS = 1000
LENGTH = 5
SIDES = ("left", "right")
TASKS = (
    *(f"{verb}_{colour}_block_{side}" for verb in ("rotate", "push") for colour in COLOURS for side in SIDES),
    *(f"lift_{colour}_block_{place}" for colour in COLOURS for place in ("table", "slider", "drawer")),
    *(f"move_slider_{side}" for side in SIDES),
    *(f"turn_{how}_{light}" for light in ("lightbulb", "led") for how in ("on", "off")),
    *("open_drawer", "close_drawer", "place_in_slider", "place_in_drawer"),
    *("push_into_drawer", "stack_block", "unstack_block"),
)

# The figures of CALVIN's `get_env_state_for_initial_condition`.
_HAND = (0.02586889, -0.2313129, 0.5712808, 3.09045411, -0.02908596, 1.50013585, 0.07999963)
_JOINTS = (-1.21779124, 1.03987629, 2.11978254, -2.34205014, -0.87015899, 1.64119093, 0.55344928)
_SHELF = {
    "slider_left": (-0.240851662, 0.0924044687, 0.460990009),
    "slider_right": (0.070341633, 0.0924044687, 0.460990009),
}
_TABLE = ((0.0500000896, -0.120000177, 0.459990009), (0.229995412, -0.11999514, 0.45999001))
_PLACES = {"T": "table", "L": "slider_left", "R": "slider_right"}


@dataclass(frozen=True, eq=False)
class Chain:
    scene: str
    tasks: tuple[str, ...]
    robot: np.ndarray
    """CALVIN's `robot_obs`."""
    fixtures: np.ndarray
    """The slider, the drawer, the button, the switch, the bulb and the LED."""
    blocks: np.ndarray
    """Poses, in the order of `COLOURS`."""


@functools.cache
def _table() -> list[list[str]]:
    lines = (files(__package__) / "chains.txt").read_text().splitlines()
    return [line.split() for line in lines if not line.startswith("#")]


def official_chain(index: int) -> Chain:
    code, *numbers = _table()[index]
    led, bulb, left, opened = map(int, code[:4])
    places = [_PLACES[letter] for letter in code[4:]]
    condition = [led, bulb, "left" if left else "right", "open" if opened else "closed", *places, 0]
    random = np.random.RandomState(_pyhash(f"dict_values({condition})"))
    spots = list(_TABLE)
    random.shuffle(spots)
    # Pink always takes the second spot, even when it is alone on the table.
    on_table = [spots[0], spots[places[0] == "table"], spots[1]]
    yaws = random.uniform(np.pi / 2 - np.pi / 8, np.pi / 2 + np.pi / 8, 3)
    blocks = [[*_SHELF.get(place, spot), 0, 0, yaw] for place, spot, yaw in zip(places, on_table, yaws, strict=True)]
    tasks = tuple(TASKS[int(number)] for number in numbers)
    return Chain("D", tasks, np.array([*_HAND, *_JOINTS, 1]), _fixtures(left, opened, bulb, led), np.array(blocks))


def _pyhash(text: str) -> int:
    """`pyhash.fnv1_32`. Unlike the textbook's FNV-1, it starts from 0 and reads UTF-16."""
    value = 0
    for byte in text.encode("utf-16-le"):
        value = (value * 16777619 % 2**32) ^ byte
    return value


def _fixtures(left: int, opened: int, bulb: int, led: int) -> np.ndarray:
    return np.array([SLIDER_TRAVEL * left, DRAWER_TRAVEL * opened, 0, SWITCH_TRAVEL * bulb, bulb, led], float)


def random_chain(scene_name: str, random: np.random.Generator) -> Chain:
    """Five tasks that can follow each other, from a start that is like the official ones but never one of them."""
    scene, flags = SCENES[scene_name], random.integers(2, size=4).tolist()
    places = ["table", *random.choice(["table", "left", "right"], 2, replace=False).tolist()]
    random.shuffle(places)
    while abs(np.subtract(*(spots := random.uniform(*scene.table_x, 2)))) < 0.15:
        pass
    blocks, free = [], spots.tolist()
    for place in places:
        if place == "table":
            x, y = free.pop(), random.uniform(-0.13, -0.1)
        else:
            x, y = scene.shelf_x + (-0.14 if place == "left" else 0.17) + random.uniform(-0.02, 0.02), 0.09
        blocks.append([x, y, 0.45999 if place == "table" else 0.46099, 0, 0, np.pi / 2 + random.uniform(-0.45, 0.45)])
    robot = np.array([*_HAND, *(_JOINTS + random.uniform(-0.04, 0.04, 7)), 1])
    plan = _Plan(dict(zip(["left", "open", "lightbulb", "led", *COLOURS], [*flags, *places], strict=True)))
    return Chain(
        scene_name, tuple(plan.draw(random) for _ in range(LENGTH)), robot, _fixtures(*flags), np.array(blocks)
    )


def skill(task: str) -> str:
    """A task's name without its colour and its direction."""
    return re.sub(r"_(red|blue|pink|left|right|on|off)|^(open|close)_", "", task)


class _Plan:
    """The scene in words, from which the tasks that make sense next can be told."""

    def __init__(self, state: dict[str, object]) -> None:
        self.state, self._used = state, set[str]()

    def draw(self, random: np.random.Generator) -> str:
        """Each skill is as likely as the next, and as in the official chains, none is asked for twice."""
        options, by_skill = self._options(), dict[str, list[str]]()
        for task in options:
            by_skill.setdefault(skill(task), []).append(task)
        chosen = str(random.choice([name for name in by_skill if name not in self._used] or list(by_skill)))
        task = str(random.choice(by_skill[chosen]))
        self._used.add(chosen)
        self.state |= options[task]
        return task

    def _options(self) -> dict[str, dict[str, object]]:
        """Each possible task, with what it changes."""
        state, options = self.state, dict[str, dict[str, object]]()
        reachable = "right" if state["left"] else "left"
        on_table = [colour for colour in COLOURS if state[colour] == "table"]
        for colour in COLOURS:
            if state[colour] == "held":
                options["place_in_slider"] = {colour: reachable}
                if state["open"]:
                    options["place_in_drawer"] = {colour: "drawer"}
                if on_table:
                    options["stack_block"] = {colour: "top", on_table[0]: "bottom"}
                return options
        if stacked := [colour for colour in COLOURS if state[colour] in ("top", "bottom")]:
            # Which block is underneath is the expert's choice, so no block is moved until the stack is undone.
            options["unstack_block"] = dict.fromkeys(stacked, "moved")
        for colour in () if stacked else COLOURS:
            if state[colour] == "table":
                for verb in ("rotate", "push"):
                    options |= {f"{verb}_{colour}_block_{side}": {colour: "moved"} for side in SIDES}
            surface = {"table": "table", "moved": "table", reachable: "slider", "drawer": state["open"] and "drawer"}
            if found := surface.get(str(state[colour])):
                options[f"lift_{colour}_block_{found}"] = {colour: "held"}
        if state["open"] and len(on_table) == 1 and not stacked and "moved" not in state.values():
            options["push_into_drawer"] = {on_table[0]: "drawer"}
        options[f"move_slider_{reachable}"] = {"left": not state["left"]}
        options["close_drawer" if state["open"] else "open_drawer"] = {"open": not state["open"]}
        for light in ("lightbulb", "led"):
            options[f"turn_{'off' if state[light] else 'on'}_{light}"] = {light: not state[light]}
        return options
