"""The built-in objects, generated from a few numbers each and scaled as HACMan's are."""

import functools
import operator
from collections.abc import Callable

import trimesh
from trimesh.creation import box, revolve

from rl_finetune.envs.body import BENCHMARK_LENGTH, Body
from rl_finetune.envs.catalogue import Catalogue


def _turned(*outline: tuple[float, float], sides: int = 32) -> trimesh.Trimesh:
    """A solid of revolution, from (radius, height) pairs that run from the bottom outwards and up."""
    return revolve([(0, outline[0][1]), *outline, (0, outline[-1][1])], sections=sides)


def _boxes(*corners: tuple[float, ...]) -> trimesh.Trimesh:
    return functools.reduce(operator.add, [box(bounds=[each[:3], each[3:]]) for each in corners])


_SHAPES: dict[str, Callable[[], trimesh.Trimesh]] = {
    "cube": lambda: box((1, 1, 1)),
    "brick": lambda: box((10, 6, 4)),
    "cylinder": lambda: _turned((3.5, 0), (3.5, 10)),
    "bottle": lambda: _turned((2.4, 0), (2.4, 6), (1, 8), (1, 10)),
    "cup": lambda: _turned((3, 0), (4.2, 10), (3.8, 10), (2.7, 0.6)),
    "bowl": lambda: _turned((2.5, 0), (4.3, 2), (5, 5), (4.6, 5), (3.9, 2.2), (2.3, 0.5)),
    "hammer": lambda: _boxes((0, -0.7, -0.6, 8, 0.7, 0.6), (8, -2.5, -1, 10, 2.5, 1)),
    "can": lambda: _turned((5, 0), (5, 6)),
    "flask": lambda: _turned((3.6, 0), (3.6, 2), (1.2, 7), (1.2, 10)),
    "prism": lambda: _turned((4.5, 0), (4.5, 10), sides=3),
    "bracket": lambda: _boxes((0, 0, 0, 10, 5, 3), (0, 0, 3, 3, 5, 8)),
}
_SPLITS = {
    "train": ["cube", "brick", "cylinder", "bottle", "cup", "bowl", "hammer"],
    "unseen_instance": ["can", "flask"],
    "unseen_class": ["prism", "bracket"],
}


def generated_shapes() -> Catalogue:
    return Catalogue(source="the built-in shapes", names=list(_SHAPES), splits=_SPLITS, training="train", read=_read)


def _read(name: str) -> Body:
    mesh = _SHAPES[name]()
    vertices = (mesh.vertices - mesh.bounds.mean(0)) * BENCHMARK_LENGTH / mesh.extents.max()
    return Body(name=name, vertices=vertices, faces=mesh.faces.copy())
