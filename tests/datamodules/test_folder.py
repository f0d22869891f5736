import json

import pytest

from datamodules import InputError
from datamodules.folder import MANIFEST, FolderKind
from datamodules.storage import atomic_write

NOTES = FolderKind(name="notes", version=1, command="write notes", files=("*.txt",), work="*.txt")


def test_settings_may_change_only_until_there_is_work(tmp_path):
    for size in (1, 2):
        with NOTES.claim(tmp_path, {"page": {"size": size}}):
            pass
    (tmp_path / "a.txt").touch()

    with pytest.raises(InputError, match=r"page\.size: was 2, now 3"), NOTES.claim(tmp_path, {"page": {"size": 3}}):
        pass


def test_someone_elses_files_and_other_kinds_of_folder_are_left_alone(tmp_path, shards):
    (tmp_path / "thesis.txt").write_text("mine")

    with pytest.raises(InputError, match=r"already holds thesis\.txt"), NOTES.claim(tmp_path, {}):
        pass
    with pytest.raises(InputError, match="is a shards folder"), NOTES.claim(shards, {}):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_newer_format_and_a_folder_one_level_off_are_explained(tmp_path):
    with NOTES.claim(tmp_path / "notes", {}) as folder:
        folder.update(complete=True)
    manifest = tmp_path / "notes" / MANIFEST

    for near in (tmp_path, tmp_path / "notes" / "inner"):
        with pytest.raises(InputError, match=f"Did you mean {tmp_path}/notes"):
            NOTES.open(near)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade dtp"):
        NOTES.open(tmp_path / "notes")


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    (tmp_path / "file").write_text("old")

    with pytest.raises(ZeroDivisionError), atomic_write(tmp_path / "file") as stream:
        stream.write(b"x" * (1 // 0))

    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}
