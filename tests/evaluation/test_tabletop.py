import numpy as np
import pytest

import dtp
from datamodules import read_episodes
from dtp.evaluation.tabletop import Tabletop
from dtp.evaluation.tabletop.tasks import Goal, Judge
from dtp.evaluation.tabletop.world import World
from tests.conftest import files_in

FAR_AWAY = [[0.2, 0.2, 0], [-0.2, 0.2, 0]]


def test_the_expert_solves_its_own_task_and_not_when_told_another_block(tmp_path):
    told = dtp.evaluate("tabletop", "scripted", tmp_path / "told", episodes=150, workers=1)
    misled = dtp.evaluate(Tabletop(misleading=True), "scripted", tmp_path / "misled", episodes=30, workers=1)

    assert sorted(told.task_scores) == ["lift", "place", "push"]
    assert all(score.rate >= 0.98 for score in told.task_scores.values())
    assert misled.score.rate < 0.15
    assert len({episode["tasks"][0]["instruction"] for episode in told.episodes}) > 36


@pytest.mark.parametrize(
    ("x", "y", "yaw", "lifted"),
    [(0, 0, 0, True), (0.01, 0.005, 0.2, True), (0, 0, np.pi / 2, False), (0, 0.03, 0, False), (0.05, 0, 0, False)],
)
def test_a_grasp_depends_on_position_and_yaw(x, y, yaw, lifted):
    world = World()
    world.arrange(np.array([x, y, 0.075, 0, 0, yaw]), np.array([[0, 0, 0], *FAR_AWAY]), np.array([0.2, -0.2]))
    judge, solved = Judge(world, Goal("lift", "red", "left", 0)), []

    for height, gripper in [(0.015, 1)] * 4 + [(0.015, 0)] * 2 + [(0.15, 0)] * 6:
        world.step(np.array([0, 0, height - world.hand[2], 0, 0, 0, gripper]))
        solved.append(judge.solved())

    assert any(solved) == lifted


def test_all_six_motions_move_the_hand_as_named():
    world, motion = World(), np.array([0.01, -0.02, 0.015, 0.1, -0.2, 0.3])
    world.arrange(np.array([0, 0, 0.15, 0, 0, 0]), np.array([[0.2, -0.2, 0], *FAR_AWAY]), np.zeros(2))

    world.step(np.append(motion, 1))

    np.testing.assert_allclose(world.hand - [0, 0, 0.15, 0, 0, 0], motion, rtol=0.15)


@pytest.mark.parametrize("size", [33, 80])
def test_the_wrist_camera_sees_a_block_where_it_is_in_colour_and_depth(size):
    simulator = Tabletop().simulator()
    simulator.world.arrange(
        np.array([0, 0, 0.1, 0, 0, 0]), np.array([[0.124, 0.05, 0], *FAR_AWAY]), np.array([0.2, -0.2])
    )

    frame, depth = simulator.render("wrist", size).astype(int), simulator.depth("wrist", size)

    red = frame[..., 0] > 3 * frame[..., 1]
    top = red & np.isclose(depth, 0.162 - 0.03, atol=1e-4)
    half_view = (0.162 - 0.03) * np.tan(np.radians(55))
    np.testing.assert_allclose(
        np.argwhere(top).mean(0) + 0.5, size / 2 * (1 + np.array([-0.05, 0.1]) / half_view), atol=1
    )
    assert depth[-1, -1] == pytest.approx(0.162)


def test_collection_does_not_depend_on_the_workers_and_noiseless_episodes_replay(tmp_path, monkeypatch):
    monkeypatch.setattr(Tabletop, "episodes_per_shard", 3)
    for workers in (1, 2):
        dtp.collect("tabletop", tmp_path / str(workers), episodes=6, seed=3, noise=0, image_size=16, workers=workers)
    simulator = Tabletop().simulator()

    assert files_in(tmp_path / "1") == files_in(tmp_path / "2")
    for number, episode in enumerate(read_episodes(tmp_path / "1")):
        simulator.reset(3, number)
        assert not np.allclose(
            simulator.robot_state(), episode.state[0], atol=1e-4
        )  # Evaluation never meets this start.
        (task,) = simulator.reset(3, 2**40 + number)
        assert task.instruction == episode.instruction
        assert [simulator.step(action.astype(float)) for action in episode.actions][-1]
