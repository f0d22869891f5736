"""`dtp demo`: the ordinary commands, one after another."""

import shlex
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path


def demo(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("--out", type=Path, default="demo", metavar="DIR", help="default: demo")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="the training seed (default: 0)")
    parser.add_argument(
        "--config", action="append", default=[], metavar="NAME|FILE", help="overlays on the demo preset"
    )
    parser.add_argument("--demonstrations", type=int, default=2000, metavar="N", help="default: 2000")
    parser.add_argument("--episodes", type=int, default=200, metavar="N", help="to evaluate (default: 200)")
    options = parser.parse_args(arguments)
    from dtp.cli.main import main
    from dtp.configs import find_config
    from dtp.evaluation.results import load_results
    from dtp.inspection.montage import write_montage

    out, began = options.out.expanduser(), time.monotonic()
    configs = [word for config in ["demo", *options.config] if find_config(config) for word in ("--config", config)]
    run = ["--data.root", out / "shards", "--trainer.default_root_dir", out / "run", "--seed_everything", options.seed]
    for command in [
        ["collect", "tabletop", "--out", out / "shards", "--episodes", options.demonstrations],
        ["fit", *configs, *run],
        ["export", out / "run", "--out", out / "policy"],
        ["eval", "tabletop", "--policy", out / "policy", "--out", out / "results", "--episodes", options.episodes],
        ["report", out / "results", "--out", out / "report.html"],
    ]:
        words = [str(word) for word in command]
        print(f"\n$ dtp {shlex.join(words)}", flush=True)
        main(words)
    results = load_results(out / "results")
    write_montage(results, [outcome["episode"] for outcome in results.episodes[:3]], out / "episodes.gif")
    print(f"\nDone in {time.monotonic() - began:.0f} s. Open {out / 'report.html'} or {out / 'episodes.gif'}.")
