import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rl_finetune.envs.bin import BinEnv
from rl_finetune.envs.body import goal_flow, rotation_of, transform
from rl_finetune.envs.cameras import CAMERAS, CROP, see_object
from rl_finetune.envs.config import TaskConfig
from rl_finetune.envs.scene import FLOOR_CENTRE, INSIDE
from rl_finetune.envs.simple import SimpleEnv
from rl_finetune.envs.simulator import Simulator
from tests.rl_finetune.plain import compare_poke

CENTRED = np.array([0.5, 0, 0.115, 1, 0, 0, 0])


def small(**task):
    return TaskConfig(object_points=32, background_points=8, **task)


@pytest.mark.parametrize("name", ["dtp/Bin-v0", "dtp/Simple-v0"])
def test_the_environments_pass_gymnasiums_checks(name, cube):
    env = gymnasium.make(name, config=small(), **({"bodies": cube} if "Bin" in name else {}))
    with warnings.catch_warnings():
        warnings.filterwarnings("error")
        warnings.filterwarnings("ignore", ".*infinity")
        check_env(env.unwrapped, skip_render_check=True)


def test_the_flow_carries_points_to_the_goal():
    quarter_turn = np.array([1, 2, 0, 0.5**0.5, 0, 0, 0.5**0.5])
    flow = goal_flow(np.array([[1.0, 3, 0]]), quarter_turn, np.array([0, 0, 5, 1.0, 0, 0, 0]))
    np.testing.assert_allclose(flow, [[0, -3, 5]], atol=1e-12)


def test_the_cloud_shows_the_cubes_surface_and_the_bin(cube):
    env = BinEnv(TaskConfig(goal="translation"), cube)
    cloud, info = env.reset(seed=3)
    pose, (points, background) = env.simulator.pose, np.split(cloud["points"], 2)
    local, normals = (points - pose[:3]) @ rotation_of(pose), env.normals @ rotation_of(pose)

    assert cloud["mask"].tolist() == [1] * 400 + [0] * 400
    assert len(np.unique(cloud["points"], axis=0)) == 800
    np.testing.assert_allclose(np.abs(local).max(1), 0.05 * info["size"], atol=0.003)
    assert np.median((normals * local).sum(1)) == pytest.approx(0.05 * info["size"], abs=1e-4)
    assert ((normals * local).sum(1) > 0).all()
    assert ((background >= CROP[0]) & (background <= CROP[1])).all()
    on_floor = np.abs(background[:, 2] - FLOOR_CENTRE[2]) < 0.01
    on_walls = (np.abs(background[:, :2] - FLOOR_CENTRE[:2]) > INSIDE[:2] / 2 - 0.015).any(1)
    assert (on_floor | on_walls).all()
    assert min(on_floor.sum(), on_walls.sum()) > 100
    np.testing.assert_allclose(cloud["flow"][:400], np.tile([*(env.goal - pose)[:2], 0], (400, 1)), atol=1e-6)
    assert not cloud["flow"][400:].any()


def test_each_camera_sees_the_side_that_faces_it(cube):
    simulator = Simulator(cube[0], 1.0)
    simulator.place(CENTRED)
    simulator.settle()
    sides = []
    for camera in CAMERAS:
        hits = camera.cast(simulator, 500, transform(simulator.vertices, simulator.pose))
        sides.append({tuple(normal) for normal in hits.normals[hits.on_object].round().astype(int).tolist()})
    up = (0, 0, 1)
    assert sides == [{(1, 0, 0), up}, {(-1, 0, 0), (0, -1, 0), up}, {(-1, 0, 0), (0, 1, 0), up}]


def test_a_poke_pushes_the_cube_by_three_periods_and_one_through_a_wall_is_aborted(cube):
    simulator, outward = Simulator(cube[0], 1.0), np.array([1.0, 0, 0])
    simulator.place(CENTRED)

    assert simulator.poke(np.array([0.55, 0, 0.085]), outward, -outward)
    assert 0.09 < 0.5 - simulator.pose[0] < 0.135, "3 times 3 cm, plus the overshoot and half a finger"
    before = simulator.pose
    assert not simulator.poke(np.array([0.76, 0.2, 0.1]), -outward, -outward)
    np.testing.assert_allclose(simulator.pose, before, atol=1e-4)


def test_pokes_move_objects_as_the_step_by_step_controller_does(cube, bottle):
    env = BinEnv(small(), cube + bottle)
    same, moved, apart = np.array([compare_poke(env, seed) for seed in range(10)]).T

    assert same.all()
    assert np.median(moved) > 0.02
    assert np.quantile(apart, 0.7) < 0.001


@pytest.mark.parametrize(("shift", "success"), [(0.028, True), (0.032, False)])
def test_success_is_a_mean_flow_under_3_cm_and_ends_the_episode(cube, shift, success):
    env = BinEnv(small(goal="translation", start="stable", episode_steps=1), cube)
    env.reset(seed=0)
    env.goal = env.simulator.pose + shift * np.eye(7)[0]

    _, reward, terminated, truncated, info = env.step({"point": env.normals[:, 2].argmax(), "motion": np.eye(3)[2]})

    assert reward == pytest.approx(-shift, abs=0.001)
    assert (terminated, truncated, info["is_success"]) == (success, not success, success)


@pytest.mark.parametrize("goal", ["6d", "translation", "upright"])
def test_goals_are_poses_in_which_the_object_stays_inside_the_bin(bottle, goal):
    env, uprightness = BinEnv(small(goal=goal, start="stable"), bottle), []
    for seed in range(6):
        env.reset(seed=seed)
        start, corners = env.simulator.pose, transform(env.simulator.vertices, env.goal)
        env.simulator.place(env.goal)
        env.simulator.settle()
        np.testing.assert_allclose(env.simulator.pose[:3], env.goal[:3], atol=0.002)
        assert (np.abs(corners[:, :2] - FLOOR_CENTRE[:2]) <= INSIDE[:2] / 2 + 1e-9).all()
        assert goal != "translation" or np.array_equal(start[2:], env.goal[2:])
        uprightness.append(rotation_of(env.goal)[2, 2])
    assert (min(uprightness) > 0.999) == (goal == "upright")


def test_an_episode_depends_only_on_its_seed(cube, bottle):
    fresh, used = (BinEnv(small(), cube + bottle) for _ in range(2))
    poke = {"point": 3, "motion": np.array([0.5, -1, 0])}
    used.reset(seed=9)
    used.step(poke)

    steps = [(env.reset(seed=1), env.step(poke)) for env in (fresh, used)]

    np.testing.assert_equal(*steps)


def test_an_object_out_of_sight_is_dropped_anew(cube):
    env = BinEnv(small(), cube)
    env.reset(seed=0)
    env.simulator.place(CENTRED + 100 * np.eye(7)[2])
    env.simulator.settle(0.1)
    assert see_object(env.simulator, 32) is None

    _, _, _, truncated, info = env.step({"point": 0, "motion": np.zeros(3)})

    assert not truncated
    assert not info["diverged"]
    assert env.simulator.pose[2] < 0.2


def test_simple_env_moves_the_cube_only_when_a_side_is_pushed():
    env, motion = SimpleEnv(), np.array([-0.5, -0.5, -1.0])
    env.reset(seed=0)

    def poke(normal):
        return env.step({"point": (env.normals @ normal).argmax(), "motion": motion})[1:]

    assert poke([0, 0, 1])[0] == poke([-1, 0, 0])[0] == pytest.approx(-(0.5**0.5))
    assert poke([1, 0, 0]) == (0, False, False, {"is_success": True})
    assert [poke([0, 0, 1])[2] for _ in range(7)] == [False] * 6 + [True]


@pytest.mark.parametrize("poke", [(400, [0, 0, 0]), (-1, [0, 0, 0]), (0, [0, np.nan, 0]), (0, [0, 0])])
def test_an_impossible_poke_is_refused(poke):
    env = SimpleEnv()
    env.reset(seed=0)
    with pytest.raises(ValueError, match="A poke is"):
        env.step({"point": poke[0], "motion": poke[1]})
