"""`evaluate` beside a plain loop that renders and calls the same policy one step at a time."""

import argparse
import functools
import tempfile

import dtp
from benchmarks.common import median_seconds, print_table
from dtp.evaluation.play import noise_seed
from dtp.evaluation.tabletop import Tabletop


def plain_loop(policy: dtp.Policy, episodes: int) -> None:
    simulator, window = Tabletop().simulator(), policy.window
    for episode in range(episodes):
        (task,) = simulator.reset(0, episode)
        policy.reset(noise_seed(0, episode))
        for _ in range(task.max_steps):
            images = {camera: simulator.render(camera, window.image_size) for camera in window.cameras}
            if simulator.step(policy.act(images, task.instruction, simulator.robot_state())):
                break


def runner(policy: dtp.Policy, episodes: int, workers: int | None = None) -> None:
    with tempfile.TemporaryDirectory() as out:
        dtp.evaluate("tabletop", policy, out, episodes=episodes, workers=workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="demo/policy")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    policy = dtp.Policy.load(options.policy)
    calls = {
        "plain loop": functools.partial(plain_loop, policy, options.episodes),
        "evaluate, one worker": functools.partial(runner, policy, options.episodes, workers=1),
        "evaluate": functools.partial(runner, policy, options.episodes),
    }
    plain_loop(policy, 1)
    times = median_seconds(calls, options.repeats, warmup=0)
    rows = [[name, time, f"{times['plain loop'] / time:.2f}x"] for name, time in times.items()]
    print_table([f"{options.episodes} episodes", "seconds", "speed"], rows, policy.device.type)


if __name__ == "__main__":
    main()
