import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from datamodules.errors import InputError
from rl_finetune import Bin, PokingPolicy, estimate_goal_flow, export, load_run
from rl_finetune.envs.cameras import CAMERAS, see_object
from rl_finetune.envs.simulator import Simulator
from rl_finetune.real.perception import perceive
from tests.rl_finetune.conftest import fit


def box(sides, seed, count=2500):
    """Points on its top and its four sides."""
    random = np.random.default_rng(seed)
    points, faces = random.uniform(-0.5, 0.5, (count, 3)), random.integers(5, size=count)
    points[np.arange(count), faces // 2] = 0.5 - faces % 2
    return points * sides


def boot(seed):
    """It has no symmetry."""
    return np.vstack(
        [box([0.1, 0.04, 0.03], seed), box([0.03, 0.03, 0.05], seed, 1200) + np.array([0.035, 0.005, 0.04])]
    )


@pytest.mark.parametrize("seed", range(4))
def test_registration_recovers_any_rotation_through_noise(seed):
    turn, noise = Rotation.random(rng=seed), np.random.default_rng(seed).normal(0, 0.001, (3700, 3))
    points = boot(0) + np.array([0.5, 0, 0.1])

    found = estimate_goal_flow(points, turn.apply(boot(1)) + np.array([0.4, 0.2, 0.1]) + noise)

    expected = turn.apply(boot(0)) + np.array([0.4, 0.2, 0.1]) - points
    assert np.linalg.norm(found.flow - expected, axis=1).mean() < 0.003
    assert found.fitness > 0.9
    np.testing.assert_allclose(points @ found.transform[:3, :3].T + found.transform[:3, 3], points + found.flow)


def test_a_symmetric_object_is_turned_as_little_as_will_do():
    goal = Rotation.from_euler("z", 100, degrees=True).apply(box([0.08] * 3, 1))

    found = estimate_goal_flow(box([0.08] * 3, 0), goal)

    assert Rotation.from_matrix(found.transform[:3, :3]).as_rotvec(degrees=True) == pytest.approx([0, 0, 10], abs=2)


def test_bad_clouds_are_refused_by_name_and_holes_are_ignored():
    holed = np.vstack([boot(0), np.full((50, 3), np.nan)])
    assert np.abs(estimate_goal_flow(holed, boot(1)).flow[:-50]).max() < 0.002
    for cloud, message in [([], "goal's cloud is empty"), (1000 * boot(0), "not millimetres"), (boot(0).T, "shape")]:
        with pytest.raises(InputError, match=message):
            estimate_goal_flow(boot(0), cloud)


def photograph(body, x):
    simulator, random = Simulator(body, 1.0), np.random.default_rng(0)
    simulator.place(np.array([x, 0, *body.stable_poses[1.0][0][2:]]))
    simulator.settle(0.1)
    images = [camera.depth_image(simulator) for camera in CAMERAS]
    return simulator, [dataclasses.replace(each, depth=random.normal(each.depth, 0.002)) for each in images]


@pytest.fixture(scope="module")
def scene(cube):
    return photograph(cube[0], 0.45)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    export(
        fit(folder / "run", "cube-translation-small", evaluation__episodes=0, trainer__max_steps=20), folder / "agent"
    )
    return folder


def test_the_object_is_cut_out_of_noisy_depth_images(scene):
    simulator, images = scene
    truth = see_object(simulator, 3000)[0]

    found = perceive(images)

    assert np.quantile(KDTree(truth).query(found.points)[0], 0.99) < 0.007
    assert np.quantile(KDTree(found.points).query(truth)[0], 0.9) < 0.005
    assert np.median(found.background[:, 2]) < 0.08


def test_bad_depth_is_refused_by_name(scene):
    images = scene[1]
    for change, message in [
        (lambda depth: np.nan_to_num(1000 * depth).astype(np.uint16), "not millimetres"),
        (lambda depth: np.nan * depth, "None of the 0 valid depth readings"),
    ]:
        with pytest.raises(InputError, match=message):
            perceive([dataclasses.replace(each, depth=change(each.depth)) for each in images])
    with pytest.raises(InputError, match="the floor itself"):
        perceive(images, Bin(floor_centre=(0.5, 0, 0.05)))
    with pytest.raises(InputError, match="not millimetres"):
        Bin(inside=(450, 540))
    with pytest.raises(InputError, match="object's cloud is empty"):
        perceive(images, Bin(floor_centre=(0.64, 0.15, 0.065), inside=(0.1, 0.1), margin=0.012))


def test_a_decision_is_a_poke_on_the_object_and_success_needs_a_good_fit(scene, cube, bottle, exported):
    (simulator, images), policy = scene, PokingPolicy.load(exported / "agent")
    points, normals = see_object(simulator, 3000)

    far = policy.act(images, policy.object_cloud(photograph(cube[0], 0.55)[1]))
    there = policy.act(images, points)
    other = see_object(photograph(bottle[0], 0.45)[0], 3000)[0]
    mistaken = policy.act(images, other - other.mean(0) + points.mean(0))

    gap, nearest = KDTree(points).query(far.contact)
    assert gap < 0.007
    assert far.normal @ normals[nearest] > 0.3
    assert (far.distance, far.success) == (pytest.approx(0.1, abs=0.003), False)
    assert there.success
    assert mistaken.fitness < 0.8
    assert not dataclasses.replace(mistaken, distance=0.0).success


def test_an_exported_agent_has_the_runs_weights_and_loads_no_simulator(exported):
    loaded, weights = PokingPolicy.load(exported / "agent").agent.state_dict(), load_run(exported / "run").weights
    assert all(loaded[name].equal(weight) for name, weight in weights.items())
    script = "import sys, rl_finetune; rl_finetune.PokingPolicy.load(sys.argv[1]); print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", script, exported / "agent"], text=True).split()

    assert not {"mujoco", "robosuite", "gymnasium", "pytorch_lightning"} & set(modules)
