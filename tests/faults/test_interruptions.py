"""Kills, a full disk and a second job, under every long command: the folder ends as an undisturbed one does."""

import random
import shutil
import signal
import subprocess
import time
from typing import NamedTuple

import pytest

from datamodules.folder import read_manifest
from datamodules.storage import locate
from tests.faults.commands import Command, make_command, outcome

KILLS = 20
SAMPLED = ["convert-rlds"]
OTHERS = ["convert-calvin", "convert-lerobot", "collect", "repair", "fit", "export", "eval", "report"]
OTHERS += ["rl-collect", "rl-pretrain", "rl-fit", "rl-fine-tune", "rl-eval"]


class Case(NamedTuple):
    command: Command
    folder: object
    expected: dict
    writes: int
    seconds: float

    def check(self):
        found = outcome(self.folder)
        assert sorted(found) == sorted(self.expected)
        for name in found:
            assert found[name] == self.expected[name], name

    def finished_work(self):
        paths = self.folder.glob(self.command.finished_work) if self.command.finished_work else []
        return {(path, path.stat().st_mtime_ns) for path in paths}


@pytest.fixture(scope="module", params=[*SAMPLED, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def undisturbed(request, tmp_path_factory):
    scratch = tmp_path_factory.mktemp(request.param)
    command, folder = make_command(request.param, scratch, request.getfixturevalue), scratch / "disk" / "my résumé [1]"
    folder.parent.mkdir()
    began = time.monotonic()
    writes = command.complete(folder).writes
    return Case(command, folder, outcome(folder), writes, time.monotonic() - began)


@pytest.fixture
def case(undisturbed):
    shutil.rmtree(undisturbed.folder, ignore_errors=True)
    return undisturbed


@pytest.mark.parametrize("kills", [3, pytest.param(KILLS, marks=pytest.mark.slow)])
def test_kills_lose_nothing(case, kills):
    """Half fall exactly between two writes, and half some time after one. A folder that gets finished starts anew."""
    moments, kept = random.Random(0), set()
    while kills:
        delay = kills % 2 * moments.uniform(0, case.seconds / case.writes) * moments.random()
        ending = case.command.start(case.folder, at=moments.randint(1, case.writes), delay=delay).wait()
        assert ending.code in (0, -signal.SIGKILL), ending.output
        assert kept <= (kept := case.finished_work())
        if ending.code:
            kills -= 1
        else:
            case.check()
            shutil.rmtree(case.folder)
            kept = set()
    case.command.complete(case.folder)
    case.check()


def fill_until_it_fits(case, start):
    """Gives the command more room each time, so that it runs out at another place."""
    room, refusals, kept = 0, 0, set()
    while (ending := start(room).wait()).code:
        assert ending.code == 1, ending.output
        assert "make room" in ending.output.splitlines()[-1], ending.output
        assert "Traceback" not in ending.output, ending.output
        assert kept <= (kept := case.finished_work())
        room, refusals = 2 * room + 100, refusals + 1
    assert refusals
    case.check()


def test_a_limit_on_a_files_size_is_named_and_loses_nothing(case):
    fill_until_it_fits(case, lambda room: case.command.start(case.folder, file_limit=room * room // 100))


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_nothing(case):
    disk = case.folder.parent
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")

    def start(room):
        size = shutil.disk_usage(disk).used + (room > 0) * 4096 + 20 * room
        subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
        return case.command.start(case.folder)

    try:
        (disk / "other data").write_bytes(b"-")
        case.command.prepare(case.folder)
        fill_until_it_fits(case, start)
    finally:
        subprocess.run(["umount", disk], check=True)


def test_a_second_job_is_refused_and_does_no_harm(case):
    first = case.command.start(case.folder, at=case.writes // 2 + 1, send=signal.SIGSTOP)
    first.wait_until_stopped()
    second = case.command.start(case.folder).wait()
    first.resume()

    assert first.wait().code == 0
    if case.command.words[1] == "report":  # It only adds whole files, so two may run.
        assert second.code == 0
    else:
        assert (second.code, "Another job is writing" in second.output) == (1, True), second.output
    case.check()


@pytest.mark.slow
def test_of_two_jobs_started_together_at_least_one_finishes(case):
    endings = [attempt.wait() for attempt in [case.command.start(case.folder), case.command.start(case.folder)]]

    assert all(ending.code == 0 or "Another job is writing" in ending.output for ending in endings), endings
    assert read_manifest(locate(case.folder)).complete
    case.check()
