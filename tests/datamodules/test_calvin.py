import logging
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from datamodules import InputError, ShardDataModule, convert, read_episodes
from datamodules.shards.verify import verify
from datamodules.sources.calvin.actions import UNIT, to_tool_frame, to_world_frame
from datamodules.unpickle import load_pickle
from tests.calvin_archive import serve, small_pictures, write_archive, write_split, zip_folder
from tests.conftest import files_in, shared


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return write_archive(tmp_path_factory.mktemp("calvin") / "task_AB_D")


@pytest.fixture
def copy(archive, tmp_path):
    return shutil.copytree(archive, tmp_path / "task_AB_D")


@pytest.fixture(scope="module")
def converted(archive, tmp_path_factory):
    out = tmp_path_factory.mktemp("shards")
    convert(archive, out, workers=1)
    return out


def test_each_annotation_becomes_an_episode_with_its_own_frames(converted):
    episodes = list(read_episodes(converted))

    assert [(each.metadata["first"], len(each), each.metadata["scene"]) for each in episodes] == [
        *[(0, 6, "A"), (3, 6, "A"), (12, 4, "A")],
        *[(22, 4, "B"), (24, 4, "B"), (33, 4, "B")],
    ]
    second = episodes[1]
    assert second.instruction == "pull the drawer"
    np.testing.assert_allclose(second.images["primary"][:, 5, 5, 0], 2 * np.arange(3, 9), atol=2)
    np.testing.assert_allclose(second.images["wrist"][:, 5, 5, 1], 2 * np.arange(3, 9), atol=2)
    np.testing.assert_allclose(second.state[:, 0], 0.004 * np.arange(3, 9), atol=1e-7)
    np.testing.assert_allclose(second.actions[:, :6], [[0.004, 0, 0, 0.01, 0, 0]] * 6, atol=1e-7)
    assert second.actions[:, 6].tolist() == [1, 1, 1, 1, 0, 0]
    assert not second.depths


def test_tool_frame_actions_are_the_authors(archive, tmp_path):
    convert(archive, tmp_path, action_frame="tool", workers=1)

    episode = next(read_episodes(tmp_path))

    # With a yaw of 90 degrees the world's x is the tool's -y before the roll, which then turns it about x.
    roll = episode.state[:, 3]
    expected = np.column_stack([0 * roll, -0.004 * np.cos(roll), 0.004 * np.sin(roll), 0 * roll + 0.01])
    np.testing.assert_allclose(episode.actions[:, :4], expected, atol=1e-6)
    assert roll.min() < -3 < 3 < roll.max()


@given(arrays(float, (2, 6), elements=st.floats(-1, 1)))
def test_the_two_action_frames_undo_each_other(draws):
    pose, motion = draws[0] * [1, 1, 1, 0.2, 1, 3] + [0, 0, 0, np.pi, 0, 0], draws[1] * UNIT

    np.testing.assert_allclose(to_world_frame(pose, to_tool_frame(pose, motion)), motion, atol=1e-9)


def test_actions_are_normalised_by_calvins_own_range(converted):
    (source,) = ShardDataModule(str(converted)).sources

    np.testing.assert_allclose(source.actions.normalise(np.append(-UNIT / 2, 1)), [-0.5] * 6 + [1], atol=1e-6)


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_a_zip_and_a_url_give_the_folders_shards(copy, converted, tmp_path, compression):
    zipped = zip_folder(copy, compression)
    convert(zipped, tmp_path / "zip", workers=1)
    with serve(zipped) as (url, sent):
        convert(f"{url}?signature=a%2Fb", tmp_path / "url", workers=1)

    assert files_in(tmp_path / "zip") == files_in(tmp_path / "url") == files_in(converted)
    # 23 of the 46 frames are annotated, and the pictures are in the first third of each.
    assert sum(sent) < zipped.stat().st_size / 5


def test_depth_is_kept_to_the_millimetre_on_request(copy, tmp_path):
    convert(zip_folder(copy), tmp_path / "shards", depth=True, workers=1)

    episode = next(read_episodes(tmp_path / "shards"))

    for role, key in [("primary", "depth_static"), ("wrist", "depth_gripper")]:
        np.testing.assert_allclose(episode.depths[role], [small_pictures(n)[key] for n in range(6)], atol=5.1e-4)
    assert verify(tmp_path / "shards") == []


def test_real_frames_convert_to_under_25_kb(tmp_path):
    real, root = shared("calvin/frames/episode_0359423.npz"), tmp_path / "debug"
    write_split(root / "training", [(0, 39)], [(0, 39, "open_drawer", "open it")], {"D": (0, 39)})
    for number in range(40):
        (root / "training" / f"episode_{number:07d}.npz").symlink_to(real)

    shards = convert(root, tmp_path / "shards", workers=1)

    episode, frame = next(read_episodes(tmp_path / "shards")), np.load(real)
    np.testing.assert_allclose(episode.actions[0, :6] / UNIT, frame["rel_actions"][:6], atol=1e-6)
    assert np.abs(episode.images["primary"][0] - frame["rgb_static"].astype(int)).mean() < 3
    assert sum(shards.contents.tar_bytes.values()) / 40 < 25_000


def test_scene_d_stays_out_and_whole_recordings_are_held_out(converted):
    episodes = list(read_episodes(converted))
    data = ShardDataModule(str(converted), clip_windows=4)

    sides = [{each.metadata["recording"] for each in episodes if each.held_out == held} for held in (False, True)]
    assert sides == [{0, 2}, {1, 3}]
    assert data.embodiments["calvin"].conventions.scenes == ("A", "B")
    assert data.embodiments["calvin"].state_statistics.max[0] == pytest.approx(0.004 * 27)


@pytest.mark.parametrize("asked", [False, True])
def test_validation_is_used_if_training_has_scene_d_or_on_request(tmp_path, asked):
    root = write_archive(tmp_path / "archive", {"A": (0, 19), "B" if asked else "D": (20, 39)})

    shards = convert(root, tmp_path / "shards", use_validation=asked, workers=1)

    assert [each.instruction for each in read_episodes(tmp_path / "shards") if each.held_out] == ["shut it"]
    assert "D" in shards.conventions.scenes
    assert shards.contents.dropped == {"repeats another annotation": 1}


@pytest.mark.parametrize("where", ["task_AB_D/training", "."])
def test_a_folder_one_level_off_works(copy, converted, tmp_path_factory, where):
    convert(copy.parent / where, out := tmp_path_factory.mktemp("out"), workers=1)

    assert files_in(out) == files_in(converted)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", ["scene_info.npy", "lang_annotations/auto_lang_ann.npy", "ep_start_end_ids.npy"])
def test_a_pickle_cannot_run_code(copy, tmp_path, name):
    np.save(copy / "training" / name, {"language": Trap(tmp_path / "sprung")})

    with pytest.raises(InputError, match=r"could run code: \w+\.mkdir"):
        convert(copy, tmp_path / "shards")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_plain_pickles_of_either_numpy_load(protocol):
    data = pickle.dumps({"poses": np.eye(2), "count": np.int64(3)}, protocol)

    for version in (data, data.replace(b"numpy._core", b"numpy.core") if protocol < 4 else data):
        loaded = load_pickle(version, "poses.pk")
        assert (loaded["poses"].tolist(), loaded["count"]) == ([[1, 0], [0, 1]], 3)
    with pytest.raises(InputError, match="damaged or cut short"):
        load_pickle(data[:-9], "poses.pk")


def test_the_known_bad_scene_files_are_recognised(copy, tmp_path):
    info = copy / "training" / "scene_info.npy"
    np.save(info, {"calvin_scene_A": [0, 611098]})
    assert convert(copy, tmp_path / "d", workers=1).conventions.scenes == ("D",)

    spans = [[0, 611098], [611099, 1210008], [1210009, 1802437], [1802438, 2406143]]
    np.save(info, {f"calvin_scene_{name}": span for name, span in zip("ABCD", spans, strict=True)})
    with pytest.raises(InputError, match="task_ABCD_D as it was published before 16 September 2022"):
        convert(copy, tmp_path / "abcd")


def test_stray_frames_are_named_and_left_out(copy, converted, tmp_path, caplog):
    shutil.copy(copy / "validation" / "episode_0000050.npz", copy / "training")

    with caplog.at_level(logging.INFO, "datamodules"):
        convert(copy, tmp_path / "shards", workers=1)

    assert "training/ has 1 stray frames" in caplog.text
    assert files_in(tmp_path / "shards") == files_in(converted)


def test_a_partial_download_says_what_to_do(copy, tmp_path):
    zipped = zip_folder(copy)
    with serve(zipped, ranges=False) as (url, _), pytest.raises(InputError, match="Download it first"):
        convert(url, tmp_path / "shards")
    os.truncate(zipped, zipped.stat().st_size // 2)
    with pytest.raises(InputError, match="continue that with `wget -c`"):
        convert(zipped, tmp_path / "shards")

    (copy / "training" / "episode_0000013.npz").unlink()
    with pytest.raises(InputError, match=r"lacks 1 of its 23 annotated frames, such as training/episode_0000013"):
        convert(copy, tmp_path / "shards")
    assert convert(copy, tmp_path / "shards", drop_faulty=True, workers=1).contents.dropped == {
        "missing or damaged frame": 1
    }
    shutil.rmtree(copy / "training" / "lang_annotations")
    with pytest.raises(InputError, match=r"has no training/lang_annotations.*finish that"):
        convert(copy, tmp_path / "other")


@pytest.mark.parametrize("damage", [lambda data: data[:700], lambda data: data[:90] + b"?" + data[91:], bytes.swapcase])
def test_a_damaged_frame_is_named(copy, tmp_path, damage):
    frame = copy / "training" / "episode_0000004.npz"
    frame.write_bytes(damage(frame.read_bytes()))

    with pytest.raises(InputError, match=r"training/episode_0000004\.npz is damaged"):
        convert(copy, tmp_path / "shards", workers=1)
