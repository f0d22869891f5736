"""Both evaluations and the report, on all cores. dtp's times include starting its simulators."""

import functools
from pathlib import Path

import cloudpickle

import dtp
from benchmarks.calvin_evaluation import Model
from benchmarks.suite import inputs
from benchmarks.suite.case import Case, Timed, Work, checkout
from dtp.evaluation.calvin import Calvin
from dtp.evaluation.child import Child
from dtp.evaluation.play import noise_seed
from dtp.evaluation.tabletop import Tabletop
from dtp.inspection.clips import film
from tests.evaluation.official_calvin import OfficialLoop

REPORT_CLIPS = 6


def evaluating(benchmark: str, folder: Path, episodes: int) -> Work:
    policy = dtp.Policy.load(folder / "policy", "cpu")
    return lambda: dtp.evaluate(benchmark, policy, "results", episodes=episodes)


def tabletop_in_a_loop(folder: Path, episodes: int) -> Work:
    policy, simulator = dtp.Policy.load(folder / "policy", "cpu"), Tabletop().simulator()

    def work() -> Timed:
        for episode in range(min(episodes, 20)):
            (task,) = simulator.reset(0, episode)
            policy.reset(noise_seed(0, episode))
            for _ in range(task.max_steps):
                images = {camera: simulator.render(camera, 48) for camera in policy.window.cameras}
                if simulator.step(policy.act(images, task.instruction, simulator.robot_state())):
                    break
        return Timed(episode + 1)

    return work


def calvin_policy(folder: Path, chains: int) -> None:
    checkout("CALVIN_ROOT")
    inputs.untrained(folder, "calvin", "calvin-small", {"model.network.text.pretrained": None})


def calvins_own_loop(folder: Path, chains: int) -> Work:
    """One chain, after its start-up, and without its tactile camera."""
    official, source = Child(functools.partial(OfficialLoop, Calvin().checkout)), str(folder / "policy")
    return lambda: Timed(1, official.call("time", cloudpickle.dumps(lambda: Model(source, 10)), range(1))[0])


def results(folder: Path, episodes: int) -> None:
    dtp.evaluate(Tabletop(misleading=True), "scripted", folder / "results", episodes=episodes)


def reporting(folder: Path, episodes: int) -> Work:
    return lambda: dtp.report(folder / "results", out="report.html", clips=REPORT_CLIPS)


def filming(folder: Path, episodes: int) -> Work:
    """Only the report's clips, one after the other."""
    study = dtp.load_results(folder / "results")
    shown = map(study.rollout, study.varied_failures(REPORT_CLIPS))
    return lambda: [film(study.replay(each), "primary", 0, len(each.actions)) for each in shown]


CASES = [
    Case(
        "eval tabletop",
        "episodes",
        (20, 200),
        inputs.demo_policy,
        functools.partial(evaluating, "tabletop"),
        "a plain loop",
        tabletop_in_a_loop,
    ),
    Case(
        "eval calvin, 10 actions a chunk",
        "chains",
        (2, 20),
        calvin_policy,
        functools.partial(evaluating, "calvin"),
        "CALVIN's loop",
        calvins_own_loop,
    ),
    Case(
        f"report, {REPORT_CLIPS} clips", "episodes", (30, 300), results, reporting, "its clips, in one process", filming
    ),
]
