"""Finds a task's objects, and checks at the start that each can be simulated and has a stable pose."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from datamodules.errors import InputError
from datamodules.storage import Location, locate_on_disk
from datamodules.text import progress, table
from rl_finetune.envs.body import Body
from rl_finetune.envs.catalogue import Catalogue
from rl_finetune.envs.config import TaskConfig
from rl_finetune.envs.hacman import ASSETS, hacman_objects
from rl_finetune.envs.meshes import own_meshes
from rl_finetune.envs.scene import FLOOR_CENTRE, build_scene
from rl_finetune.envs.shapes import generated_shapes
from rl_finetune.envs.simulator import Simulator

DROPS = 32
DROP_SECONDS = 6


def open_catalogue(folder: Location | None) -> Catalogue:
    if folder is None:
        return generated_shapes()
    path = locate_on_disk(folder, "The objects")
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. --objects takes a checkout of HACMan, or a folder of meshes.")
    return hacman_objects(path) if (path / ASSETS).is_dir() else own_meshes(path)


def load_objects(config: TaskConfig, folder: Location | None = None) -> list[Body]:
    """The chosen objects with their stable poses. One error names all that are unusable."""
    catalogue = open_catalogue(folder)
    names = catalogue.select(config.object, config.split)
    bodies, problems = [], []
    for name in progress(names, "Reading objects", len(names), unit="object"):
        try:
            bodies.append(_ready(catalogue.read(name), config))
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))
    return bodies


def describe_objects(bodies: Sequence[Body]) -> str:
    """As they are simulated at size 1."""
    rows = [
        [
            body.name,
            " x ".join(f"{1000 * side:.0f}" for side in np.ptp(body.vertices, axis=0)),
            1000 * float(build_scene(body, 1.0).body("object").mass[0]),
            body.friction,
            len((body.stable_poses or {}).get(1.0, ())),
        ]
        for body in bodies
    ]
    return table(["object", "mm", "grams", "friction", "stable drops"], rows)


def find_stable_poses(body: Body, size: float) -> Float[np.ndarray, "pose 7"]:
    """Where seeded drops came to rest without leaning on a wall. A likelier pose appears more often."""
    simulator, random, poses = Simulator(body, size), np.random.default_rng(0), []
    for _ in range(DROPS):
        simulator.place(simulator.in_the_air(random, reach=np.zeros(2)))
        if _comes_to_rest(simulator) and not simulator.diverged and simulator.touches_only_the_floor:
            poses.append(simulator.pose)
    return np.reshape(poses, (-1, 7))


def _comes_to_rest(simulator: Simulator) -> bool:
    """A mesh with large flat faces may tremble for ever, so it is enough that it stays put for a second."""
    for _ in range(DROP_SECONDS):
        before = simulator.pose
        if simulator.settle(1.0) or np.abs(simulator.pose - before).max() < 0.002:
            return True
    return False


def _ready(body: Body, config: TaskConfig) -> Body:
    body = dataclasses.replace(body, sizes=config.sizes or body.sizes)
    if body.stable_poses is not None:
        build_scene(body, body.sizes[0])
        if missing := [size for size in body.sizes if size not in body.stable_poses]:
            raise InputError(f"{body.name} has no stored stable pose at size {missing[0]}. See task.sizes.")
        return body
    largest = max(body.sizes)
    poses = find_stable_poses(body, largest)
    if not len(poses):
        raise InputError(
            f"{body.name} has no stable pose: in {DROPS} drops it never came to rest on the floor alone within "
            f"{DROP_SECONDS} s. Check its size, mass and friction."
        )
    # What is stable does not depend on the size; only the height above the floor does.
    lift = np.outer(poses[:, 2] - FLOOR_CENTRE[2], np.eye(7)[2])
    return dataclasses.replace(body, stable_poses={size: poses + lift * (size / largest - 1) for size in body.sizes})
