import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import dtp
from datamodules import InputError, ShardDataModule, read_episodes
from dtp import Policy
from dtp.policy.saved import SavedPolicy
from tests.conftest import fit
from tests.generated import counting_episode, write_shards


def load(source, **options):
    return Policy.load(source, "cpu", **options)


def frame(seed, shape=(24, 40, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def play(policy, steps, instruction="do task 1", seed=0, first_frame=0):
    policy.reset(seed)
    return np.array([policy.act({"primary": frame(first_frame + step)}, instruction) for step in range(steps)])


def test_acting_equals_the_network_on_the_training_batches(shards, tmp_path):
    """One preprocessing: history, resize, normalisation, state and text all agree with what training saw."""
    window = {"data__window__cameras": ["wrist", "primary"], "data__window__state": True}
    policy = load(fit(shards, tmp_path, **window))
    data = ShardDataModule(str(shards), window=policy.window, batch_size=8, clip_windows=1, validation_split="training")
    episode, network, noise = list(read_episodes(shards))[1], policy.network, np.random.default_rng(7)
    clips = sorted(clip for clip in data.validation_clips if clip.segment == 1)
    batch = data._loader().load(clips, 0, len(clips))
    images = {
        camera: network.normalise_images(pixels.permute(0, 1, 4, 2, 3) / 255) for camera, pixels in batch.images.items()
    }
    text = network.read_text(batch.instructions, torch.device("cpu"))
    noise = torch.from_numpy(noise.standard_normal((len(clips), policy.window.action_tokens, 7), np.float32))
    expected = data.sources[0].actions.unnormalise(
        network.sample(images, text.states, noise, state=batch.state)[:, 0].numpy()
    )

    policy.reset(7)
    acted = [
        policy.act(
            {camera: episode.images[camera][step] for camera in episode.images},
            episode.instruction,
            episode.state[step],
        )
        for step in range(len(episode))
    ]

    np.testing.assert_allclose(acted, expected, atol=1e-4)


def test_the_chosen_number_of_actions_is_executed_before_the_next_chunk(run):
    policy = load(run, execute=3)
    memory, chunks = policy.begin(0), []
    for step in range(4):
        policy.observe(memory, {"primary": frame(step)}, "do task 1")
        if step % 3 == 0:
            chunks.append(policy.plan([memory])[0])

    np.testing.assert_array_equal(play(policy, 6), np.concatenate([chunks[0][:3], chunks[1][:3]]))


@pytest.mark.parametrize(("execute", "frames_encoded"), [(1, 6), (3, 3)])
def test_each_frame_that_a_chunk_needs_is_encoded_once(run, execute, frames_encoded):
    policy, calls = load(run, execute=execute), []
    policy.network.vision["primary"].register_forward_hook(lambda *_: calls.append(1))

    play(policy, 6)

    assert len(calls) == frames_encoded


def test_a_new_instruction_drops_the_chunk_and_rereads_the_history(run):
    policy, fresh = load(run, execute=5), load(run, execute=1)
    play(policy, 1, "do task 1")
    play(fresh, 1, "do task 2")

    np.testing.assert_array_equal(*(each.act({"primary": frame(1)}, "do task 2") for each in (policy, fresh)))


def test_a_batch_acts_like_its_robots_alone(run):
    policy, instructions = load(run, execute=2), ["do task 1", "do task 5 now now", "stop"]
    alone = np.stack([play(policy, 4, text, seed=5 + n, first_frame=10 * n) for n, text in enumerate(instructions)], 1)

    policy.reset(5)
    together = [
        policy.act({"primary": np.stack([frame(10 * n + step) for n in range(3)])}, instructions) for step in range(4)
    ]

    np.testing.assert_allclose(together, alone, atol=1e-4)


def test_a_camera_may_reuse_its_buffer(run):
    policy, buffer, acted = load(run, execute=2), np.zeros((32, 32, 3), np.uint8), {}
    for reuse in (False, True):
        policy.reset(0)
        for step in range(3):
            buffer[:] = frame(step, buffer.shape)
            acted[reuse] = policy.act({"primary": buffer if reuse else buffer.copy()}, "go")

    np.testing.assert_array_equal(acted[True], acted[False])


@pytest.mark.parametrize(
    ("images", "instruction", "message"),
    [
        ({"wrist": frame(0)}, "go", "Camera 'primary' is missing"),
        ({"primary": frame(0) / 255}, "go", "Camera 'primary' must be uint8.*float64"),
        ({"primary": frame(0, (3, 24, 40))}, "go", r"Camera 'primary' must have shape.*\(3, 24, 40\)"),
        ({"primary": frame(0, (24, 40))}, "go", "Camera 'primary' must have shape"),
        (frame(0), "go", "images must map cameras to frames"),
        ({"primary": frame(0)}, "go " * 80, "82 tokens; the limit is 77"),
        ({"primary": frame(0)}, None, "must be a string"),
        ({"primary": frame(0, (2, 8, 8, 3))}, ["go"] * 3, "equally many"),
    ],
)
def test_bad_input_is_refused_by_name_and_disturbs_nothing(run, images, instruction, message):
    policy = load(run)
    expected = play(policy, 2)[1]
    play(policy, 1)

    with pytest.raises(InputError, match=message):
        policy.act(images, instruction)

    np.testing.assert_array_equal(policy.act({"primary": frame(1)}, "do task 1"), expected)


def test_a_policy_of_several_datasets_asks_whose_units_to_act_in(tmp_path):
    for name, scale in [("small", 1), ("large", 100)]:
        episodes = [counting_episode(n, 6) for n in range(3)]
        for episode in episodes:
            episode.actions[:, :6] *= scale
        write_shards(tmp_path / "shards" / name, episodes, name=name)
    run = fit(tmp_path / "shards", tmp_path / "run")

    with pytest.raises(InputError, match=r"Say whose to act in.*large, small"):
        load(run)
    small, large = (play(load(run, dataset=name), 2) for name in ("small", "large"))
    np.testing.assert_allclose(large, small * ([100] * 6 + [1]), atol=1e-3)


def test_an_export_stands_alone_and_loads_without_lightning_tfds_or_a_simulator(run, tmp_path):
    dtp.export(run, tmp_path / "policy")
    script = """
import json, sys, numpy as np
from dtp import Policy
policy = Policy.load("policy", "cpu")
policy.reset(0)
action = policy.act({"primary": np.random.default_rng(0).integers(256, size=(24, 40, 3), dtype=np.uint8)}, "do task 1")
heavy = {"pytorch_lightning", "tensorflow_datasets", "mujoco", "timm", "torch._dynamo"}
print(json.dumps([action.tolist(), sorted(heavy & set(sys.modules))]))
"""

    action, heavy = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))

    assert heavy == []
    np.testing.assert_array_equal(np.float32(action), play(load(run), 1)[0])
    assert SavedPolicy.read(tmp_path / "policy").digest == SavedPolicy.read(run).digest


def test_export_never_replaces_other_weights_and_damage_is_noticed(run, tabletop_run, tmp_path):
    dtp.export(run, tmp_path)
    with pytest.raises(InputError, match="already holds another policy"):
        dtp.export(tabletop_run, tmp_path)
    weights = tmp_path / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")

    with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
        load(tmp_path)
    dtp.export(run, tmp_path)
    np.testing.assert_array_equal(play(load(tmp_path), 1), play(load(run), 1))


def test_outside_code_is_imported_only_when_trusted(shards, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copy(__file__.replace("test_policy", "outside"), tmp_path / "my_parts.py")
    run = fit(shards, tmp_path / "run", model__network__vision="my_parts.Pooled")
    del sys.modules["my_parts"]

    with pytest.raises(InputError, match=r"my_parts\.Pooled, which is not part of dtp"):
        load(run)
    assert "my_parts" not in sys.modules
    assert play(load(run, trust=True), 1).shape == (1, 7)
