import io
import shutil

import av
import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import dtp
from datamodules import InputError, read_episodes
from dtp.evaluation.tabletop import Tabletop
from dtp.inspection.internals import attention_maps, denoising_path
from tests.conftest import REPOSITORY
from tests.evaluation.benchmarks import Lottery


def test_the_tables_hold_each_failure_and_each_grasp(results, expert):
    solved = dtp.load_results(expert.path)

    assert results.failures.index.tolist() == [0, 1, 2, 3]
    assert results.causes.failures.sum() == 4
    assert results.failures.evidence.str.endswith(".").all()
    assert solved.causes.empty
    assert solved.grasps.query("task != 'push'").held.tolist() == [True] * 3
    assert solved.grasps.query("held").error_mm.max() < 10


def test_a_bundled_clip_shows_without_a_simulator(results, tmp_path, monkeypatch):
    copy = dtp.load_results(shutil.copytree(results.path, tmp_path / "results"))
    copy.bundle_clips(1, workers=1)
    (bundled,) = copy.varied_failures(1)

    def missing(_):
        raise InputError("No <simulator>.")

    monkeypatch.setattr(Tabletop, "simulator", missing)
    frames = [frame.to_ndarray(format="rgb24") for frame in av.open(io.BytesIO(copy.episode(bundled).video)).decode()]
    dtp.report(copy.path, out=tmp_path / "report.html", workers=1)

    assert "<video" in copy.episode(bundled)._repr_html_()
    assert "No &lt;simulator&gt;." in copy.episode((bundled + 1) % 4)._repr_html_()
    assert (tmp_path / "report.html").read_text().count("<video") == 1
    assert "3 clips are not bundled" in (tmp_path / "report.html").read_text()
    monkeypatch.undo()
    *_, last = results.replay(bundled)
    assert np.abs(frames[-1] - last.picture("primary", 64).astype(int)).mean() < 5


def test_playing_on_unchanged_repeats_the_recording_and_a_change_starts_at_its_step(results):
    episode = results.episode(1)
    moment = episode.at(10)

    np.testing.assert_array_equal(moment.play_on().actions, episode.actions)
    reworded = moment.play_on(instruction="lift the green block")
    assert (reworded.actions != episode.actions).any(1).argmax() == 10
    assert reworded.tasks[0]["instruction"] == f"lift the green block (judged as: {moment.instruction})"
    assert moment.play_on("scripted").success


def test_a_what_if_checks_the_state_and_the_step(results):
    episode = results.episode(0)
    episode.rollout.states[7, 0] += 0.001

    with pytest.raises(InputError, match="leaves the recorded state at step 7"):
        episode.at(7)
    with pytest.raises(InputError, match="has steps 0 to 49"):
        episode.at(50)


def test_the_insides_are_those_of_the_chunk_that_the_policy_gives(results):
    moment = results.episode(2).at(3)
    policy = moment.policy

    path, maps = denoising_path(policy, moment._memory(None, 0)), attention_maps(policy, moment._memory(None, 0))

    assert path.shape == (3, 7, 7)
    normaliser = policy.saved.spec.embodiments["tabletop"].action_normaliser()
    np.testing.assert_allclose(normaliser.unnormalise(path[-1]), moment.chunks(samples=2)[0], atol=1e-5)
    assert {camera: own.shape for camera, own in maps.items()} == {"primary": (8, 8), "wrist": (8, 8)}
    assert sum(own.sum() for own in maps.values()) == pytest.approx(1)


def test_comparing_pairs_the_episodes_and_says_what_was_unlike(results, expert, tmp_path):
    other_starts = dtp.evaluate("tabletop", "scripted", tmp_path / "other", episodes=3, seed=1, workers=1)
    lottery = dtp.evaluate(Lottery(), results.details["source"], tmp_path / "lottery", episodes=1, device="cpu")

    paired, unpaired = dtp.compare(results, expert), dtp.compare(results, other_starts)

    assert (paired.difference, paired.fixed, paired.broken) == (1, [0, 1, 2, 3], [])
    assert paired.headline.startswith("Better: success rate +100.0%")
    assert dtp.compare(results, results.path).unlike == []
    assert unpaired.fixed == []
    assert {"seed: was 0, now 1", "episodes: 4 and 3, of which 3 are in both"} < set(unpaired.unlike)
    with pytest.raises(InputError, match="one benchmark"):
        dtp.compare(results, lottery)


def test_the_worst_windows_are_held_out_and_come_with_their_own_actions(folder):
    (held_out,) = [episode for episode in read_episodes(folder / "shards") if episode.held_out]

    table = dtp.score_windows(folder / "run", folder / "shards").table

    assert sorted(table.step) == list(range(len(held_out)))
    assert table.error.is_monotonic_decreasing
    for row in table.itertuples():
        np.testing.assert_array_equal(row.recorded, held_out.actions[row.step : row.step + 7])
        assert row.predicted.shape == row.recorded.shape


def test_the_notebooks_run_on_the_demos_layout(folder):
    paths = [REPOSITORY / "notebooks" / f"{name}.ipynb" for name in ("failures", "compare", "dataset")]
    notebooks = [nbformat.read(path, 4) for path in paths]
    # One kernel, because each would spend seconds on imports. The names are cleared between notebooks.
    cells = [cell for each in notebooks for cell in [nbformat.v4.new_code_cell("%reset -f"), *each.cells]]
    for number, cell in enumerate(cells):
        cell["id"] = str(number)

    done = NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=200).execute(cwd=str(folder))

    shown = [output.get("data", {}) for cell in done.cells for output in cell.get("outputs", [])]
    assert sum("<video" in data.get("text/html", "") for data in shown) == 4
    assert sum("image/png" in data for data in shown) == 6
