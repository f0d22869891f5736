"""The `dtp-rl` command. Each subcommand imports what it needs only when it runs."""

import shlex
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from dtp.cli.shell import Commands, dispatch, run_in_shell
from rl_finetune import require_extra


def demo(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("--out", type=Path, default="demo-rl", metavar="DIR", help="default: demo-rl")
    parser.add_argument("--algorithm", default="diff-hysac", metavar="NAME", help="default: diff-hysac")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="the training seed (default: 0)")
    parser.add_argument("--config", action="append", metavar="NAME|FILE", help="in place of the preset `simple`")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="to evaluate (default: 100)")
    options = parser.parse_args(arguments)
    out, began = options.out.expanduser(), time.monotonic()
    configs = [word for config in options.config or ["simple"] for word in ("--config", config)]
    run = [
        "--algorithm",
        options.algorithm,
        "--seed_everything",
        options.seed,
        "--trainer.default_root_dir",
        out / "run",
    ]
    for command in (
        ["fit", *configs, *run],
        ["eval", out / "run", "--out", out / "results", "--episodes", options.episodes],
    ):
        words = [str(word) for word in command]
        print(f"\n$ dtp-rl {shlex.join(words)}", flush=True)
        main(words)
    from rl_finetune.pictures import draw_episode
    from rl_finetune.runs import load_run

    trained = load_run(out / "run")
    if trained.settings.task.has_clouds:
        task = trained.task()
        draw_episode(trained.agent(task), task, out / "episode.png")
        print(f"\nAn episode is drawn in {out / 'episode.png'}.")
    print(f"Done in {time.monotonic() - began:.0f} s.")


def fit(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    require_extra()
    from rl_finetune.training import Job

    Job(arguments).fit()


def evaluate(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", required=True, metavar="RESULTS")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="default: 100")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="decides the episodes (default: 0)")
    _add_object_options(parser, "the run's")
    parser.add_argument("--workers", type=int, metavar="N", help="threads for the environments")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--trust", action="store_true", help="let the run's Gymnasium id import a module")
    options = parser.parse_args(arguments)
    from rl_finetune import evaluate

    evaluate(**vars(options))


def preview(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    _add_object_options(parser, "the built-in training shapes")
    parser.add_argument("--out", type=Path, default="objects.png", metavar="FILE", help="default: objects.png")
    options = parser.parse_args(arguments)
    require_extra()
    from rl_finetune.envs.config import TaskConfig
    from rl_finetune.envs.objects import describe_objects, load_objects
    from rl_finetune.pictures import draw_objects

    bodies = load_objects(TaskConfig(object=options.object, split=options.split), options.objects)
    draw_objects(bodies, options.out.expanduser())
    print(f"{describe_objects(bodies)}\nThey are drawn in {options.out}.")


def _add_object_options(parser: ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--objects", metavar="DIR", help=f"HACMan's checkout or a folder of meshes (default: {default})"
    )
    parser.add_argument("--split", metavar="NAME", help="a group of the objects, or `all`")
    parser.add_argument("--object", metavar="NAME", help="one of the objects")


COMMANDS: Commands = {
    "demo": (demo, "From nothing to a trained agent and its score, on a CPU."),
    "fit": (fit, "Train an agent, or continue training it."),
    "eval": (evaluate, "Score a run."),
    "preview": (preview, "Check objects, and draw them as they are simulated."),
}


def main(arguments: Sequence[str]) -> None:
    """Runs one command. A user's mistake raises `InputError`."""
    dispatch("dtp-rl", "Train hybrid diffusion actors by reinforcement learning.", COMMANDS, arguments)


def run() -> None:
    run_in_shell(main)
