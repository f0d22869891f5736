"""The benchmark's objects and their stored stable poses, from a checkout of HACMan."""

import functools
import zipfile
from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np

from datamodules.documents import read_json
from datamodules.errors import InputError
from datamodules.unpickle import load_pickle
from rl_finetune.envs.body import BENCHMARK_LENGTH, Body
from rl_finetune.envs.catalogue import Catalogue
from rl_finetune.envs.meshes import read_mesh

ASSETS = "bin_env/assets/housekeep_all"
POSES = "bin_env/data/housekeep_all/poses_variable_size_v1"
ALIASES = {"cube": "rubiks_cube_077_rubiks_cube_M", "hammer": "hammer_048_hammer_M"}


def hacman_objects(root: Path) -> Catalogue:
    meshes, splits = root / ASSETS / "models_processed" / "meshes", root / ASSETS / "dataset_split.json"
    if not isinstance(listed := read_json(splits), dict):
        raise InputError(f"{splits} must map each split to a list of objects.")
    stored = functools.cache(lambda: _read_poses(root / POSES))

    def read(name: str) -> Body:
        mesh, (origin, half_extents) = read_mesh(meshes / f"{name}.stl"), _read_box(root, name)
        scale = BENCHMARK_LENGTH / 2 / half_extents.max()
        poses = stored().get(f"{name}/poses", np.empty((0, 7)))
        sizes = (stored().get(f"{name}/scales", np.empty((0, 3)))[:, 0] / scale).round(2)
        by_size = {float(size): poses[sizes == size] for size in np.unique(sizes)}
        return Body(name=name, vertices=(mesh.vertices - origin) * scale, faces=mesh.faces.copy(), stable_poses=by_size)

    names = sorted(path.stem for path in meshes.glob("*.stl"))
    return Catalogue(source=str(root), names=names, splits=listed, training="train_thick", read=read, aliases=ALIASES)


def _read_box(root: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    path = root / ASSETS / "object_info" / f"{name}.h5"
    try:
        with h5py.File(path) as file:
            return file["origin"][()], file["size"][()]
    except (OSError, KeyError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _read_poses(stem: Path) -> Mapping[str, np.ndarray]:
    """`NAME/poses` and `NAME/scales`, from the checkout's pickle or its conversion to `.npz`."""
    pickled, converted = stem.with_suffix(".pk"), stem.with_suffix(".npz")
    try:
        if converted.exists():
            with np.load(converted) as arrays:
                return dict(arrays)
        return {
            f"{name}/{key}": np.reshape(entry[key], (-1, width))
            for name, entry in load_pickle(pickled.read_bytes(), pickled).items()
            for key, width in (("poses", 7), ("scales", 3))
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        raise InputError(f"The stable poses in {stem}.pk or .npz cannot be read: {error}") from None
