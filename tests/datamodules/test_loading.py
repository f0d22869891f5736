import itertools
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from datamodules import InputError, ShardDataModule, read_episodes
from datamodules.clips import ClipLoader
from datamodules.executor import Executor
from datamodules.mixture import open_mixture
from datamodules.shards.verify import verify
from datamodules.window import Window
from tests.conftest import files_in
from tests.generated import counting_episode, write_shards


def first_batches(data, count):
    return list(itertools.islice(data.train_dataloader(), count))


@pytest.mark.parametrize(("frames", "horizon", "clip_windows"), [(2, 5, 4), (1, 1, 1), (3, 2, 2)])
def test_every_window_has_the_right_frames_state_actions_and_text(shards, frames, horizon, clip_windows):
    window = Window(cameras=("wrist", "primary"), image_size=16, state=True, frames=frames, horizon=horizon)
    data = ShardDataModule(
        str(shards), window=window, batch_size=8, clip_windows=clip_windows, validation_split="training"
    )
    episodes, source, seen = list(read_episodes(shards)), data.sources[0], []

    for batch in data.val_dataloader():
        for clip, offset in batch.valid[..., 0].nonzero().tolist():
            _, number, start = batch.origin[clip].tolist()
            episode, steps = episodes[number], np.arange(start + offset - frames + 1, start + offset + horizon)
            clamped, inside = steps.clip(0, len(episode) - 1), steps < len(episode)
            actions = source.actions.normalise(episode.actions[clamped])
            actions[~inside, :6] = 0
            np.testing.assert_array_equal(batch.actions[clip, offset], actions)
            np.testing.assert_array_equal(batch.valid[clip, offset], inside)
            np.testing.assert_array_equal(
                batch.state[clip, offset : offset + frames], source.states.normalise(episode.state[clamped[:frames]])
            )
            for camera in window.cameras:
                np.testing.assert_array_equal(
                    batch.images[camera][clip, offset : offset + frames], episode.images[camera][clamped[:frames]]
                )
            assert batch.instructions[clip] == episode.instruction
            seen.append((number, start + offset))

    assert sorted(seen) == [(n, step) for n in range(8) for step in range(len(episodes[n]))]


def test_held_out_episodes_enter_neither_training_nor_the_statistics(shards):
    data = ShardDataModule(str(shards), window=Window(image_size=16), clip_windows=4, batch_size=64)

    assert {number for batch in first_batches(data, 4) for number in batch.origin[:, 1].tolist()} == set(range(8))
    assert {clip.segment for clip in data.validation_clips} == {8, 9}
    assert data.embodiments["counting"].action_statistics.max[0] == 7


def test_batches_depend_on_the_seed_and_not_on_the_workers(shards):
    def batches(**options):
        data = ShardDataModule(str(shards), window=Window(image_size=16), batch_size=16, **options)
        return torch.cat([batch.images["primary"] for batch in first_batches(data, 7)])

    assert torch.equal(batches(workers=0), batches(workers=2))
    assert not torch.equal(batches(), batches(seed=1))


def test_a_clip_never_spans_two_instructions(tmp_path):
    write_shards(tmp_path, [counting_episode(0, 9, instruction="open", later_instructions={3: "close"})])
    (batch,) = first_batches(
        ShardDataModule(str(tmp_path), window=Window(image_size=16), clip_windows=4, batch_size=12), 1
    )

    clips = zip(batch.origin[:, 2].tolist(), batch.valid[..., 0].sum(1).tolist(), batch.instructions, strict=True)

    assert sorted(clips) == [(0, 3, "open"), (3, 4, "close"), (7, 2, "close")]


def test_views_are_drawn_by_weight_and_an_absent_one_falls_back_to_the_first(tmp_path):
    write_shards(tmp_path, [counting_episode(0, 4, views=("primary", "primary-2"))], cameras={"primary": [1, 1, 2]})
    data = ShardDataModule(str(tmp_path), window=Window(image_size=16), clip_windows=4, batch_size=4000)

    drawn = Counter((first_batches(data, 1)[0].images["primary"][:, 0, 0, 0, 2] > 30).tolist())

    assert drawn[True] / 1000 == pytest.approx(0.25, abs=0.04)


def test_deferred_decoding_gives_the_same_frames_for_mixed_shapes(tmp_path):
    for name, size, resize in [
        ("wide", (18, 32), "pad"),
        ("tall", (20, 10), "pad"),
        ("stretched", (20, 10), "stretch"),
    ]:
        images = {"primary": np.random.default_rng(0).integers(100, 256, (5, *size, 3), dtype=np.uint8)}
        write_shards(tmp_path / name, [counting_episode(0, 5, images=images)], name=name, resize=resize)
    data = ShardDataModule(str(tmp_path), window=Window(image_size=32), clip_windows=4)
    clips = [data.training_order.clip(n) for n in range(6)]

    early, late = (ClipLoader(data.sources, data.window, 4, decode).load(clips, 0, 6) for decode in (True, False))

    torch.testing.assert_close(late.to("cpu").images, early.images, atol=1, rtol=0)
    lit = {clip.dataset: frames[0].any(-1) for clip, frames in zip(clips, early.images["primary"], strict=True)}
    assert lit[0].all()
    assert lit[1].any(0).nonzero().flatten().tolist() == list(range(8, 24))
    assert lit[2].any(1).nonzero().flatten().tolist() == list(range(7, 25))


def test_a_mixture_is_never_quietly_reweighted(tmp_path):
    for folder, name, length in [("bridge", "bridge_orig", 6), ("kuka", "kuka", 18)]:
        write_shards(tmp_path / folder, [counting_episode(0, length)], name=name)
    weights = {"bridge_orig": 3, "kuka": 1, "droid": 4}

    with pytest.raises(
        InputError, match=r"(?s)lacks 1 of the mixture's datasets: droid.*--data.datasets '\[bridge_orig,kuka\]'"
    ):
        open_mixture(tmp_path, weights)
    with pytest.raises(InputError, match="Did you mean 'kuka'"):
        open_mixture(tmp_path, weights, ["kukka"])
    assert open_mixture(tmp_path, weights, ["bridge", "kuka"]).probabilities == {"bridge_orig": 0.75, "kuka": 0.25}
    assert open_mixture(tmp_path).probabilities == {"bridge_orig": 0.25, "kuka": 0.75}
    assert open_mixture(tmp_path / "kuka", weights).probabilities == {"kuka": 1}


def test_a_camera_that_a_dataset_lacks_is_refused(shards):
    with pytest.raises(InputError, match="reads camera 'top', but counting has only: primary, wrist"):
        ShardDataModule(str(shards), window=Window(cameras=("top",))).train_dataloader()


def spoil(path, position=None):
    data = bytearray(path.read_bytes())
    data[data.index(b"\xff\xda") + 16 if position is None else position] ^= 0x10
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit in a frame": ("train-00001.tar", spoil),
    "a truncated tar": ("train-00001.tar", lambda path: path.write_bytes(path.read_bytes()[:9000])),
    "a missing tar": ("train-00001.tar", lambda path: path.unlink()),
    "a flipped bit in an action": ("index/train-00001.rows", lambda path: spoil(path, 5)),
    "a missing index": ("index/train-00001.rows", lambda path: path.unlink()),
    "a damaged catalogue": ("index/catalogue.npz", lambda path: spoil(path, 300)),
}


@pytest.mark.parametrize(("file", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_in_training_and_by_verify_and_can_be_mended(tmp_path, file, damage):
    episodes = [counting_episode(n, 6) for n in range(8)]
    write_shards(tmp_path, episodes)
    intact = files_in(tmp_path)
    assert verify(tmp_path, executor=Executor(workers=1)) == []
    damage(tmp_path / file)

    with pytest.raises(InputError, match=f"^{tmp_path / file} is damaged"):
        first_batches(
            ShardDataModule(str(tmp_path), window=Window(image_size=16), clip_windows=4, batch_size=64, workers=1), 1
        )
    if "catalogue" not in file:
        with pytest.raises(InputError, match="train-00001"):
            list(read_episodes(tmp_path))
    assert [finding.file for finding in verify(tmp_path, repair=True, executor=Executor(workers=1))] == [file]

    if file.endswith(".tar"):
        write_shards(tmp_path, episodes)
    assert files_in(tmp_path) == intact


def test_the_whole_index_can_be_rebuilt_from_the_tars(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    shutil.rmtree(copy / "index")

    verify(copy, repair=True, executor=Executor(workers=1))

    assert files_in(copy) == files_in(shards)
