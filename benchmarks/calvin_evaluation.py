"""`dtp eval calvin` beside CALVIN's own rollout function: the same outcomes, and the steps a second.

Needs CALVIN_ROOT, and results of a policy with world-frame actions.
"""

import argparse
import functools
import tempfile
import time
from typing import Any

import cloudpickle
import numpy as np

import dtp
from benchmarks.common import print_table
from datamodules.sources.calvin.actions import CAMERAS, UNIT
from dtp.evaluation.calvin import Calvin
from dtp.evaluation.child import Child
from dtp.evaluation.play import noise_seed
from dtp.evaluation.results import Results
from tests.evaluation.official_calvin import OfficialLoop


def relative(action: np.ndarray) -> np.ndarray:
    return np.append(action[:6] / UNIT, 1.0 if action[6] > 0.5 else -1.0)


class Model:
    """A dtp policy behind CALVIN's model interface."""

    def __init__(self, source: str, execute: int) -> None:
        self.policy, self.chain, self.task, self.steps = dtp.Policy.load(source, execute=execute), 0, -1, 0

    def reset(self) -> None:
        self.task += 1
        self.policy.reset(noise_seed(0, self.chain, self.task))

    def step(self, observation: dict[str, Any], instruction: str) -> np.ndarray:
        self.steps += 1
        images = {role: observation["rgb_obs"][f"rgb_{name}"] for role, name in CAMERAS.items()}
        return relative(self.policy.act(images, instruction, observation["robot_obs"]))


def agreement(results: Results, official: Child, chains: int) -> None:
    same_outcome = same_state = 0
    for outcome, solved in list(zip(results.episodes, results.chain_score.solved, strict=True))[:chains]:
        rollout = results.rollout(outcome["episode"])
        theirs, left, last = official.call("replay", rollout.episode, list(map(relative, rollout.actions)))
        same_outcome += (theirs, left) == (solved, 0)
        same_state += np.array_equal(last, rollout.states[-1, :39])
    print_table(
        ["chains", "same outcome and length", "same last state, bit for bit"], [[chains, same_outcome, same_state]]
    )


def speed(source: str, official: Child, execute: int, their_chains: int, our_chains: int) -> None:
    seconds, steps = official.call("time", cloudpickle.dumps(lambda: Model(source, execute)), range(their_chains))
    rates = {"CALVIN's loop, after its start-up": steps / seconds}
    policy = dtp.Policy.load(source, execute=execute)
    ways = [("one worker", 1, 1), ("two workers", 2, 1), ("two workers, batches of 2", 2, 2)]
    for name, workers, batch_size in ways if execute == 1 else ways[:2]:  # The policy weighs most at 1.
        with tempfile.TemporaryDirectory() as out:
            start = time.perf_counter()
            chains = our_chains * workers // 2
            results = dtp.evaluate("calvin", policy, out, episodes=chains, workers=workers, batch_size=batch_size)
            rates[name] = sum(outcome["steps"] for outcome in results.episodes) / (time.perf_counter() - start)
    rows = [[name, rate, f"{rate * seconds / steps:.1f}x"] for name, rate in rates.items()]
    print_table([f"{execute} of each chunk's actions", "steps/s", "speed"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["agreement", "speed"])
    parser.add_argument("results")
    options = parser.parse_args()
    results, official = dtp.load_results(options.results), Child(functools.partial(OfficialLoop, Calvin().checkout))
    if options.what == "agreement":
        agreement(results, official, min(50, len(results.episodes)))
    else:
        speed(results.details["source"], official, 10, 1, 8)
        speed(results.details["source"], official, 1, 1, 2)


if __name__ == "__main__":
    main()
