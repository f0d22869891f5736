"""Ctrl-C, a simulator that hangs, and what a kill can leave between two particular writes."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

import dtp
from datamodules import InputError, convert
from datamodules.executor import Executor
from datamodules.folder import FolderKind
from datamodules.storage import atomic_path
from dtp.cli.main import main
from dtp.policy.folders import LAST
from dtp.training.checkpoints import Preemption
from dtp.training.loggers import run_loggers
from tests.conftest import fit, wait_for
from tests.faults.benchmarks import Counting, Hanging
from tests.faults.commands import make_command, outcome
from tests.generated import write_bridge

NOTES = FolderKind(name="notes", version=1, command="write notes", files=("*.txt",), work="*.txt")


@pytest.mark.parametrize("name", ["fit", pytest.param("rl-fit", marks=pytest.mark.slow)])
def test_ctrl_c_saves_the_step_and_says_so(name, tmp_path, request):
    command = make_command(name, tmp_path, request.getfixturevalue)
    rarely = ["--checkpoints.every=100", "--data.workers=1"] if name == "fit" else ["--checkpoint_every=100"]
    command = replace(command, words=[*command.words, *rarely])

    ending = command.start(tmp_path / "run", at="metrics.csv", send=signal.SIGINT).wait()

    assert (ending.code, "Traceback" in ending.output) == (130, False), ending.output
    assert f"at step {outcome(tmp_path / 'run')[LAST]['global_step']}. The same command continues" in ending.output


@pytest.mark.slow
def test_a_loaders_death_is_not_taken_for_an_outage(tmp_path, request):
    command = make_command("fit", tmp_path, request.getfixturevalue)
    command = replace(command, words=[*command.words, "--data.workers=1"])
    attempt = command.start(tmp_path / "run", at="metrics.csv", send=signal.SIGSTOP)
    attempt.wait_until_stopped()
    workers = psutil.Process(attempt.pid).children()
    for worker in workers:
        worker.kill()
    wait_for(lambda: all(worker.status() == psutil.STATUS_ZOMBIE and worker.num_threads() == 1 for worker in workers))
    attempt.resume()

    assert "fewer --data.workers" in attempt.wait().output.splitlines()[-1]


def test_a_second_ctrl_c_does_not_wait():
    preemption = Preemption()
    preemption._note(signal.SIGINT, None)

    with pytest.raises(KeyboardInterrupt):
        preemption._note(signal.SIGINT, None)


@pytest.mark.slow
def test_ctrl_c_ends_the_simulators_without_a_traceback(tmp_path, request):
    command = make_command("eval", tmp_path, request.getfixturevalue)
    command = replace(command, words=[*command.words, "--workers=2"])

    ending = command.start(tmp_path / "out", at="000002.npz", send=signal.SIGINT).wait()

    assert (ending.code, "Traceback" in ending.output) == (130, False), ending.output


@pytest.mark.slow
def test_a_pools_workers_leave_ctrl_c_to_their_parent():
    assert set(Executor(workers=2).map(signal.getsignal, [signal.SIGINT] * 2)) == {signal.SIG_IGN}


def test_one_hang_is_repeated_and_a_long_episode_is_no_hang(tmp_path, caplog):
    options = {"episodes": 3, "workers": 1}

    results = dtp.evaluate(Hanging(str(tmp_path), 1), "scripted", tmp_path / "a", **options)

    assert results.episodes == dtp.evaluate(Counting(), "scripted", tmp_path / "b", **options).episodes
    assert caplog.text.count("it hung") == 1


@pytest.mark.slow
def test_a_second_hang_stops_the_evaluation_and_shows_where(tmp_path, capfd):
    with pytest.raises(InputError, match=r"twice in episode 1.*it hung, with no progress for 2 s"):
        dtp.evaluate(Hanging(str(tmp_path), 2), "scripted", tmp_path / "a", episodes=3, workers=1)

    assert 'benchmarks.py", line' in capfd.readouterr().err
    assert len(dtp.load_results(tmp_path / "a").episodes) == 1


def test_a_kill_before_the_only_checkpoints_link_is_made_good(shards, run, tmp_path):
    shutil.copytree(run, tmp_path / "run", symlinks=True)
    (tmp_path / "run" / LAST).unlink()

    assert (fit(shards, tmp_path / "run") / LAST).resolve().name == "step-00000008.ckpt"


def test_a_run_that_starts_again_forgets_its_row_of_step_0(tmp_path):
    for rate in (0.25, 0.5):
        run_loggers(tmp_path, 0)[0].log_metrics({"eval/success_rate": rate}, 0)

    assert (tmp_path / "metrics.csv").read_text().split() == ["step,eval/success_rate", "0,0.5"]


def test_a_task_of_an_array_clears_its_own_leftovers_only(tmp_path):
    source, out = write_bridge(tmp_path / "rlds", files=2), tmp_path / "out"
    convert(source, out, task=(2, 3), workers=1)
    for shard in ("train-00000", "train-00001"):
        (out / f".{shard}.tar.01234567.unfinished").touch()

    convert(source, out, task=(0, 3), workers=1)

    assert [path.name[:12] for path in out.glob(".*.unfinished")] == [".train-00001"]


def test_a_second_repair_does_not_call_a_folder_with_a_lost_shard_intact(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    (copy / "train-00001.tar").write_bytes(b"")

    for message in ("now marked unfinished", "is unfinished"):
        with pytest.raises(InputError, match=message):
            main(["verify", str(copy), "--repair", "--workers=1"])


def claim(folder):
    with NOTES.claim(folder, {}):
        pass


def test_a_claim_keeps_out_another_thread(tmp_path):
    with NOTES.claim(tmp_path, {}), ThreadPoolExecutor() as threads, pytest.raises(InputError, match="Another job"):
        threads.submit(claim, tmp_path).result()


def test_a_claim_leaves_alone_a_job_in_a_folder_inside(tmp_path):
    claim(tmp_path)

    with NOTES.claim(tmp_path / "inner", {}), atomic_path(tmp_path / "inner" / "a.txt") as temporary:
        temporary.write_text("mine")
        claim(tmp_path)

    assert (tmp_path / "inner" / "a.txt").read_text() == "mine"
