import io
import json
import os
import resource
import subprocess
import tarfile

import numpy as np
import psutil
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from datamodules import InputError, ShardDataModule, convert, read_episodes
from datamodules.episode import EncodedImages
from datamodules.images import decode, make_square
from datamodules.shards.frames import stored_frames
from datamodules.shards.reader import Shards
from datamodules.sources.tfrecord import DamagedRecord, read_records
from tests.conftest import command, files_in, run_command, shared, wait_for
from tests.generated import (
    bridge_schema,
    encode_image,
    flat_image,
    frame_record,
    photo,
    random_episode,
    write_bridge,
    write_rlds,
)


@pytest.fixture
def source(tmp_path):
    return write_bridge(tmp_path / "rlds" / "1.0.0")


def second_file(source):
    return source / "bridge_dataset-train.tfrecord-00001-of-00003"


def test_real_bridge_actions_and_windows_equal_the_authors(tmp_path):
    expected = json.loads(shared("open-x/expected/bridge_dataset.json").read_text())
    convert(shared("open-x/rlds/bridge_dataset"), tmp_path, workers=1)
    statistics = str(shared("open-x/statistics/openvla_norm_stats.json"))
    data = ShardDataModule(str(tmp_path), statistics=statistics, clip_actions=False, validation_split="training")

    episodes = list(read_episodes(tmp_path))
    for episode, theirs in zip(episodes, expected, strict=True):
        assert (episode.name, episode.instruction) == (
            f"{theirs['shard']}, record {theirs['record']}",
            theirs["instruction"],
        )
        assert sorted(episode.images) == ["primary", "primary-2", "primary-3"]
        np.testing.assert_allclose(episode.actions, theirs["action"], atol=1e-6)
        np.testing.assert_allclose(
            data.sources[0].actions.normalise(episode.actions), theirs["normalised_unclipped"], atol=1e-5
        )
    batch = data._loader().load(sorted(clip for clip in data.validation_clips if clip.segment == 0), 0, 2)
    np.testing.assert_allclose(batch.actions.flatten(0, 1), expected[0]["windows"]["action"], atol=1e-5)
    assert (~batch.valid.flatten(0, 1)).tolist() == expected[0]["windows"]["past_end"]


def test_plain_webdataset_reads_one_sample_for_each_episode(source, tmp_path):
    shards = convert(source, tmp_path / "shards", workers=1)
    tars = sorted(map(str, (tmp_path / "shards").glob("*.tar")))

    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode("rgb8"))

    assert [sample["json"]["held_out"] for sample in samples] == [False] * 6 + [True]
    for sample, episode in zip(samples, read_episodes(shards.location), strict=True):
        np.testing.assert_array_equal(sample["actions.npy"], episode.actions)
        np.testing.assert_array_equal(sample["primary.000003.jpg"], episode.images["primary"][3])
    assert list(shards.contents.tar_bytes.values()) == [
        (tmp_path / "shards" / f"{name}.tar").stat().st_size for name in shards.names
    ]


def test_a_jpeg_that_fits_is_stored_untouched_and_a_larger_one_is_shrunk(tmp_path):
    schema, jpeg = bridge_schema((40, 40)), flat_image((40, 40), (9, 99, 199))
    source = write_rlds(
        tmp_path / "rlds", schema, {"train": [[random_episode(schema, 3, 0, **{"observation/image_0": [jpeg] * 3})]]}
    )

    convert(source, tmp_path / "same", image_size=64)
    convert(source, tmp_path / "smaller", image_size=20)

    with tarfile.open(tmp_path / "same" / "train-00000.tar") as tar:
        assert tar.extractfile("train-00000-000000.primary.000000.jpg").read() == jpeg
    assert next(read_episodes(tmp_path / "smaller")).images["primary"].shape == (1, 20, 20, 3)


@pytest.mark.parametrize(
    ("size", "kind"), [((256, 256), "JPEG"), ((512, 640), "JPEG"), ((451, 641), "JPEG"), ((480, 640), "PNG")]
)
def test_stored_frames_are_what_a_policy_makes_of_the_originals(size, kind):
    encoded = [encode_image(photo(size, seed), kind) for seed in range(9)]

    stored = stored_frames(EncodedImages({"primary": encoded}), "primary", 224, "pad", 95)

    trained, acted = (
        make_square(torch.from_numpy(np.stack([decode(data) for data in each])), 224, "pad")
        for each in (stored, encoded)
    )
    assert (trained.float() - acted).abs().mean((1, 2, 3)).max() < 1.5


def test_episodes_are_dropped_held_out_and_relabelled_as_documented(tmp_path):
    schema = bridge_schema()
    texts = {"language_instruction": [" Open it ", " Open it ", "Open it", "close it", "close it", "x"]}
    episodes = [random_episode(schema, 6, 0, **texts, **{"observation/image_2": [flat_image((32, 32), 0)] * 6})]
    episodes += [random_episode(schema, 4, 1, language_instruction=[""] * 4), random_episode(schema, 2, 2)]
    episodes += [random_episode(schema, 3, n) for n in range(37)]
    source = write_rlds(tmp_path / "rlds", schema, {"train": [episodes[:39], episodes[39:]], "test": [episodes[:5]]})

    shards = convert(source, tmp_path / "shards", workers=1)

    first, *others = read_episodes(shards.location)
    assert (first.instruction, first.later_instructions) == ("Open it", {2: "close it"})
    assert sorted(first.images) == ["primary", "primary-2", "primary-4"]
    assert [episode.held_out for episode in others] == [False] * 35 + [True] * 2
    assert shards.contents.dropped == {"no instruction": 1, "too short": 1}
    assert shards.summary().splitlines()[-1].split() == ["not", "read:", "split", "test", "5"]


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    ("damage", "message", "lost"),
    [
        (lambda data: data[:-10], "record 1 is cut short", 1),
        (lambda data: flip(data, 500), "record 0 fails its checksum", 1),
        (lambda data: flip(data, 6), "record 0 has a corrupt length", 2),
        (lambda data: b"", "holds 0 records, but dataset_info.json promises 2", 2),
    ],
)
def test_a_damaged_file_is_named_and_the_other_shards_stay_usable(source, tmp_path, damage, message, lost):
    convert(source, tmp_path / "clean", workers=1)
    good = second_file(source).read_bytes()
    second_file(source).write_bytes(damage(good))

    with pytest.raises(InputError, match=f"{second_file(source).name},? {message}"):
        convert(source, tmp_path / "shards", workers=1)

    assert len(list(read_episodes(tmp_path / "shards", unfinished=True))) == 5
    with pytest.raises(InputError, match="is unfinished"):
        read_episodes(tmp_path / "shards")
    assert convert(source, tmp_path / "rest", drop_faulty=True, workers=1).contents.dropped == {"damaged record": lost}
    second_file(source).write_bytes(good)
    convert(source, tmp_path / "shards", workers=1)
    assert files_in(tmp_path / "shards") == files_in(tmp_path / "clean")


@given(st.lists(st.binary(max_size=40), min_size=1, max_size=4), st.data())
def test_no_flipped_bit_passes_for_a_record(payloads, data):
    framed = b"".join(map(frame_record, payloads))
    assert list(read_records(io.BytesIO(framed))) == payloads

    try:
        records = list(read_records(io.BytesIO(flip(framed, data.draw(st.integers(0, len(framed) - 1))))))
    except DamagedRecord as error:
        records = [error]

    assert any(isinstance(record, DamagedRecord) for record in records)


def test_all_missing_files_are_listed_before_any_work(source, tmp_path):
    missing = sorted(source.glob("*train.tfrecord*"))[1:]
    for file in missing:
        file.unlink()

    with pytest.raises(InputError, match=rf"(?s)2 of the 4 files.*{missing[0].name}.*{missing[1].name}"):
        convert(source, tmp_path / "shards")

    assert not (tmp_path / "shards").exists()
    assert convert(source, tmp_path / "shards", drop_faulty=True, workers=1).contents.dropped == {"missing file": 4}


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("observation/state", np.full(7, np.inf, np.float32), "observation/state is not finite at step 2"),
        ("action", np.full(7, np.nan, np.float32), "action is not finite at step 2"),
        ("observation/image_0", flat_image((32, 32), 99)[:-30], "frame 1 of primary is unusable"),
        ("observation/image_1", b"not an image", "frame 1 of primary-2 is unusable"),
    ],
)
def test_bad_values_name_their_episode(tmp_path, field, value, message):
    schema = bridge_schema()
    episodes = [random_episode(schema, 5, seed) for seed in range(2)]
    step = episodes[1]["steps"][2]
    (step["observation"] if "/" in field else step)[field.rpartition("/")[2]] = value

    with pytest.raises(InputError, match=f"00000-of-00001, record 1: {message}"):
        convert(write_rlds(tmp_path / "rlds", schema, {"train": [episodes]}), tmp_path / "shards")


def test_a_schema_cannot_import_outside_code(source, tmp_path):
    schema = source / "features.json"
    schema.write_text(schema.read_text().replace("tensorflow_datasets.core.features.text_feature.Text", "this.Text"))

    with pytest.raises(InputError, match=r"names the outside class this\.Text"):
        convert(source, tmp_path / "shards")


def test_a_pool_and_an_array_of_tasks_write_the_same_bytes_as_one_process(source, tmp_path):
    convert(source.parent, tmp_path / "alone", workers=1, image_size=24)
    convert(source, tmp_path / "pool", workers=2, image_size=24)

    finished = [convert(source, tmp_path / "array", workers=1, image_size=24, task=(n, 3)) for n in (2, 0, 1)]

    assert [isinstance(result, Shards) for result in finished] == [False, False, True]
    assert files_in(tmp_path / "pool") == files_in(tmp_path / "alone") == files_in(tmp_path / "array")


def test_other_settings_are_refused_by_name(source, tmp_path):
    convert(source, tmp_path / "shards", workers=1, task=(0, 2))

    with pytest.raises(InputError, match="image_size: was 224, now 16"):
        convert(source, tmp_path / "shards", image_size=16)


def test_a_killed_conversion_leaves_no_worker_and_continues_to_the_same_bytes(tmp_path):
    source, out = write_bridge(tmp_path / "rlds", files=6, episodes=1, length=6), tmp_path / "shards"
    convert(source, tmp_path / "whole", workers=1)
    (last,) = source.glob("*-val.*")
    records = last.read_bytes()
    last.unlink()
    os.mkfifo(last)  # A worker waits on this for ever, so the command is still running when it is killed.
    with subprocess.Popen(command("convert", source, "--out", out, "--workers", 2)) as process:
        wait_for(lambda: any(out.glob("index/*.json")), process)
        workers = psutil.Process(process.pid).children()
        with pytest.raises(InputError, match="Another job is writing"):
            convert(source, out)
        process.kill()
    last.unlink()
    last.write_bytes(records)
    wait_for(lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in workers), seconds=20)

    convert(source, out, workers=1)

    assert files_in(out) == files_in(tmp_path / "whole")


def test_running_out_of_room_leaves_the_output_resumable(source, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    convert(source, tmp_path / "whole", workers=1)

    failed = run_command("convert", source, "--out", tmp_path / "shards", "--workers", 1, preexec_fn=limit_file_size)

    assert failed.returncode == 1
    assert failed.stderr.strip().endswith("make room, and run the same command again.")
    assert "To read: " in failed.stdout
    convert(source, tmp_path / "shards", workers=1)
    assert files_in(tmp_path / "shards") == files_in(tmp_path / "whole")
