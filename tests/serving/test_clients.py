"""The keys and the actions of the clients that exist. The harness's own adapters judge what they are sent."""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from vla_eval.specs import DimSpec, check_specs

from datamodules import load_recipe
from datamodules.conventions import ActionSpace
from datamodules.sources.calvin.actions import calvin_conventions, to_world_frame
from dtp import Server
from tests.serving.parts import OpenpiClient, acted, frame, random_policy, through_harness

with mock.patch.dict(os.environ):  # They choose a GL platform as they are imported.
    from vla_eval.benchmarks.calvin.benchmark import CALVINBenchmark
    from vla_eval.benchmarks.libero.benchmark import LIBEROBenchmark
    from vla_eval.benchmarks.simpler.benchmark import SimplerEnvBenchmark

STEPS = 4
ALOHA_CAMERAS = {"primary": "cam_high", "secondary": "cam_low", "left_wrist": "cam_left_wrist"}


def name_of(benchmark):
    return f"{benchmark.__module__}:{benchmark.__name__}"


def with_moving_gripper(policy):
    """Random weights could leave it closed throughout."""
    plan = policy.plan

    def planned(rows):
        chunks = plan(rows)
        chunks[:, :3, -1] = 0.1, 0.6, 0.4
        return chunks

    policy.plan = planned
    return policy


def trained_on(recipe, **window):
    return random_policy({"robot": load_recipe(recipe).robot}, **window)


def play(policy, benchmark, cameras, extras=None, **options):
    """The local actions, the served ones, and the benchmark as the server's `hello` sets it up."""
    images = [{role: frame(10 * n + m) for m, role in enumerate(cameras)} for n in range(STEPS)]
    extras = {"task_description": "lift", "noise_seed": 1} | (extras or {})
    sent = [{"images": {cameras[role]: own[role] for role in own}} | extras for own in images]
    with Server(with_moving_gripper(policy), port=0, **options) as server:
        served, hello = through_harness(server.url, sent, name_of(benchmark))
    local = acted(policy, [(own, "lift", extras.get("states")) for own in images], seed=1)
    adapter = benchmark(**hello["observation_params"])
    spec = {name: DimSpec.from_dict(part) for name, part in hello["action_spec"].items()}
    return local, served, adapter, check_specs(spec, adapter.get_action_spec(), {}, {})


def executed(adapter, actions):
    """What the adapter hands to its simulator."""
    given, rest = [], (None, 0.0, False, {}) if isinstance(adapter, LIBEROBenchmark) else (None, 0.0, False, False, {})
    adapter._env = SimpleNamespace(step=lambda action: (given.append(action), rest)[1])
    adapter._recorder = SimpleNamespace(record_video=lambda frame: None, record_step=lambda **fields: None)
    adapter._proprio_state = lambda observation: np.zeros(8)
    for action in actions:
        adapter.step({"actions": action})
    return np.array(given)


@pytest.mark.parametrize("action_frame", ["world", "tool"])
def test_calvin_gets_metres_in_the_world_and_a_gripper_that_opens_when_positive(action_frame):
    policy = random_policy(calvin_conventions(action_frame, "ABC"), cameras=("primary", "wrist"))
    states = np.array([0.1, -0.2, 0.5, 3.1, 0.1, 1.5, 0.08, 1])
    cameras = {"primary": "rgb_static", "wrist": "rgb_gripper"}
    local, served, adapter, warnings = play(policy, CALVINBenchmark, cameras, {"states": states})

    assert (adapter.send_wrist_image, adapter.send_state, warnings) == (True, action_frame == "tool", [])
    for own, action in zip(local, served, strict=True):
        adapter._last_act = np.zeros(7)
        motion = to_world_frame(states[:6], own[:6]) if action_frame == "tool" else own[:6]
        expected = [*motion, 1 if own[6] > 0.5 else -1]
        np.testing.assert_allclose(adapter._process_delta_action({"actions": action}), expected, atol=1e-6)


def test_libero_gets_a_gripper_that_closes_when_positive_in_both_protocols():
    policy = trained_on("libero_10", cameras=("primary", "wrist"), state=True)
    cameras, states = (
        {"primary": "agentview", "wrist": "wrist"},
        {"states": np.ones(8), "controller_states": np.zeros(8)},
    )
    local, served, adapter, warnings = play(policy, LIBEROBenchmark, cameras, states)

    assert (adapter.send_wrist_image, adapter.send_state, warnings) == (True, True, [])
    expected = np.column_stack([local[:, :6], np.where(local[:, 6] > 0.5, -1, 1)])
    np.testing.assert_allclose(executed(adapter, served), expected)
    sent = {"observation/image": frame(0), "observation/wrist_image": frame(1), "observation/state": np.ones(8)}
    with Server(policy, port=0) as server, OpenpiClient(server) as client:
        np.testing.assert_array_equal(client.infer(sent | {"prompt": "lift", "noise_seed": 1})[0], served[0])


def test_simpler_gets_the_opening_in_the_mode_of_its_robot():
    cameras, task = {"primary": "primary"}, {"task_name": "widowx_stack_cube"}
    local, served, adapter, _ = play(trained_on("bridge_orig"), SimplerEnvBenchmark, cameras, task)
    np.testing.assert_allclose(executed(adapter, served)[:, 6], np.where(local[:, 6] > 0.5, 1, -1))

    local, served, adapter, _ = play(trained_on("fractal"), SimplerEnvBenchmark, cameras)
    assert adapter.gripper_mode == "sticky"
    np.testing.assert_array_equal(served, local)
    with pytest.raises(RuntimeError, match="acts for Google robot"):
        play(trained_on("fractal"), SimplerEnvBenchmark, cameras, task)
    with pytest.raises(RuntimeError, match="does not send it as its dataset has it"):
        play(trained_on("fractal", state=True), SimplerEnvBenchmark, cameras, {"states": np.zeros(8)})


def test_a_benchmark_of_another_robot_is_refused_unless_the_user_vouches_for_it():
    policy, cameras = trained_on("bridge_orig"), {"primary": "agentview"}
    with pytest.raises(RuntimeError, match=r"WidowX.*libero.*--unchecked"):
        play(policy, LIBEROBenchmark, cameras)
    local, served, *_ = play(policy, LIBEROBenchmark, cameras, unchecked=True, gripper=[1, -1])
    np.testing.assert_allclose(served[:, 6], 1 - 2 * local[:, 6], atol=1e-6)


def first_chunk(policy, observation):
    with Server(policy, port=0) as server, OpenpiClient(server) as client:
        return client.infer({"prompt": b"lift", "noise_seed": 0} | observation)


def test_aloha_sends_nested_channels_first_and_gets_its_own_units():
    names = [f"{side}_{part}" for side in ("left", "right") for part in (*"abcdef", "gripper")]
    conventions = {"action": ActionSpace(names=names, absolute=True), "state_size": 14}
    policy = random_policy(conventions, cameras=tuple(ALOHA_CAMERAS), state=True, frames=1, horizon=25)
    images, state = {role: frame(n) for n, role in enumerate(ALOHA_CAMERAS)}, np.linspace(-1, 1, 14)
    sent = {ALOHA_CAMERAS[role]: image.transpose(2, 0, 1) for role, image in images.items()}

    chunk = first_chunk(policy, {"images": sent | {"cam_right_wrist": frame(9, (3, 8, 8))}, "state": state})

    assert chunk.shape == (25, 14)
    np.testing.assert_array_equal(chunk[:3], acted(policy, [(images, "lift", state)] * 3))


def test_droid_gets_ten_steps_and_a_gripper_that_closes_at_one_or_a_refusal():
    joints, window = {"action": ActionSpace(names=[*"abcdefg", "gripper"])}, {"cameras": ("primary", "wrist")}
    policy = with_moving_gripper(random_policy(joints, **window, state=True, frames=1, horizon=12, execute=10))
    sent = {"exterior_image_1_left": frame(0), "wrist_image_left": frame(1), "joint_position": np.ones(7)}
    sent = {f"observation/{key}": value for key, value in (sent | {"gripper_position": 0.25}).items()}
    local = acted(policy, [({"primary": frame(0), "wrist": frame(1)}, "lift", [1] * 7 + [0.25])] * 10)

    np.testing.assert_allclose(first_chunk(policy, sent), np.column_stack([local[:, :7], 1 - local[:, 7]]), atol=1e-6)
    with pytest.raises(RuntimeError, match="--config one-frame"):
        first_chunk(random_policy(joints), sent)
    with pytest.raises(RuntimeError, match="joint velocities"):
        first_chunk(random_policy(frames=1), sent)


@pytest.mark.parametrize("bars", [((8, 9), (0, 0)), ((0, 0), (8, 9))])
def test_a_letterbox_is_undone_for_a_policy_that_was_trained_on_stretched_frames(bars):
    policy, picture = random_policy({"resize": "stretch"}), frame(0, (40 - sum(bars[0]), 40 - sum(bars[1]), 3))
    chunk = first_chunk(policy, {"observation/image": np.pad(picture, [*bars, (0, 0)])})
    np.testing.assert_array_equal(chunk, acted(policy, [({"primary": picture}, "lift")]))


def test_the_only_picture_fills_the_only_camera_unless_it_is_another_view(one_frame):
    large = frame(0, (1200, 1200, 3))
    np.testing.assert_array_equal(
        first_chunk(one_frame, {"top": large})[0], acted(one_frame, [({"primary": large}, "lift")])[0]
    )
    for sent in ({"left_wrist": frame(0)}, {"top": frame(0), "front": frame(1)}):
        with pytest.raises(RuntimeError, match="--camera primary=KEY"):
            first_chunk(one_frame, sent)


def test_depth_travels_in_metres():
    policy, depth = random_policy(depth=("primary",)), frame(1)[..., 0] / 100
    chunk = first_chunk(policy, {"images": {"primary": frame(0)}, "depths": {"primary": depth}})
    np.testing.assert_array_equal(chunk, acted(policy, [({"primary": frame(0)}, "lift", None, {"primary": depth})]))
    with pytest.raises(RuntimeError, match="floats in metres"):
        first_chunk(policy, {"images": {"primary": frame(0)}, "depths": {"primary": depth.astype(np.uint16)}})
