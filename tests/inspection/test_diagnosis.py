from dataclasses import replace

import numpy as np
import pytest

from dtp.evaluation.calvin import Calvin
from dtp.evaluation.calvin.chains import official_chain
from dtp.evaluation.calvin.scenes import Touch
from dtp.evaluation.scores import mean_interval
from dtp.evaluation.tabletop import Tabletop
from dtp.evaluation.trace import Camera, Thing, Trace
from dtp.inspection.diagnosis import Cause, diagnose, stage
from dtp.inspection.grasps import grasps
from tests.inspection.faults import CAUSES, calvin_failures, tabletop_failures


@pytest.mark.parametrize(("fault", "size"), list(zip(CAUSES, [0.04, 0, 0.025, 0, 5], strict=True)))
def test_a_planted_fault_is_named_on_the_tabletop(fault, size):
    causes = [diagnose(trace).cause for _, trace in tabletop_failures(fault, size, range(100, 130))]

    assert len(causes) >= 15
    assert causes.count(CAUSES[fault]) >= 0.95 * len(causes)


@pytest.mark.calvin
@pytest.mark.parametrize(("fault", "size"), list(zip(CAUSES, [0.05, 0, 0.02, 0, 15], strict=True)))
def test_a_planted_fault_is_named_in_calvin(fault, size):
    causes = [diagnose(trace).cause for _, trace in calvin_failures(fault, size, 3, first=100)]

    assert set(causes) == {CAUSES[fault]}


def reaching(hand, closes_at=None):
    """A hand that moves along a path, and a block at the origin that stays there."""
    never, actions = np.zeros(len(hand), bool), np.column_stack([np.diff(hand, axis=0), np.ones(len(hand) - 1)])
    actions[closes_at or len(hand) :, -1] = 0
    block = Thing(position=0 * hand, touched=never, held=never, grip_yaw=0.0 * never)
    pose = {"hand": hand, "yaw": never + np.radians(170), "actions": actions}
    return Trace(
        **pose, things={"it": block}, target="it", progress=0.0 * never, reach=0.05, control_hz=30, must_carry=True
    )


@pytest.mark.parametrize(
    ("xs", "closes_at", "expected"),
    [
        (np.linspace(0.2, 0.5, 51), None, ("started", Cause.NEVER_APPROACHED, 0)),
        (np.linspace(0.5, 0.06, 51), None, ("started", Cause.OUT_OF_TIME, 50)),
        (np.linspace(0.5, -0.5, 51).clip(0.3), None, ("started", Cause.STALLED, 10)),
        (np.linspace(0.5, -0.5, 51).clip(0.04), 30, ("approached", Cause.MISSED_GRASP, 30)),
    ],
)
def test_the_stage_the_cause_and_the_deciding_step(xs, closes_at, expected):
    trace = reaching(np.outer(xs, [1, 0, 0]), closes_at)

    assert (stage(trace), *diagnose(trace)[:2]) == expected


def test_finishing_the_last_tasks_motion_is_not_a_wrong_object():
    trace, steps = reaching(np.outer(np.linspace(0.2, 0.7, 51), [1, 0, 0])), np.arange(51)
    drawer = trace.hand[steps.clip(max=10)]

    def cause(touching):
        touched = np.isin(steps, touching)
        other = Thing(position=drawer, touched=touched, held=touched)
        return diagnose(replace(trace, things={**trace.things, "the drawer": other})).cause

    assert cause([0, 1, 4, 5, 6]) == Cause.NEVER_APPROACHED
    assert cause([4, 5, 6]) == Cause.WRONG_OBJECT


def test_a_target_that_is_knocked_off_the_table_is_said_to_be():
    trace = reaching(np.outer(np.linspace(0.5, -0.5, 51), [1, 0, 0]))
    trace.things["it"].position[30:, 2] = -0.44

    assert diagnose(trace) == (Cause.WRONG_WAY, 30, "It knocked it over an edge, and it fell 44.0 cm.")


def test_a_flickering_gripper_is_one_grasp_and_letting_go_of_it_is_no_miss():
    trace = reaching(np.zeros((51, 3)), closes_at=5)
    trace.actions[[8, 9, 14], -1], trace.actions[30:, -1] = 1, 1
    trace = replace(trace, things={"it": replace(trace.things["it"], held=np.isin(np.arange(51), range(11, 31)))})

    assert [grasp[:2] for grasp in grasps(trace, Tabletop.camera)] == [(5, True)]
    assert diagnose(trace)[:2] == (Cause.DROPPED, 31)


def test_a_tipped_block_has_not_been_turned():
    chain = official_chain(0)
    states = np.tile(
        np.concatenate([chain.robot, chain.fixtures, *chain.blocks, chain.robot[:6], [2, 1, 2, 0]]), (11, 1)
    )
    states[4:, 30:33] = [2.5, np.pi / 2, -2.0]

    trace = Calvin().trace({"name": "rotate_blue_block_left", "details": {"scene": "D"}}, states, np.ones((10, 7)))

    assert np.abs(trace.progress).max() < 1e-9
    assert diagnose(trace) == (Cause.WRONG_WAY, 4, "It tipped the blue block over, so no turn can count.")


def test_any_trace_gets_a_verdict_within_its_steps():
    random = np.random.default_rng(0)
    for _ in range(400):
        states = int(random.choice([2, 3, 12, 40]))

        def walk(*shape, scale=0.02, states=states):
            return random.normal(0, scale * random.random(), (states, *shape)).cumsum(0)

        things = {
            name: Thing(position=walk(3), touched=walk() > 0, held=walk() > 0, grip_yaw=walk())
            for name in ("it", "that")
        }
        task = {"must_carry": random.random() < 0.5, "destination": random.choice([None, "there"])}
        trace = replace(
            reaching(walk(3)), things=things, progress=walk(scale=0.3), actions=walk(4, scale=1)[1:] + 0.5, **task
        )

        assert 0 <= diagnose(trace).step < states
        assert all(0 < grasp.step < states for grasp in grasps(trace, Tabletop.camera))


def test_a_grasps_error_is_split_along_the_line_of_sight():
    camera = Camera(position=(0, -3, 4), looks_at=(0, 0, 0), up=(0, 0, 1), fov_degrees=40)

    (grasp,) = grasps(reaching(np.tile([0.012, 0.003, -0.004], (6, 1)), closes_at=2), camera)

    assert grasp == pytest.approx((2, False, 13, 5, 12, -10))


def test_the_tabletops_camera_projects_a_block_onto_its_pixels():
    simulator = Tabletop().simulator()
    simulator.reset(0, 3)
    picture = simulator.render("primary", 200).astype(int)

    for channel, colour in enumerate(["red", "green", "blue"]):
        rows, columns = np.nonzero(2 * picture[..., channel] - picture.sum(-1) > 40)
        place = 200 * Tabletop.camera.project(simulator.world.position(colour))
        np.testing.assert_allclose(place, [columns.mean(), rows.mean()], atol=4)


@pytest.mark.parametrize(
    ("task", "obstacle"),
    [
        ("open_drawer", "the drawer can move only 0 of the 12 cm needed"),
        ("place_in_slider", "the robot holds no block"),
        ("lift_red_block_table", "the red block is not on the table"),
        ("lift_red_block_slider", "the red block is behind the sliding door"),
        ("turn_on_led", "the light is already on"),
        ("unstack_block", "no block lies on another"),
        ("lift_pink_block_slider", None),
        ("push_into_drawer", None),
        ("close_drawer", None),
    ],
)
def test_a_calvin_task_that_its_start_rules_out_is_not_blamed_on_the_policy(task, obstacle):
    chain, touches = official_chain(0), [Touch.SHELF, Touch.TABLE, Touch.SHELF, 0]
    state = np.concatenate([chain.robot, chain.fixtures, *chain.blocks, chain.robot[:6], touches])

    found = diagnose(
        Calvin().trace({"name": task, "details": {"scene": "D"}}, np.tile(state, (11, 1)), np.ones((10, 7)))
    )

    assert found[:2] == (Cause.IMPOSSIBLE if obstacle else Cause.STALLED, 0)
    assert obstacle is None or found.evidence == f"At the start, {obstacle}."


@pytest.mark.parametrize(
    ("episodes", "chances"),
    [
        (200, [0.05, 0.85, 0.1]),
        (50, [0.1, 0.7, 0.2]),
        (200, [0.02, 0.93, 0.05]),
        (100, [0.02, 0.02, 0.03, 0.04, 0.06, 0.55, 0.09, 0.07, 0.05, 0.04, 0.03]),
    ],
)
def test_the_paired_interval_covers_the_true_difference(episodes, chances):
    values = np.arange(len(chances)) - len(chances) // 2
    trials = np.random.default_rng(0).choice(values, (4000, episodes), p=chances)

    low, high = np.transpose([mean_interval(trial, values[0], values[-1]) for trial in trials])

    assert 0.93 <= np.mean((low <= values @ chances) & (values @ chances <= high)) <= 0.97
