import json
import shutil
import tracemalloc

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from scipy.spatial.transform import Rotation

import dtp
from datamodules import InputError, convert, images, read_episodes
from datamodules.sources.lerobot import conversion, videos
from datamodules.sources.lerobot.meaning import camera_roles, is_absolute
from datamodules.sources.lerobot.metadata import Span, read_metadata
from datamodules.storage import locate
from tests.conftest import files_in, fit, shared
from tests.generated import photo
from tests.lerobot_data import (
    FPS,
    FRONT,
    TASKS,
    barcode,
    edit_info,
    edit_table,
    joint_targets,
    read_barcode,
    write_lerobot,
    write_video,
)

WRIST = "observation.images.wrist"
VIDEO_1 = f"videos/chunk-000/{FRONT}/episode_000001.mp4"
TABLE_1 = "data/chunk-000/episode_000001.parquet"
SHARED_VIDEO = f"videos/{FRONT}/chunk-000/file-000.mp4"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {version: write_lerobot(tmp_path_factory.mktemp("lerobot") / "arm", version) for version in ("v2.1", "v3.0")}


@pytest.fixture
def v2(originals, tmp_path):
    return shutil.copytree(originals["v2.1"], tmp_path / "v2" / "arm")


@pytest.fixture
def v3(originals, tmp_path):
    return shutil.copytree(originals["v3.0"], tmp_path / "v3" / "arm")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "shards"


def episodes_of(source, out, **options):
    convert(source, out, **{"workers": 1} | options)
    return list(read_episodes(out))


def shown(episode, view="primary"):
    return [read_barcode(frame) for frame in episode.images[view]]


def refusal(source, out, **options):
    with pytest.raises(InputError) as caught:
        convert(source, out, workers=1, **options)
    return str(caught.value)


def draft_of(source, out):
    return yaml.safe_load(refusal(source, out).partition("--recipe FILE:")[2])


def saved(recipe, folder):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


@pytest.mark.parametrize(
    ("version", "codec"),
    [("v2.0", "h264"), ("v2.1", "av1"), ("v2.1", "png"), ("v3.0", "h264"), ("v3.0", "av1"), ("v3.0", "png")],
)
def test_every_row_gets_its_own_frames_action_and_task(version, codec, tmp_path, out, monkeypatch):
    monkeypatch.setattr(conversion, "SHARD_STEPS", 45)  # So that shards begin in the middle of files.
    lengths = (40, 9, 31, 1, 17)
    source = write_lerobot(tmp_path / "arm", version, lengths, cameras=(WRIST, FRONT), codec=codec, per_file=3)

    episodes = episodes_of(source, out, image_size=48)

    assert [len(episode) for episode in episodes] == list(lengths)
    assert [episode.held_out for episode in episodes] == [False, False, True, False, False]
    for number, episode in enumerate(episodes):
        assert shown(episode, "wrist") == [(number, step, 0) for step in range(len(episode))]
        assert shown(episode) == [(number, step, 1) for step in range(len(episode))]
        assert episode.images["primary"].shape[1:] == (32, 48, 3)
        assert episode.instruction == TASKS[number % 2]
        np.testing.assert_array_equal(episode.actions, joint_targets(number, len(episode)))
        np.testing.assert_array_equal(episode.state, episode.actions - 0.5)


def test_a_shared_video_is_decoded_once(v3, out, monkeypatch):
    decoded, first_from = [], videos.Video._first_from

    def watched(self, seconds):
        source = self._decoded
        self._decoded = (decoded.append(frame.pts) or frame for frame in source)
        try:
            return first_from(self, seconds)
        finally:
            self._decoded = source

    monkeypatch.setattr(videos.Video, "_first_from", watched)
    convert(v3, out, workers=1)

    assert len(decoded) == len(set(decoded)) == 35


@pytest.mark.parametrize("codec", ["h264", "av1"])
@pytest.mark.parametrize(("matrix", "full"), [(None, False), ("ITU601", True), ("ITU709", False), ("ITU709", True)])
def test_colours_follow_the_videos_range_and_matrix(codec, matrix, full, tmp_path):
    colours = np.array([[200, 40, 30], [30, 190, 60], [20, 20, 20], [235, 235, 235]], np.uint8)
    frames = [np.broadcast_to(colour, (64, 64, 3)).copy() for colour in colours]
    write_video(tmp_path / "a.mp4", frames, codec, matrix=matrix, full_range=full)

    video = videos.Video(locate(tmp_path), "a.mp4")
    read = np.stack(list(video.frames(Span("a.mp4"), np.arange(4) / FPS, 32, "pad")))
    video.close()

    np.testing.assert_allclose(read.mean((1, 2)), colours, atol=3)


def test_frames_are_shrunk_as_a_policy_will_shrink_them(tmp_path):
    write_video(tmp_path / "a.mp4", [photo((240, 320), 0)])
    video = videos.Video(locate(tmp_path), "a.mp4")
    whole, small = (next(video.frames(Span("a.mp4"), np.zeros(1), size, "pad")) for size in (320, 112))
    video.close()

    error = small - images.rescale(torch.from_numpy(whole[None].copy()), (84, 112))[0].numpy().astype(float)

    assert np.abs(error).mean() < 1
    assert np.abs(error.mean((0, 1))).max() < 0.3


def test_a_clock_that_starts_late_does_not_shift_the_frames(v2, out):
    edit_table(v2 / TABLE_1, lambda rows: [row | {"timestamp": 1.04 * row["timestamp"] + 1 / FPS} for row in rows])
    assert shown(episodes_of(v2, out)[1]) == [(1, step, 0) for step in range(9)]


def test_a_table_with_fewer_rows_than_frames_takes_them_by_timestamp(v2, out):
    write_video(v2 / VIDEO_1, [barcode(1, step) for step in range(70)])
    edit_table(v2 / TABLE_1, lambda rows: [row | {"timestamp": (40 + 3 * row["frame_index"]) / FPS} for row in rows])
    assert shown(episodes_of(v2, out)[1]) == [(1, step, 0) for step in range(40, 67, 3)]


def test_a_column_that_is_not_used_may_be_ragged(tmp_path, out):
    source = write_lerobot(tmp_path / "arm", "v2.1", lengths=(3,))
    features = json.loads((source / "meta/info.json").read_text())["features"]
    edit_info(source, features=features | {"contacts": {"dtype": "float32"}})
    edit_table(next(source.rglob("*.parquet")), lambda rows: [row | {"contacts": [1.0] * row["index"]} for row in rows])
    assert len(episodes_of(source, out)[0]) == 3


def test_a_task_may_change_within_an_episode(v2, out):
    edit_table(v2 / TABLE_1, lambda rows: [row | {"task_index": int(row["frame_index"] < 4)} for row in rows])
    episode = episodes_of(v2, out)[1]
    assert (episode.instruction, episode.later_instructions) == (TASKS[1], {4: TASKS[0]})


def test_declared_splits_decide_what_is_held_out_and_what_is_not_read(v3, out):
    edit_info(v3, splits={"train": "0:100", "test": "0:1", "val": "2:3"})
    assert [(episode.name, episode.held_out) for episode in episodes_of(v3, out)] == [
        ("episode 1", False),
        ("episode 2", True),
    ]
    assert "not read: split test" in convert(v3, out, workers=1).summary()


def test_a_policy_can_reach_every_joint_target_and_keeps_the_grippers_units(tmp_path, out):
    def rarely_far(episode, length):
        actions = joint_targets(episode, length)
        actions[1] = 170, -90, 250
        return actions

    source = write_lerobot(tmp_path / "arm", lengths=(150,), names=["pan", "lift", "main_gripper"], actions=rarely_far)
    space = {"names": ["pan", "lift", "main_gripper"], "absolute": True}
    entry = {"robot": "arm", "control_hz": 30, "cameras": {"primary": FRONT}, "instruction": "task_index"}
    recipe = saved({"arm": entry | {"action": [{"key": "action"}], "action_space": space}}, tmp_path)
    normaliser = convert(source, out, recipe=recipe, workers=1).contents.embodiment.action_normaliser()

    actions = rarely_far(0, 150)
    normalised = normaliser.normalise(actions)

    np.testing.assert_allclose([normalised.min(0), normalised.max(0)], [[-1] * 3, [1] * 3], atol=1e-6)
    np.testing.assert_allclose(normaliser.unnormalise(normalised), actions, atol=1e-4)


def changes(episode, length):
    return np.column_stack([np.random.default_rng(episode).normal(size=(length, 2)), np.arange(length) % 3 * 45.0])


def test_changes_are_recognised_and_their_gripper_keeps_its_units(tmp_path, out):
    def states(episode, length):
        return 0.01 * (np.cumsum(changes(episode, length), 0) - changes(episode, length))

    source = write_lerobot(tmp_path / "arm", names=["x", "y", "gripper"], actions=changes, states=states)
    embodiment = convert(source, out, workers=1).contents.embodiment
    normaliser, space = embodiment.action_normaliser(), embodiment.conventions.action

    assert (space.absolute, space.held) == (False, [False, False, True])
    np.testing.assert_allclose(normaliser.unnormalise(np.array([[0, 0, -1], [0, 0, 1.0]]))[:, 2], [0, 90])


def test_names_or_the_state_tell_targets_from_changes():
    path = np.cumsum(np.random.default_rng(0).normal(size=(200, 2)), 0)
    steps, motors = np.diff(path, axis=0, append=path[-1:]), ["motor_0", "motor_1"]

    assert is_absolute(motors, [(path + steps, path)]) is True
    assert is_absolute(motors, [(20 * steps, path)]) is False
    assert is_absolute(motors, [(57 * path, path)]) is None
    assert [is_absolute(names, []) for names in (["a.pos", "gripper"], ["dx", "delta_y"], motors)] == [
        True,
        False,
        None,
    ]


@pytest.mark.parametrize(
    ("names", "roles", "certain"),
    [
        (["wrist"], ["primary"], True),
        (["wrist_image", "image"], ["wrist", "primary"], True),
        (["cam_high", "cam_left_wrist", "cam_right_wrist"], ["primary", "left_wrist", "right_wrist"], True),
        (["side", "primary"], ["secondary", "primary"], True),
        (["laptop", "phone", "top"], ["primary", "secondary", "secondary_3"], False),
    ],
)
def test_cameras_get_roles_from_their_names(names, roles, certain):
    keys = [f"observation.images.{name}" for name in names]
    assert camera_roles(keys) == (dict(zip(roles, keys, strict=True)), certain)


def test_what_is_ambiguous_gets_a_recipe_that_works_only_once_completed(tmp_path, out):
    cameras = ("observation.images.laptop", "observation.images.phone")
    source = write_lerobot(tmp_path / "arm", cameras=cameras, names=["x", "y", "gripper"], actions=changes)
    message, draft = refusal(source, out), draft_of(source, out)
    space = draft["arm"]["action_space"]

    assert "Which camera is `primary`" in message
    assert "targets or changes" in message
    assert "action_space.absolute" in refusal(source, out, recipe=saved(draft, tmp_path))
    del space["absolute"]
    assert "add `absolute: true`" in refusal(source, out, recipe=saved(draft, tmp_path))
    space |= {"absolute": False, "own_gripper_units": None}
    assert "`gripper` values from 0 to 90" in refusal(source, out, recipe=saved(draft, tmp_path))

    space["own_gripper_units"] = True
    draft["arm"] |= {
        "cameras": {"primary": cameras[1]},
        "first_step": 2,
        "drop": [{"reason": "failed", "key": "episode_index", "equals": 0}],
    }
    first, _ = episodes_of(source, out, recipe=saved(draft, tmp_path))
    assert shown(first) == [(1, step, 1) for step in range(2, 9)]
    np.testing.assert_allclose(first.actions, changes(1, 9)[2:], rtol=1e-6)


def test_workers_tasks_and_a_continued_conversion_write_the_same_bytes(v2, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "SHARD_STEPS", 1)
    convert(v2, tmp_path / "alone", workers=1)
    finished = [convert(v2, tmp_path / "array", workers=1, task=(n, 2)) for n in (1, 0)]
    whole = (v2 / VIDEO_1).read_bytes()
    (v2 / VIDEO_1).write_bytes(whole[: len(whole) // 2])
    assert f"episode 1: {VIDEO_1} is cut short" in refusal(v2, tmp_path / "continued")
    (v2 / VIDEO_1).write_bytes(whole)
    kept = (tmp_path / "continued" / "train-00000.tar").stat().st_ino
    convert(v2.rename(tmp_path / "renamed"), tmp_path / "continued", workers=1)

    assert [shards is None for shards in finished] == [True, False]
    assert (tmp_path / "continued" / "train-00000.tar").stat().st_ino == kept
    assert files_in(tmp_path / "alone") == files_in(tmp_path / "array") == files_in(tmp_path / "continued")


def test_another_recording_is_not_mixed_into_the_shards(v2, out):
    (v2 / "meta/episodes_stats.jsonl").write_text('{"mean": 1}')
    convert(v2, out, workers=1)
    (v2 / "meta/episodes_stats.jsonl").write_text('{"mean": 2}')
    assert "source.layout" in refusal(v2, out)


def test_a_folder_in_object_storage_gives_the_same_shards(v3, tmp_path):
    remote = locate(f"memory://{tmp_path.name}/arm")
    for name, data in files_in(v3).items():
        (remote / name).write_bytes(data)
    for source, name in [(remote, "remote"), (v3, "local")]:
        convert(source, tmp_path / name, workers=1)
    assert files_in(tmp_path / "remote") == files_in(tmp_path / "local")


def test_an_episode_is_never_held_at_full_size(tmp_path, out):
    frame = np.zeros((480, 640, 3), np.uint8)
    source = write_lerobot(tmp_path / "arm", lengths=(60,), frame=lambda *_: frame)
    convert(source, tmp_path / "imports", workers=1)

    tracemalloc.start()
    try:
        convert(source, out, workers=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 8 * frame.nbytes


def test_metadata_saved_on_windows_gives_the_same_shards(v2, tmp_path):
    convert(v2, tmp_path / "clean", workers=1)
    for path in (v2 / "meta").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    convert(v2, tmp_path / "windows", workers=1)
    assert files_in(tmp_path / "windows") == files_in(tmp_path / "clean")


def test_a_video_shorter_than_its_table_names_the_episode(v2, v3, out, tmp_path):
    write_video(v2 / VIDEO_1, [barcode(1, step) for step in range(8)])
    write_video(v3 / SHARED_VIDEO, [barcode(0, step) for step in range(30)])

    assert f"episode 1: its video is shorter than its table: {VIDEO_1} has frames for 8 of 9 rows" in refusal(v2, out)
    assert "episode 2: its video is shorter than its table" in refusal(v3, tmp_path / "other")
    assert convert(v2, out, workers=1, drop_faulty=True).contents.dropped == {"short video": 1}


def test_a_tag_in_another_encoding_does_no_harm(v2, out):
    data = (v2 / VIDEO_1).read_bytes()
    assert b"VideoHandler" in data
    (v2 / VIDEO_1).write_bytes(data.replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))

    assert shown(episodes_of(v2, out)[1]) == [(1, step, 0) for step in range(9)]


def test_a_dataset_is_not_mistaken_for_its_shards(v2):
    with pytest.raises(InputError, match="yet to be converted"):
        next(read_episodes(v2))


def test_an_episode_never_borrows_frames_from_the_next(v3, out):
    key = f"videos/{FRONT}/to_timestamp"
    edit_table(v3 / EPISODES, lambda rows: [rows[0] | {key: 11 / FPS}, *rows[1:]])

    assert "episode 0: its video is shorter than its table" in refusal(v3, out)
    assert shown(episodes_of(v3, out, drop_faulty=True)[0]) == [(1, step, 0) for step in range(9)]


def test_a_gap_in_a_video_is_not_filled(v2, out):
    times = [step for step in range(12) if step != 4]
    write_video(v2 / VIDEO_1, [barcode(1, step) for step in times], times=times)
    assert f"episode 1: {VIDEO_1} has no frame at 0.133 s, for row 4" in refusal(v2, out)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows[:-1], "has 8 rows of it, and `meta` says 9"),
        (lambda rows: rows[::-1], "timestamps .* are not in order"),
        (lambda rows: [*rows[:-1], rows[-1] | {"action": [0, np.nan, 0]}], "action is not finite at step 8"),
        (lambda rows: [*rows[:-1], rows[-1] | {"action": [0.0]}], "rows of action differ in length"),
        (lambda rows: [row | {"action": [0.0]} for row in rows], "has 1 columns"),
        (lambda rows: [row | {"task_index": 7} for row in rows], "task 7, which the table of tasks lacks"),
    ],
)
def test_a_faulty_table_names_the_episode_and_can_be_dropped(edit, message, v2, out):
    edit_table(v2 / TABLE_1, edit)
    with pytest.raises(InputError, match=f"episode 1: .*{message}"):
        convert(v2, out, workers=1)
    assert [episode.name for episode in episodes_of(v2, out, drop_faulty=True)] == ["episode 0", "episode 2"]


@pytest.mark.parametrize(
    ("file", "data", "message"),
    [
        (VIDEO_1, POINTER, "Git LFS pointers(.|\n)*episode_000001.mp4\nRun `git lfs pull`"),
        (VIDEO_1, None, "1 of the 6 files .* are missing:\n.*episode_000001.mp4"),
        (VIDEO_1, b"", "episode 1: .* is cut short"),
        (TABLE_1, b"PAR1 and no more", "episode 1: .* is not a whole Parquet file"),
        ("meta/info.json", POINTER, "info.json is a Git LFS pointer"),
        ("meta/info.json", b'{"codebase_version": "v1.6"}', "version 'v1.6', and dtp reads v2.0, v2.1, v3.0"),
        ("meta/info.json", None, "has no meta/info.json"),
        ("meta/tasks.jsonl", None, "meta/tasks.jsonl is missing"),
        ("meta/tasks.jsonl", "café".encode("cp1252"), "tasks.jsonl is not UTF-8"),
        ("meta/tasks.jsonl", b"[1]", "is not valid"),
        ("meta/episodes.jsonl", b'{"episode_index": 0, "length": 12}\n{"episode', "line 2 is not valid JSON"),
        ("meta/episodes.jsonl", b'{"episode_index": 0}', "lacks 'length'"),
        ("meta/episodes.jsonl", b'{"episode_index": 0, "length": 12}\n' * 2, "episode 0 more than once"),
    ],
)
def test_a_bad_file_is_named(file, data, message, v2, out):
    (v2 / file).unlink()
    if data is not None:
        (v2 / file).write_bytes(data)
    with pytest.raises(InputError, match=message):
        convert(v2, out, workers=1)


def test_damage_inside_a_file_is_named(v3, out):
    (v3 / SHARED_VIDEO).write_bytes((v3 / SHARED_VIDEO).read_bytes().replace(b"avc1", b"what"))
    assert f"episode 0: {SHARED_VIDEO} holds no video that FFmpeg can decode" in refusal(v3, out)
    data = (v3 / EPISODES).read_bytes()
    (v3 / EPISODES).write_bytes(data[:4] + b"\xff" * (len(data) - 12) + data[-8:])
    assert f"{EPISODES} is not a whole Parquet file" in refusal(v3, out)


def test_a_clone_without_lfs_says_so(v3, out):
    for path in [*v3.rglob("*.parquet"), *v3.rglob("*.mp4")]:
        path.write_bytes(POINTER)
    assert "git lfs pull" in refusal(v3, out)


@pytest.mark.parametrize("template", ["../other/{episode_index}.parquet", "/data/a.parquet", "a\\..\\..\\b", "C:/a"])
def test_metadata_cannot_name_files_outside_the_folder(template, v2, out):
    edit_info(v2, data_path=template)
    assert "outside its folder" in refusal(v2, out)


def test_a_template_has_only_the_known_fields(v2, out):
    edit_info(v2, video_path="{video_key.__class__}.mp4")
    assert "has the field 'video_key.__class__'" in refusal(v2, out)


def test_a_folder_one_level_off_is_found_or_named(v2, v3, tmp_path, out):
    for inner in ("meta", "meta/info.json", VIDEO_1):
        assert f"Give its folder: {v2}" in refusal(v2 / inner, out)
    assert "Give one of the folders in it: v2/arm, v3/arm" in refusal(tmp_path, out)
    assert len(episodes_of(v3.parent, out)) == 3


def frames_by_time(path):
    with av.open(str(path)) as container:
        return {round(frame.time, 3): frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)}


def assert_aligned(episode, path, timestamps):
    """Where the scene moves, each stored frame is nearer to the one at its time than to those beside it."""
    stored, by_time = episode.images["primary"].astype(np.float32), frames_by_time(path)
    whole = np.stack([by_time[round(time, 3)] for time in timestamps])
    expected = images.rescale(torch.from_numpy(whole), stored.shape[1:3]).numpy().astype(np.float32)
    motion = ((expected[1:] - expected[:-1]) ** 2).mean((1, 2, 3))
    moving = np.flatnonzero(np.minimum(motion[1:], motion[:-1]) > 5) + 1
    errors = [((stored[moving] - expected[moving + shift]) ** 2).mean((1, 2, 3)) for shift in (-1, 0, 1)]
    assert len(moving) > 50
    assert (np.argmin(errors, 0) == 1).all()


def test_the_real_humanoid_converts_and_trains(tmp_path, out, caplog):
    source = shared("open-x/lerobot/v2.0_gr1_picknplace")
    episodes = episodes_of(source, out, image_size=64)
    table = pq.read_table(source / TABLE_1).to_pydict()

    assert "Leaving out observation.images.egoview" in caplog.text
    assert [len(episode) for episode in episodes] == [416, 470, 470]
    assert episodes[1].instruction == "pick the sweet potato from the counter and place it in the plate"
    np.testing.assert_array_equal(episodes[1].actions, np.float32(table["action"]))
    video = source / "videos/chunk-000/observation.images.ego_view/episode_000001.mp4"
    assert_aligned(episodes[1], video, np.array(table["timestamp"]) - 0.05)  # Its clock starts a step late.
    policy = dtp.Policy.load(fit(out, tmp_path / "run", trainer__max_steps=2), device="cpu")
    assert policy.act({"primary": episodes[0].images["primary"][0]}, episodes[0].instruction).shape == (44,)
    assert json.loads((out / "dtp.json").read_text())["settings"]["conventions"]["action"]["absolute"]


def test_the_real_droid_episode_converts_with_its_completed_recipe(tmp_path, out):
    source = shared("open-x/lerobot/v3.0_droid_episode")
    draft, pose = draft_of(source, out), "observation.state.cartesian_position"
    draft[source.name] |= {
        "default_instruction": "tidy the table",
        "action": [
            {"key": pose, "apply": "pose_change", "ahead": 1},
            {"key": "action.gripper_position", "apply": "invert"},
        ],
        "action_space": {},
    }
    (episode,) = episodes_of(source, out, recipe=saved(draft, tmp_path), image_size=64)
    table = pq.read_table(source / "data/chunk-000/file-000.parquet").to_pydict()
    poses = np.array(table[pose])
    reached = Rotation.from_euler("xyz", episode.actions[:, 3:6]) * Rotation.from_euler("xyz", poses[:-1, 3:])

    assert (len(episode), episode.instruction) == (721, "tidy the table")
    assert np.abs(episode.actions[:, 3:6]).max() < 0.2 < 6 < np.abs(np.diff(poses[:, 3])).max()
    assert reached.approx_equal(Rotation.from_euler("xyz", poses[1:, 3:]), atol=1e-5).all()
    assert_aligned(episode, next(source.rglob("*.mp4")), table["timestamp"][:-1])


def test_the_real_so101_metadata_is_read_and_its_missing_files_are_listed(out):
    source = shared("open-x/lerobot/v3.0_so101_meta_only")
    metadata = read_metadata(locate(source))
    span = metadata.episodes[1].videos["observation.images.top_phone"]

    assert metadata.tasks == {0: "Pick the tiger and place near elephant"}
    assert sum(entry.length for entry in metadata.episodes) == 22449
    assert [entry.index for entry in metadata.episodes if entry.held_out] == [12, 37]
    assert (span.start, span.end) == pytest.approx((448 / 30, 897 / 30))
    assert f"are missing:\n  data/chunk-000/file-000.parquet\n  {span.file}" in refusal(source, out)
