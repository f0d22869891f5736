import json
import os
import pickle

import h5py
import numpy as np
import pytest
import trimesh
from PIL import Image

from datamodules.errors import InputError
from rl_finetune.cli import main
from rl_finetune.envs.bin import BinEnv
from rl_finetune.envs.config import TaskConfig
from rl_finetune.envs.hacman import ASSETS, POSES
from rl_finetune.envs.objects import load_objects, open_catalogue
from rl_finetune.envs.scene import FLOOR_CENTRE
from rl_finetune.envs.simulator import Simulator
from tests.conftest import shared


def block(path, extents=(80, 60, 40)):
    trimesh.creation.box(extents).apply_translation([500, 0, 7]).export(path)


@pytest.fixture
def checkout(tmp_path):
    """The layout of HACMan's repository, with one block that has poses at two sizes."""
    for folder in (f"{ASSETS}/models_processed/meshes", f"{ASSETS}/object_info", POSES.rpartition("/")[0]):
        (tmp_path / folder).mkdir(parents=True)
    block(tmp_path / ASSETS / "models_processed/meshes/block.stl")
    with h5py.File(tmp_path / ASSETS / "object_info/block.h5", "w") as file:
        file["origin"], file["size"] = [500, 0, 7], [40, 30, 20]
    (tmp_path / ASSETS / "dataset_split.json").write_text(json.dumps({"train_thick": ["block"], "train": ["absent"]}))
    entry = {
        "poses": [np.array([0.5, 0, 0.065 + 0.025 * size, 1, 0, 0, 0]) for size in (0.8, 1.2)],
        "scales": [np.full(3, size * 0.05 / 40) for size in (0.8, 1.2)],
    }
    (tmp_path / f"{POSES}.pk").write_bytes(pickle.dumps({"block": entry}))
    return tmp_path


def test_every_generated_shape_is_10_cm_long_and_in_one_split():
    catalogue = open_catalogue(None)
    assert sorted(name for names in catalogue.splits.values() for name in names) == sorted(catalogue.names)
    for body in map(catalogue.read, catalogue.names):
        assert np.ptp(body.vertices, axis=0).max() == pytest.approx(0.1)
        assert 0.001 < Simulator(body, 1.0).model.body("object").mass[0] < 0.051


def test_the_cubes_stable_poses_are_on_its_faces_at_every_size(cube):
    for size, poses in cube[0].stable_poses.items():
        assert len(poses) > 25
        np.testing.assert_allclose(poses[:, 2], FLOOR_CENTRE[2] + 0.05 * size, atol=3e-4)


def test_own_meshes_keep_their_units_mass_and_friction(tmp_path):
    block(tmp_path / "block.STL")
    block(tmp_path / "ice.obj", (8, 6, 4))
    (tmp_path / "objects.yaml").write_text(
        "defaults: {units: mm, mass: 0.2}\nobjects: {ice: {units: cm, friction: 0.05}}"
    )
    slides = []

    for body in load_objects(TaskConfig(), tmp_path):
        simulator = Simulator(body, *body.sizes)
        simulator.place(np.array([0.4, 0, 0.085, 1, 0, 0, 0]))
        simulator.data.qvel[6] = 0.3
        simulator.settle()
        slides.append(simulator.pose[0] - 0.4)
        np.testing.assert_allclose(np.ptp(simulator.vertices, axis=0), [0.08, 0.06, 0.04])
        assert simulator.model.body("object").mass[0] == pytest.approx(0.2)
        assert set((body.stable_poses[1.0][:, 2] - FLOOR_CENTRE[2]).round(3)) <= {0.02, 0.03, 0.04}

    assert slides == pytest.approx([0.3**2 / (2 * 9.81 * friction) for friction in (0.5, 0.05)], rel=0.2)


def test_every_unusable_mesh_is_named_at_once(tmp_path):
    (tmp_path / "empty.stl").touch()
    (tmp_path / "garbage.ply").write_bytes(b"\x00not a mesh")
    (tmp_path / "flat.obj").write_text("v 0 0 0\nv .1 0 0\nv 0 .1 0\nv .1 .1 0\nf 1 2 3\nf 2 4 3\n")
    (tmp_path / "nan.obj").write_text("v 0 0 0\nv .1 0 0\nv 0 .1 0\nv 0 0 nan\nf 1 2 3\nf 2 4 3\n")
    block(tmp_path / "millimetres.stl")

    with pytest.raises(InputError) as raised:
        load_objects(TaskConfig(), tmp_path)

    reasons = {"empty": "no triangles", "flat": "is flat", "garbage": "cannot be read", "millimetres": "80 m long"}
    for line, (name, reason) in zip(str(raised.value).splitlines(), (reasons | {"nan": "finite"}).items(), strict=True):
        assert name in line
        assert reason in line


def test_an_object_without_a_stable_pose_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("rl_finetune.envs.objects.DROPS", 3)
    trimesh.creation.icosphere(3).apply_scale([0.08, 0.04, 0.03]).export(tmp_path / "egg.stl")
    (tmp_path / "objects.yaml").write_text("defaults: {mass: 20, friction: 0.0001}")
    with pytest.raises(InputError, match="egg has no stable pose"):
        load_objects(TaskConfig(), tmp_path)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("objects: {blokc: {mass: 1}}", "Did you mean 'block'"),
        ("defaults: {weight: 1}", "weight: unknown key"),
        ("defaults: {mass: -1}", "greater than 0"),
        ("splits: {train: [absent]}", "absent"),
        ("a: [", "not valid YAML"),
    ],
)
def test_a_wrong_description_is_refused(tmp_path, description, message):
    block(tmp_path / "block.stl")
    (tmp_path / "objects.yaml").write_text(description)
    with pytest.raises(InputError, match=message):
        load_objects(TaskConfig(), tmp_path)


def test_a_checkouts_objects_are_scaled_and_matched_with_their_poses(checkout):
    (body,) = load_objects(TaskConfig(sizes=(0.8, 1.2)), checkout)

    np.testing.assert_allclose([body.vertices.min(0), body.vertices.max(0)], np.outer([-1, 1], [0.05, 0.0375, 0.025]))
    assert [body.stable_poses[size][0, 2] for size in body.sizes] == pytest.approx([0.085, 0.095])
    with pytest.raises(InputError, match=r"block has no stored stable pose at size 0\.9"):
        load_objects(TaskConfig(), checkout)


def test_a_checkouts_pickle_cannot_run_code(checkout):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(checkout / "ran"),)

    (checkout / f"{POSES}.pk").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(InputError, match="mkdir"):
        load_objects(TaskConfig(), checkout)
    assert not (checkout / "ran").exists()


def test_the_benchmarks_44_objects_load_and_their_goals_rest_on_the_floor():
    splits = {"train_thick": 32, "unseen_instance_thick": 7, "unseen_class_thick": 5}
    bodies = {split: load_objects(TaskConfig(split=split), shared("hacman")) for split in splits}
    assert {split: len(each) for split, each in bodies.items()} == splits

    env = BinEnv(TaskConfig(start="stable"), bodies["unseen_class_thick"])
    for seed in range(4):
        env.reset(seed=seed)
        env.simulator.place(env.goal)
        env.simulator.settle()
        np.testing.assert_allclose(env.simulator.pose[:3], env.goal[:3], atol=0.003)


def test_the_preview_lists_an_object_and_draws_its_hull_around_it(tmp_path, capsys):
    main(["preview", "--object", "hammer", "--out", str(tmp_path / "hammer.png")])

    red, _, blue = np.asarray(Image.open(tmp_path / "hammer.png").convert("RGB"), int).transpose(2, 0, 1)
    assert (red - blue > 30).sum() > 1.3 * (blue - red > 30).sum() > 500
    assert "100 x 50 x 20" in capsys.readouterr().out
