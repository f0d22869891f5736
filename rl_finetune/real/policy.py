"""An exported agent: depth images and a goal cloud in, a contact point with its normal and a motion out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from datamodules.errors import InputError
from datamodules.folder import MANIFEST, FolderKind
from datamodules.record import Record
from datamodules.storage import Location, locate_on_disk
from dtp.model.pretrained import load_exactly
from dtp.policy.folders import WEIGHTS
from dtp.policy.weights import digest_of, read_weights, write_weights
from rl_finetune.algorithms import find_algorithm
from rl_finetune.clouds import SUCCESS_DISTANCE, choose, estimate_normals
from rl_finetune.networks.agent import Agent
from rl_finetune.networks.config import NetworkConfig
from rl_finetune.observations import CloudFormat
from rl_finetune.real.perception import Bin, DepthImage, perceive
from rl_finetune.real.registration import estimate_goal_flow

AGENT = FolderKind(name="reinforcement-agent", version=1, command="dtp-rl export", files=(WEIGHTS,), work=WEIGHTS)
GOOD_FIT = 0.8
"""The fitness below which a registration is not trusted to say that the goal is reached."""


class AgentSpec(Record):
    algorithm: str
    network: NetworkConfig
    object_points: int
    background_points: int
    step: int
    digest: str

    def build(self) -> Agent:
        observed = CloudFormat(self.object_points, self.background_points, self.network.encoder)
        return Agent(find_algorithm(self.algorithm), observed, 3, self.network)


@dataclass(frozen=True, kw_only=True, eq=False)
class Decision:
    contact: Float[np.ndarray, "3"]
    normal: Float[np.ndarray, "3"]
    """Outward: come in along it."""
    motion: Float[np.ndarray, "3"]
    """From -1 to 1, along the robot's axes. The simulated hand moves by 3 cm times this, three times over."""
    distance: float
    """To the goal, as the mean length of the flow."""
    fitness: float

    @property
    def success(self) -> bool:
        """Never on a poor fit, whose distance means little."""
        return self.distance < SUCCESS_DISTANCE and self.fitness >= GOOD_FIT


class PokingPolicy:
    def __init__(self, spec: AgentSpec, agent: Agent, bin: Bin, seed: int) -> None:
        self.spec, self.agent, self.bin, self._random = spec, agent, bin, np.random.default_rng(seed)

    @classmethod
    def load(cls, location: Location, *, bin: Bin | None = None, seed: int = 0) -> Self:
        path = locate_on_disk(location, "An agent")
        spec = AgentSpec.parse(AGENT.open(path).manifest.settings, path / MANIFEST)
        load_exactly(agent := spec.build(), read_weights(path, spec.digest), str(path))
        return cls(spec, agent, bin or Bin(), seed)

    def object_cloud(self, images: Sequence[DepthImage]) -> Float[np.ndarray, "point 3"]:
        """To record a goal, put the object there and keep this."""
        return perceive(images, self.bin).points

    def act(self, images: Sequence[DepthImage], goal: ArrayLike) -> Decision:
        if isinstance(goal, Sequence) and any(isinstance(each, DepthImage) for each in goal):
            raise InputError("The goal is a cloud. Make one from depth images with `object_cloud`.")
        scene, random = perceive(images, self.bin), self._random
        flow, _, fitness = estimate_goal_flow(scene.points, goal)
        chosen = choose(len(scene.points), self.spec.object_points, random)
        background = scene.background[choose(len(scene.background), self.spec.background_points, random)]
        observation = self.agent.observed.pack(
            {"points": np.vstack([scene.points[chosen], background]), "flow": flow[chosen]}
        )
        motions, values = self.agent.propose(observation[None], self.agent.noise(random, explore=False)[None])
        if not (np.isfinite(motions).all() and np.isfinite(values).all()):
            raise InputError("The agent gave a motion or a value that is not finite.")
        best = int(values[0].argmax())
        point = chosen[best]
        (normal,) = estimate_normals(KDTree(scene.points), scene.points[[point]], 30)
        return Decision(
            contact=scene.points[point],
            normal=normal if normal @ scene.towards_cameras[point] > 0 else -normal,
            motion=motions[0, best],
            distance=float(np.linalg.norm(flow, axis=1).mean()),
            fitness=fitness,
        )


def export(run: Location, out: Location) -> None:
    """Writes a run's actor and critic as a folder that `PokingPolicy.load` reads."""
    from rl_finetune.runs import load_run  # A run's settings import the simulator.

    trained = load_run(run)
    settings, task = trained.settings, trained.settings.task
    if task.name != "bin":
        raise InputError(f"Only an agent of the bin task can drive a robot, and {run} was trained on {task.name}.")
    points = {"object_points": task.object_points, "background_points": task.background_points}
    spec = AgentSpec(
        algorithm=settings.algorithm,
        network=settings.network,
        step=trained.step,
        digest=digest_of(trained.weights),
        **points,
    )
    path = locate_on_disk(out, "An agent")
    with AGENT.claim(path, spec.plain()) as folder:
        write_weights(path, trained.weights)
        folder.update(complete=True)
