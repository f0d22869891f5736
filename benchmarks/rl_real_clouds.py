"""A trained agent's success with the simulator's clouds and flow, and with the real-robot procedure in their place.

That gets three noisy depth images and a goal cloud from such images, and stops when it claims success. The simulator's
true flow judges both, on the same episodes.
"""

import argparse
import dataclasses
import tempfile

import numpy as np

from benchmarks.common import print_table
from rl_finetune import PokingPolicy, evaluate, export, load_run
from rl_finetune.clouds import SUCCESS_DISTANCE
from rl_finetune.envs.bin import BinEnv
from rl_finetune.envs.body import goal_flow, transform
from rl_finetune.envs.cameras import CAMERAS, see_object
from rl_finetune.envs.simulator import Simulator
from rl_finetune.playing import episode_seed
from rl_finetune.real.perception import DepthImage


def look(simulator: Simulator, noise: float, random: np.random.Generator) -> list[DepthImage]:
    images = [camera.depth_image(simulator) for camera in CAMERAS]
    return [dataclasses.replace(each, depth=random.normal(np.asarray(each.depth), noise)) for each in images]


def play(policy: PokingPolicy, env: BinEnv, episode: int, noise: float) -> tuple[bool, bool]:
    """Whether the object reached its goal, and whether the policy wrongly said so."""
    env.reset(seed=episode_seed(0, episode))
    simulator, posed, random = env.simulator, env.branch().simulator, np.random.default_rng(episode)
    posed.place(env.goal)
    posed.settle(0.1)
    goal = policy.object_cloud(look(posed, noise, random))
    for _ in range(env.episode_steps):
        decision = policy.act(look(simulator, noise, random), goal)
        if not decision.success:
            simulator.poke(decision.contact, decision.normal, decision.motion)
        points, _ = see_object(simulator, env.config.object_points) or (
            transform(simulator.vertices, simulator.pose),
            None,
        )
        is_there = np.linalg.norm(goal_flow(points, simulator.pose, env.goal), axis=1).mean() < SUCCESS_DISTANCE
        if is_there or decision.success:
            return bool(is_there), not is_there
    return False, False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--noise", type=float, default=0.002, help="metres")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        ideal = evaluate(options.run, f"{scratch}/results", episodes=options.episodes)["success_rate"]
        export(options.run, f"{scratch}/agent")
        policy, env = PokingPolicy.load(f"{scratch}/agent"), load_run(options.run).task().make()
    assert isinstance(env, BinEnv)
    real, false = np.mean([play(policy, env, episode, options.noise) for episode in range(options.episodes)], 0)
    rows = [
        ["the simulator's truth", f"{ideal:.0%}", ""],
        ["depth images and registration", f"{real:.0%}", f"{false:.0%}"],
    ]
    print_table([f"{options.episodes} episodes", "success", "stopped too early"], rows)


if __name__ == "__main__":
    main()
