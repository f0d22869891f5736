"""A folder of your own meshes, with an optional `objects.yaml` for their units, mass and friction."""

from pathlib import Path
from typing import Literal

import numpy as np
import trimesh
from pydantic import PositiveFloat

from datamodules.documents import read_yaml
from datamodules.errors import InputError, unknown
from datamodules.record import Record
from rl_finetune.envs.body import Body
from rl_finetune.envs.catalogue import EVERYTHING, Catalogue

DESCRIPTION = "objects.yaml"
SUFFIXES = (".stl", ".obj", ".ply", ".off", ".glb")
SHORTEST, LONGEST = 0.02, 0.4
"""Bounds on an object's longest side, in metres. They catch wrong units."""

_METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}


class Properties(Record):
    units: Literal["m", "cm", "mm", "in"] = "m"
    mass: PositiveFloat | None = None
    friction: PositiveFloat = Body.friction


class Description(Record):
    defaults: Properties = Properties()
    objects: dict[str, Properties] = {}
    splits: dict[str, list[str]] = {}


def read_mesh(path: Path) -> trimesh.Trimesh:
    try:
        mesh = trimesh.load_mesh(path, process=False, skip_materials=True)
    except Exception as error:  # Each of trimesh's parsers fails in its own way.
        raise InputError(f"{path} cannot be read as a mesh: {error}") from None
    if not len(mesh.faces):
        raise InputError(f"{path} holds no triangles.")
    if not np.isfinite(mesh.vertices).all() or not 0 <= mesh.faces.min() <= mesh.faces.max() < len(mesh.vertices):
        raise InputError(f"{path} has vertices that are missing or not finite.")
    mesh.merge_vertices(merge_tex=True, merge_norm=True)
    spread = np.linalg.svd(mesh.vertices - mesh.vertices.mean(0), compute_uv=False)
    if len(spread) < 3 or spread[2] <= 1e-4 * spread[0]:
        raise InputError(f"{path} is flat, so it has no volume to simulate.")
    return mesh


def own_meshes(folder: Path) -> Catalogue:
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        is_mesh = path.suffix.lower() in SUFFIXES and not path.name.startswith(".")
        if is_mesh and files.setdefault(path.stem, path) != path:
            raise InputError(f"{files[path.stem]} and {path.name} would both be the object {path.stem}. Rename one.")
    if not files:
        raise InputError(f"{folder} is not a checkout of HACMan, and holds no meshes ({', '.join(SUFFIXES)}).")
    description = _read_description(folder / DESCRIPTION)
    for name in description.objects.keys() - files.keys():
        raise InputError(f"{folder / DESCRIPTION}: {unknown('mesh', name, files)}")

    def read(name: str) -> Body:
        own = description.objects.get(name, Properties()).model_dump(exclude_unset=True)
        return _read(files[name], description.defaults.model_copy(update=own))

    training = "train" if "train" in description.splits else EVERYTHING
    return Catalogue(source=str(folder), names=list(files), splits=description.splits, training=training, read=read)


def _read_description(path: Path) -> Description:
    if not path.exists() and (other := path.with_suffix(".yml")).exists():
        path = other
    return Description.parse(read_yaml(path) or {}, path) if path.exists() else Description()


def _read(path: Path, properties: Properties) -> Body:
    mesh, metres = read_mesh(path), _METRES[properties.units]
    if not SHORTEST <= (length := mesh.extents.max() * metres) <= LONGEST:
        raise InputError(
            f"{path} is {length:.3g} m long, and the bin takes {SHORTEST} to {LONGEST} m. If its units are not "
            f"{properties.units}, say so in {path.with_name(DESCRIPTION)}, as in `defaults: {{units: mm}}`."
        )
    return Body(
        name=path.stem,
        vertices=(mesh.vertices - mesh.bounds.mean(0)) * metres,
        faces=mesh.faces.copy(),
        sizes=(1.0,),
        mass=properties.mass,
        friction=properties.friction,
    )
