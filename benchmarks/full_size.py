"""The training shortcuts on the published network, on one GPU: python -m benchmarks.full_size --out DIR

`oxe` learns the tabletop with and without the `paper` overlay, for the same number of steps.
"""

import argparse
import gc
from pathlib import Path

import torch

import dtp
from benchmarks.ablations import EPISODES, learning_curve, speed_ups
from benchmarks.common import print_table

ARMS = {"paper": ("paper",), "shortcuts": ()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--text", help="instead of the pretrained CLIP: another one, or null for random weights")
    options = parser.parse_args()
    out, rows = options.out, []
    dtp.collect("tabletop", out / "shards", episodes=1600, cameras=["primary"], image_size=224)
    overrides = {"data.root": out / "shards", "data.batch_size": 64, "data.window.horizon": 4}
    overrides |= {"trainer.max_steps": options.steps, "trainer.val_check_interval": 100, "checkpoints.every": 10**6}
    overrides |= {"model.optimizer": {"lr": 2e-4, "warmup_steps": 100, "decay_steps": options.steps}}
    overrides |= {"model.augmentation.enabled": False, "trainer.gradient_clip_val": 1.0}
    overrides |= {"model.network.text.pretrained": options.text} if options.text else {}
    for name, overlays in ARMS.items():
        run = dtp.fit("oxe", *overlays, overrides=overrides | {"trainer.default_root_dir": out / name})
        score = dtp.evaluate("tabletop", run, out / f"{name}-results", episodes=EPISODES, compile=False).score
        last, (low, high) = learning_curve(run).iloc[-1], score.interval
        rows.append([name, 1000 * last.step_seconds, last.error, f"{score.rate:.1%} ({low:.1%} to {high:.1%})"])
        gc.collect()
        torch.cuda.empty_cache()
    print_table(["", "ms a step", "last validation error", "success"], rows, "cuda")
    (sooner,) = speed_ups([out / "paper"], [out / "shortcuts"])
    print(f"The shortcuts reach the lowest error that both reach {sooner:.2f} times sooner.")
    print(dtp.compare(out / "paper-results", out / "shortcuts-results").headline)


if __name__ == "__main__":
    main()
