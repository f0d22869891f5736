"""Damaged and hostile files get a quick refusal in little memory. `DTP_FUZZ_EXAMPLES` sets how many are tried."""

import io
import json
import pickle
import re
import shutil
import struct
import zipfile
import zlib
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given, reject
from hypothesis import strategies as st

import dtp
from datamodules import InputError, convert, images, load_recipe, read_episodes
from datamodules.documents import parse_yaml
from datamodules.executor import Executor
from datamodules.folder import MANIFEST
from datamodules.shards.reader import Shards
from datamodules.shards.verify import verify
from datamodules.sources.calvin.archive import Archive, Member, read_arrays
from datamodules.sources.schema import Field
from datamodules.sources.tfrecord import DamagedRecord, masked_checksum, read_records
from datamodules.storage import locate
from datamodules.unpickle import load_npy, load_pickle
from dtp.evaluation.results import load_results
from dtp.inspection.describe import describe
from tests.calvin_archive import robot_at, small_pictures, write_frame, write_split, zip_folder
from tests.faults.fuzzing import answer, byte_edits, edit_bytes, edit_tree, fuzz, limits, replaced, tree_edits
from tests.generated import counting_episode, flat_image, frame_record, write_bridge, write_shards
from tests.lerobot_data import write_lerobot

ALONE = Executor(workers=1)
PLAIN = {
    "arrays": [
        np.arange(6.0).reshape(2, 3).T,
        np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
        np.array(["a", "bé"]),
    ],
    "scalars": (np.int64(3), np.float32(0.5), np.str_("a"), np.True_, 2**70, None, b"\xff"),
    "objects": np.array([{"a": 1}, None], object),
    ("big", "endian"): np.arange(3, dtype=">i4"),
}


@pytest.fixture(scope="module")
def rlds(tmp_path_factory):
    folder = write_bridge(tmp_path_factory.mktemp("rlds"), files=1, length=3, size=(8, 8))
    convert(folder, tmp_path_factory.mktemp("warm"), workers=1)  # The imports are not a parser's time.
    return folder


@pytest.fixture(scope="module")
def calvin(tmp_path_factory):
    root = tmp_path_factory.mktemp("calvin") / "archive"
    write_split(root / "training", [(0, 2)], [(0, 1, "open_drawer", "open it")], {"A": (0, 2)})
    for n in range(3):
        pictures = {key: value for key, value in small_pictures(n).items() if key != "rgb_tactile"}
        write_frame(root / "training", n, robot_at(n), robot_at(n + 1), pictures)
    return root


@pytest.fixture(scope="module", params=["v2.1", "v3.0"])
def lerobot(request, tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("lerobot") / "arm", request.param, (3, 2))


@pytest.fixture(scope="module")
def small_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    write_shards(folder, [counting_episode(n, 2) for n in range(3)], per_shard=2)
    return folder


def converted(source, scratch, **options):
    shutil.rmtree(scratch / "out", ignore_errors=True)
    return answer(convert, source, scratch / "out", workers=1, **options)


def edited_json(path, edits):
    return replaced(path, json.dumps(edit_tree(json.loads(path.read_bytes()), edits)).encode())


def contents(folder):
    return [
        (each.instruction, each.actions.tobytes(), each.images["primary"].tobytes()) for each in read_episodes(folder)
    ]


@fuzz
@given(byte_edits)
def test_no_damaged_record_passes_for_a_whole_one(edits):
    payloads = [b"first", b"", bytes(range(40))]
    stream = io.BufferedReader(io.BytesIO(edit_bytes(b"".join(map(frame_record, payloads)), edits)))

    with limits():
        try:
            for record in read_records(stream):
                assert isinstance(record, DamagedRecord) or record in payloads
        except DamagedRecord:
            pass


def test_a_record_that_claims_two_gigabytes_takes_no_memory_for_them():
    length = struct.pack("<Q", 2**31)

    with limits(), pytest.raises(DamagedRecord, match="cut short"):
        list(read_records(io.BufferedReader(io.BytesIO(length + masked_checksum(length) + b"little"))))


def test_a_record_longer_than_one_read_is_whole(monkeypatch):
    monkeypatch.setattr("datamodules.sources.tfrecord.READ_BYTES", 7)

    assert list(read_records(io.BytesIO(frame_record(bytes(range(40))) * 2))) == [bytes(range(40))] * 2


@fuzz
@given(byte_edits)
def test_damage_inside_a_record_with_a_right_checksum(rlds, tmp_path, edits):
    (path,) = rlds.glob("*val.tfrecord*")

    with replaced(path, frame_record(edit_bytes(path.read_bytes()[12:-4], edits))):
        converted(rlds, tmp_path)


@fuzz
@given(st.sampled_from(["dataset_info.json", "features.json"]), tree_edits)
def test_odd_rlds_metadata(rlds, tmp_path, name, edits):
    with edited_json(rlds / name, edits):
        converted(rlds, tmp_path)


def test_small_files_that_stand_for_gigabytes_are_refused():
    jpeg, png = flat_image((8, 8), 0), flat_image((8, 8), 0, "PNG")
    huge = [jpeg.replace(b"\x08\x00\x08\x00\x08", b"\x08\xf0\x00\xf0\x00"), png[:16] + b"\0\0\xf0\0" * 2 + png[24:]]
    feature = SimpleNamespace(bytes_list=SimpleNamespace(value=[zlib.compress(bytes(2**24), 1)] * 100))

    for data in huge:
        with limits(), pytest.raises(ValueError, match="61440 x 61440"):
            images.decode(data)
    with limits(), pytest.raises(ValueError, match="holds over"):
        Field("number", (1,), "uint8", "zlib").numbers(feature)


@fuzz
@given(st.sampled_from(["index/train-00000.rows", "index/train-00001.json", "index/catalogue.npz"]), byte_edits)
def test_a_damaged_index_is_refused_or_harmless_and_is_mended(small_shards, tmp_path, name, edits):
    copy = shutil.copytree(small_shards, tmp_path / "copy", dirs_exist_ok=True)
    (copy / name).write_bytes(edit_bytes((copy / name).read_bytes(), edits))

    read = answer(contents, copy)
    answer(describe, copy)
    answer(verify, copy, repair=True, executor=ALONE)

    assert isinstance(read, InputError) or read == contents(small_shards)
    assert (copy / name).read_bytes() == (small_shards / name).read_bytes()


@fuzz
@given(byte_edits)
def test_a_damaged_tar_is_refused_or_harmless(small_shards, edits):
    path, expected = small_shards / "train-00001.tar", contents(small_shards)
    data = path.read_bytes()

    with replaced(path, edit_bytes(data, edits, np.flatnonzero(np.frombuffer(data, np.uint8)).tolist())):
        read, findings = answer(contents, small_shards), answer(verify, small_shards, executor=ALONE)

    assert read == expected or (isinstance(read, InputError) and findings)


@fuzz
@given(tree_edits)
def test_an_odd_receipt_in_an_unfinished_folder(small_shards, tmp_path, edits):
    copy = shutil.copytree(small_shards, tmp_path / "copy", dirs_exist_ok=True)
    (copy / MANIFEST).write_text(json.dumps(json.loads((copy / MANIFEST).read_text()) | {"complete": False}))

    with edited_json(copy / "index/train-00000.json", edits):
        answer(write_shards, copy, [counting_episode(n, 2) for n in range(3)], per_shard=2)


@fuzz
@given(tree_edits)
def test_an_odd_shard_manifest(small_shards, edits):
    with edited_json(small_shards / MANIFEST, edits):
        answer(describe, small_shards)
        answer(contents, small_shards)
        answer(verify, small_shards, executor=ALONE)


def test_a_manifest_cannot_lead_a_repair_out_of_its_folder(small_shards):
    path = small_shards / MANIFEST

    with replaced(path, path.read_bytes().replace(b'"train-00001"', b'"../../thesis"')):
        assert "digests.../../thesis" in str(answer(Shards.open, small_shards))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return dtp.evaluate("tabletop", "scripted", tmp_path_factory.mktemp("results"), episodes=2, workers=1).path


@fuzz
@given(st.sampled_from([MANIFEST, "episodes.jsonl"]), tree_edits)
def test_odd_results(results, name, edits):
    path = results / name

    with edited_json(path, edits) if name == MANIFEST else replaced(path, _edited_rows(path, edits)):
        answer(describe, results)


@fuzz
@given(byte_edits, st.booleans())
def test_a_damaged_episode_is_refused_or_harmless(results, edits, in_headers):
    path, opened = results / "episodes/000001.npz", load_results(results)
    data, expected = path.read_bytes(), opened.rollout(1)

    with replaced(path, edit_bytes(data, edits, headers(data) * in_headers)):
        read = answer(opened.rollout, 1)

    assert isinstance(read, InputError) or np.array_equal(read.states, expected.states)


def test_a_list_of_episodes_cut_at_the_end_of_a_line_gives_no_score(results):
    path = results / "episodes.jsonl"

    with replaced(path, path.read_bytes().splitlines()[0]), pytest.raises(InputError, match="is damaged"):
        load_results(results)


def bridge_recipe():
    return {"mine": load_recipe("bridge_orig").model_dump(mode="json", exclude={"name"})}


@fuzz
@given(tree_edits)
def test_an_odd_recipe(rlds, tmp_path, edits):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(edit_tree(bridge_recipe(), edits)))

    converted(rlds, tmp_path, recipe=tmp_path / "recipe.yaml")


@fuzz
@given(byte_edits)
def test_a_damaged_recipe(tmp_path, edits):
    text = yaml.safe_dump(bridge_recipe(), default_flow_style=None)
    (tmp_path / "recipe.yaml").write_bytes(edit_bytes(text.encode(), edits))

    answer(load_recipe, tmp_path / "recipe.yaml")


YAML_BOMBS = {
    "aliases": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30)),
    "merges": "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(30)),
    "itself": "a: &a [*a]",
    "depth": "[" * 100_000,
    "code": "a: !!python/object/apply:os.getpid []",
    "date": "a: 2024-13-45",
    "tag": "a: !!bool maybe",
}


@pytest.mark.parametrize("name", YAML_BOMBS)
def test_yaml_that_cannot_be_built_is_refused(name):
    assert "mine.yaml is not valid YAML" in str(answer(parse_yaml, YAML_BOMBS[name], "mine.yaml"))


def headers(data):
    return [found.start() + offset for found in re.finditer(rb"PK[\1\3\5][\2\4\6]", data) for offset in range(64)]


@fuzz
@given(byte_edits, st.booleans())
def test_a_damaged_calvin_frame_is_refused_or_harmless(calvin, tmp_path, edits, in_headers):
    path = calvin / "training/episode_0000001.npz"
    data, expected = path.read_bytes(), contents(converted(calvin, tmp_path).location)

    with replaced(path, edit_bytes(data, edits, headers(data) * in_headers)):
        result = converted(calvin, tmp_path)

    assert isinstance(result, InputError) or contents(result.location) == expected


@fuzz
@given(byte_edits, st.booleans())
def test_a_damaged_calvin_zip(calvin, tmp_path, edits, in_headers):
    data = zip_folder(calvin).read_bytes()
    (tmp_path / "copy.zip").write_bytes(edit_bytes(data, edits, headers(data) * in_headers))

    converted(tmp_path / "copy.zip", tmp_path)


@fuzz
@given(st.sampled_from(["lang_annotations/auto_lang_ann.npy", "scene_info.npy", "ep_start_end_ids.npy"]), tree_edits)
def test_odd_calvin_annotations(calvin, tmp_path, name, edits):
    path, stream = calvin / "training" / name, io.BytesIO()
    tree = json.loads(
        json.dumps(load_npy(path.read_bytes(), name), default=lambda value: value.tolist() if value.ndim < 3 else 0)
    )
    odd = edit_tree(tree, edits)
    try:
        np.save(stream, odd)
    except ValueError:  # It is ragged.
        np.save(stream, np.array(odd, object))

    with replaced(path, stream.getvalue()):
        converted(calvin, tmp_path)


def test_a_zip_bomb_is_refused(tmp_path):
    deflate = zlib.compressobj(9, wbits=-15)
    block = deflate.compress(bytes(2**22)) + deflate.flush(zlib.Z_FULL_FLUSH)
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as archive:
        archive.writestr("training/ep_start_end_ids.npy", block * 500)
    data = (tmp_path / "bomb.zip").read_bytes()
    (tmp_path / "bomb.zip").write_bytes(data[:8] + b"\x08" + data[9:])  # Now it says that it is deflated.
    archive = Archive.open(locate(tmp_path / "bomb.zip"))

    assert "it has over" in str(answer(archive.load, "training/ep_start_end_ids.npy"))
    with limits(), pytest.raises(ValueError, match="the zip gives it"):
        read_arrays(Member("frame", str(tmp_path / "bomb.zip"), (0, 2**62)), ["actions"])


@fuzz
@given(tree_edits)
def test_odd_lerobot_info(lerobot, tmp_path, edits):
    with edited_json(lerobot / "meta/info.json", edits):
        converted(lerobot, tmp_path)


@fuzz
@given(st.sampled_from(["episodes", "tasks"]), tree_edits | byte_edits)
def test_odd_lerobot_tables(lerobot, tmp_path, name, edits):
    (path,) = [*lerobot.glob(f"meta/{name}.*"), *lerobot.glob(f"meta/{name}/*/*")]
    data = edit_bytes(path.read_bytes(), edits) if len(edits[0]) == 3 else _edited_rows(path, edits)

    with replaced(path, data):
        converted(lerobot, tmp_path)


def _edited_rows(path, edits):
    if path.suffix == ".jsonl":
        rows = edit_tree([json.loads(line) for line in path.read_bytes().splitlines()], edits)
        return "\n".join(map(json.dumps, rows if isinstance(rows, list) else [rows])).encode()
    stream = io.BytesIO()
    try:  # One row, so that a column may take any type.
        pq.write_table(pa.Table.from_pylist([edit_tree(pq.read_table(path).to_pylist()[0], edits)]), stream)
    except (pa.ArrowException, AttributeError, OverflowError, TypeError, ValueError):
        reject()
    return stream.getvalue()


@pytest.mark.parametrize("name", ["", "é" * 200, "\ud800"], ids=["empty", "long", "surrogate"])
def test_a_name_that_no_file_can_have_is_refused(lerobot, tmp_path, name):
    path = lerobot / "meta/info.json"

    with replaced(path, json.dumps(json.loads(path.read_bytes()) | {"data_path": name}).encode()):
        assert "not a possible name" in str(converted(lerobot, tmp_path))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_is_unpickled_as_it_was(protocol):
    loaded = load_pickle(pickle.dumps(PLAIN, protocol), "plain.pk")

    np.testing.assert_equal(loaded, PLAIN)
    assert list(map(type, loaded["scalars"])) == list(map(type, PLAIN["scalars"]))


@fuzz
@given(st.integers(2, 5), byte_edits)
def test_a_damaged_pickle(protocol, edits):
    with limits():
        repr(answer(load_pickle, edit_bytes(pickle.dumps(PLAIN, protocol), edits), "plain.pk"))


class Reduced:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def array_with(*state):
    return pickle.dumps(Reduced(*np.empty(0).__reduce__()[:2], (1, *state)), 3)


def doubled(kind, times):
    value = kind()
    for _ in range(times):
        value = kind([value, value])
    return pickle.dumps(value, 3)


HOSTILE_PICKLES = {
    "a list shorter than its shape": array_with((10**6,), np.dtype(object), False, [1]),
    "bytes as pointers": array_with(
        (1,), Reduced(np.dtype, ("O8", False, True), (3, "|", None, None, None, -1, -1, 0)), False, b"A" * 8
    ),
    "a huge scalar": pickle.dumps(Reduced(np.int8(0).__reduce__()[0], (np.dtype("V2000000000"),)), 3),
    "a huge bytearray": b"\x80\x05\x96" + struct.pack("<Q", 2**33),
    "a huge memo": b"\x80\x03Nr\xff\xff\xff\x7f",
    "a deep key": b"\x80\x03})" + b"\x85" * 300_000 + b"Ns.",
    "an endless key": b"\x80\x03}" + doubled(tuple, 60)[2:-1] + b"Ns.",
    "an endless list": doubled(list, 60),
    "a changed function": b"\x80\x03cnumpy\nndarray\n}X\x01\0\0\0aNsb.",
}


@pytest.mark.parametrize("name", HOSTILE_PICKLES)
def test_a_pickle_cannot_crash_hang_or_fill_the_process(name):
    assert isinstance(answer(load_pickle, HOSTILE_PICKLES[name], "hostile.pk"), InputError)
