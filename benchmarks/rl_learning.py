"""How fast the small presets learn: python -m benchmarks.rl_learning PRESET --algorithms NAME ... --out DIR

`sb3-sac` is Stable-Baselines3's SAC with its defaults, for a Gymnasium preset. It plays the same final episodes.
"""

import argparse
import csv
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from benchmarks.common import print_table
from rl_finetune import evaluate, fit
from rl_finetune.config import FitConfig
from rl_finetune.playing import episode_seed

FINAL_SEED = 1
"""Evaluation during training uses seed 0, so the final episodes are new ones."""


def ours(preset: str, algorithm: str, seed: int, out: Path, options: argparse.Namespace) -> list[object]:
    began, overrides = (
        time.perf_counter(),
        {"algorithm": algorithm, "seed_everything": seed, "objects": options.objects},
    )
    run = fit(preset, overrides=overrides | {"trainer.default_root_dir": out / "run"})
    seconds = time.perf_counter() - began
    summary = evaluate(run, out / "results", episodes=options.episodes, seed=FINAL_SEED)
    score = "success_rate" if "success_rate" in summary else "mean_return"
    with (run / "metrics.csv").open() as file:
        curve = [float(row[f"eval/{score}"]) for row in csv.DictReader(file) if row[f"eval/{score}"]]
    return [summary["step"], round(seconds), summary[score], " ".join(f"{value:.4g}" for value in curve)]


def stable_baselines(preset: str, seed: int, episodes: int) -> list[object]:
    from stable_baselines3 import SAC

    config, began = FitConfig(["--config", preset]), time.perf_counter()
    torch.set_num_threads(config.options.threads)
    model = SAC("MlpPolicy", config.settings.task.name, seed=seed, device="cpu").learn(config.trainer.max_steps)
    seconds, returns = time.perf_counter() - began, np.zeros(episodes)
    env: Any = gymnasium.make(config.settings.task.name)
    for episode in range(episodes):
        (observation, _), over = env.reset(seed=episode_seed(FINAL_SEED, episode)), False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(model.predict(observation, deterministic=True)[0])
            returns[episode] += reward
            over = terminated or truncated
    return [config.trainer.max_steps, round(seconds), float(returns.mean()), ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--algorithms", nargs="+", required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--objects")
    parser.add_argument("--out", type=Path, required=True, help="a new folder, or the times will be wrong")
    options = parser.parse_args()
    rows = []
    for seed in options.seeds:
        for name in options.algorithms:
            if name == "sb3-sac":
                figures = stable_baselines(options.preset, seed, options.episodes)
            else:
                figures = ours(options.preset, name, seed, options.out / f"{name}-{seed}", options)
            rows.append([name, seed, *figures])
            print(*rows[-1], flush=True)
    print_table(["algorithm", "seed", "steps", "seconds", "final score", "evaluations on the way"], rows)


if __name__ == "__main__":
    main()
