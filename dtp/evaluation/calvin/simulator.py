"""CALVIN behind the runner's interface."""

import functools
import itertools
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Float

from datamodules.conventions import Conventions
from datamodules.errors import InputError
from datamodules.images import Frame
from datamodules.sources.calvin.actions import (
    CAMERAS,
    UNIT,
    ActionFrame,
    calvin_conventions,
    to_tool_frame,
    to_world_frame,
)
from dtp.evaluation.benchmark import Benchmark, Simulator, Task
from dtp.evaluation.calvin.chains import LENGTH, OFFICIAL_CHAINS, Chain, official_chain, random_chain
from dtp.evaluation.calvin.checkout import PAPER_VERSION, VERSIONS, Checkout
from dtp.evaluation.calvin.environment import Environment
from dtp.evaluation.calvin.expert import Expert
from dtp.evaluation.calvin.scenes import SCENES, Snapshot
from dtp.evaluation.calvin.trace import calvin_trace
from dtp.evaluation.child import Child, Crash
from dtp.evaluation.trace import Camera, Trace

MAX_STEPS = 360
_ENVIRONMENT = {
    "LP_NUM_THREADS": "0",  # Mesa's threads would only compete with the other workers.
    "GIT_PYTHON_REFRESH": "quiet",
    "PYTHONUNBUFFERED": "1",  # Also unbuffers C's streams, so that the log is whole after a crash.
}


@dataclass(frozen=True, kw_only=True)
class Calvin(Benchmark):
    root: str | None = field(default=None, compare=False)
    """The CALVIN checkout. By default, CALVIN_ROOT."""
    protocol: Literal["official", "paper"] = "official"
    """`paper` is how Dita's 3.61 was measured: one action a chunk, ten denoising steps, and `calvin_env` 1431a46."""
    renderer: Literal["egl", "tiny"] = "egl"
    """TinyRenderer needs no GL, but its pictures are unlike the dataset's, and policies score far lower on them."""
    action_frame: ActionFrame = "world"
    """Of the expert's actions. A policy brings its own."""
    scenes: str | None = None
    """Plays random chains in these scenes, such as ABC. Without it, evaluation plays the official chains in scene D,
    and demonstrations and the episodes during training are in ABC."""

    episodes = OFFICIAL_CHAINS
    chain_length = LENGTH
    image_size = 200
    episodes_per_shard = 10
    is_heavy = True
    depth_cameras = tuple(CAMERAS)
    camera = Camera((2.87146, -2.1666, 2.55516), (-0.02624, -0.03023, 0.392), (0.40414, 0.2263, 0.88626), 10)

    def __post_init__(self) -> None:
        if self.scenes is not None and not re.fullmatch("[A-D]+", self.scenes):
            raise InputError(f"scenes must be letters from A to D, such as ABC, got {self.scenes!r}.")
        if self.protocol == "paper" and (self.renderer != "egl" or self.scenes):
            raise InputError("The paper's protocol plays the official chains, with EGL.")

    @property
    def conventions(self) -> Conventions:  # type: ignore[override]
        return calvin_conventions(self.action_frame, self.scenes or "ABC", scripted=True)

    @property
    def max_episodes(self) -> int | None:  # type: ignore[override]
        return None if self.scenes else OFFICIAL_CHAINS

    @property
    def keeps_history(self) -> bool:  # type: ignore[override]
        return self.protocol == "paper"

    @property
    def policy_options(self) -> dict[str, int]:  # type: ignore[override]
        return {"execute": 1, "steps": 10, "ensemble": 0} if self.protocol == "paper" else {}

    @functools.cached_property
    def checkout(self) -> Checkout:
        return Checkout.find(self.root)

    def fitted_to(self, conventions: Conventions) -> Self:
        return replace(self, action_frame="tool" if conventions.action.frame == "tool" else "world")

    def simulator(self) -> "CalvinSimulator":
        return CalvinSimulator(self)

    def version(self) -> str:
        return f"calvin_env {self.checkout.version}"

    def probe(self) -> dict[str, Any]:
        if self.protocol == "paper" and self.checkout.version != PAPER_VERSION:
            raise InputError(
                f"The paper used calvin_env {PAPER_VERSION}, whose LED needs two presses, and this is "
                f"{self.checkout.version}. In {self.checkout.root / 'calvin_env'}, run: git checkout {PAPER_VERSION}"
            )
        return {"renderer": self.simulator().renderer_name()}

    def departures(self, version: str, episodes: Sequence[int]) -> list[str]:
        found = []
        if self.scenes:
            found.append(f"random chains in scenes {self.scenes}, with training sentences")
        elif len(episodes) < OFFICIAL_CHAINS:
            found.append(f"{len(episodes)} of the {OFFICIAL_CHAINS} chains")
        if self.renderer != "egl":
            found.append("TinyRenderer instead of EGL")
        if version.removeprefix("calvin_env ") not in VERSIONS.values():
            found.append("an edited CALVIN checkout")
        if self.keeps_history:
            found.append("the policy is not reset between tasks, as in the paper")
        return found

    def trace(self, task: Mapping[str, Any], states: np.ndarray, actions: np.ndarray) -> Trace:
        return calvin_trace(SCENES[task["details"]["scene"]], task["name"], states, actions)

    def chain(self, seed: int, episode: int) -> tuple[Chain, list[str]]:
        """With its instructions."""
        if self.scenes is None and episode < OFFICIAL_CHAINS:
            chain = official_chain(episode)
            return chain, [self.checkout.evaluation_instructions[task] for task in chain.tasks]
        random, scenes = np.random.default_rng([seed, episode]), sorted(set(self.scenes or "ABC"))
        # In runs, because changing the scene takes seconds.
        chain = random_chain(scenes[episode // 5 % len(scenes)], random)
        return chain, [str(random.choice(self.checkout.training_instructions[task])) for task in chain.tasks]


class CalvinSimulator(Simulator):
    def __init__(self, benchmark: Calvin) -> None:
        self._benchmark = benchmark
        self._views: dict[str, tuple[Snapshot, tuple[np.ndarray, np.ndarray]]] = {}
        self._log = tempfile.NamedTemporaryFile(prefix="calvin-", suffix=".log")  # noqa: SIM115 (lives as long as this)

    @functools.cached_property
    def _child(self) -> Child:
        checkout, egl = self._benchmark.checkout, self._benchmark.renderer == "egl"
        return Child(functools.partial(Environment, checkout, egl, Path(self._log.name)), _ENVIRONMENT)

    def renderer_name(self) -> str:
        """Renders a frame, to find out early whether that works."""
        try:
            self._child.call("reset", official_chain(0))
            self._child.call("render", "gripper")
        except Crash as crash:
            if self._benchmark.renderer != "egl" or "Traceback" in str(crash):
                raise InputError(f"CALVIN's simulator cannot start: {crash}") from None
            last = "".join(f"\n  {line}" for line in self._log.read().decode(errors="replace").splitlines()[-3:])
            raise InputError(
                f"EGL cannot start ({crash}):{last}\nWithout a GPU, install Mesa's: `apt install libegl1 libegl-mesa0 "
                "libgl1-mesa-dri`. With one, install the driver's EGL library; in Docker, set "
                "NVIDIA_DRIVER_CAPABILITIES=all. `--set renderer=tiny` needs no GL, but lowers scores."
            ) from None
        found = re.search(rb"GL_RENDERER=(.*)", self._log.read())
        return "TinyRenderer" if self._benchmark.renderer == "tiny" else f"EGL on {found[1].decode() if found else '?'}"

    def reset(self, seed: int, episode: int) -> Sequence[Task]:
        chain, instructions = self._benchmark.chain(seed, episode)
        self.start(chain)
        return [
            Task(name=task, instruction=instruction, max_steps=MAX_STEPS, details={"scene": chain.scene})
            for task, instruction in zip(chain.tasks, instructions, strict=True)
        ]

    def start(self, chain: Chain) -> None:
        self.now, self.expert = Snapshot(self._child.call("reset", chain)), Expert(SCENES[chain.scene], chain.tasks)

    def begin(self, task: Task) -> None:
        self._child.call("begin", task.name)
        self.expert.begin(task.name, self.now)

    def step(self, action: Float[np.ndarray, " 7"]) -> bool:
        """The motion is not clipped, as in CALVIN. The gripper opens above 0.5."""
        motion = self._motion(self.now.hand, action)
        state, solved = self._child.call("step", np.append(motion / UNIT, 1.0 if action[6] > 0.5 else -1.0))
        self.now = Snapshot(state)
        return solved

    def render(self, camera: str, size: int) -> Frame:
        """At the dataset's resolution, whatever the size."""
        return self._view(camera)[0]

    def depth(self, camera: str, size: int) -> Float[np.ndarray, "height width"]:
        return self._view(camera)[1]

    def _view(self, camera: str) -> tuple[np.ndarray, np.ndarray]:
        """One render gives both the colours and the depth."""
        if camera not in self._views or self._views[camera][0] is not self.now:
            self._views[camera] = self.now, self._child.call("render", CAMERAS[camera])
        return self._views[camera][1]

    def robot_state(self) -> Float[np.ndarray, " 15"]:
        return self.now.robot

    def world_state(self) -> Float[np.ndarray, " 49"]:
        return self.now.values

    def expert_action(self) -> Float[np.ndarray, " 7"]:
        action = self.expert.act(self.now)
        if self._benchmark.action_frame == "tool":
            action[:6] = to_tool_frame(self.now.hand, action[:6])
        return action

    def hand_path(self, actions: np.ndarray) -> np.ndarray:
        poses = itertools.accumulate(
            actions, lambda pose, action: pose + self._motion(pose, action), initial=self.now.hand
        )
        return np.array(list(poses))[:, :3]

    def _motion(self, pose: np.ndarray, action: np.ndarray) -> np.ndarray:
        return to_world_frame(pose, action[:6]) if self._benchmark.action_frame == "tool" else action[:6]

    def disturb(self, action: np.ndarray, noise: float, random: np.random.Generator) -> np.ndarray:
        """More in fast motion than near a grasp, where a few millimetres decide."""
        scale = UNIT * (0.15 + np.linalg.norm(action[:3]) / UNIT[0])
        return action + np.append(noise * scale * random.standard_normal(6), 0)
