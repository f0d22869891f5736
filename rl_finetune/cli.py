"""The `dtp-rl` command. Each subcommand imports what it needs only when it runs."""

import shlex
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from dtp.cli.shell import Commands, dispatch, run_in_shell
from rl_finetune.extra import require_extra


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


def collect(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.epilog = (
        "Without --run, the planner plays the task of --config. Options of `dtp-rl fit`, such as --objects, apply."
    )
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--run", metavar="RUN", help="record this trained run instead of the planner")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="default: 100")
    parser.add_argument("--tries", type=int, default=6, metavar="N", help="pokes that the planner tries (default: 6)")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="decides the episodes (default: 0)")
    parser.add_argument("--workers", type=int, metavar="N", help="threads (default: one for each core)")
    options, others = parser.parse_known_args(arguments)
    if bool(run := vars(options).pop("run")) == bool(others):
        parser.error("give either --config NAME, for the planner, or --run RUN")
    from rl_finetune import collect

    collect(run or others, **vars(options))


def pretrain(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    require_extra()
    from rl_finetune.training import Job

    Job(arguments, pretraining=True).fit()


def export(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", required=True, metavar="AGENT")
    options = parser.parse_args(arguments)
    from rl_finetune import export

    export(**vars(options))
    print(f"Exported {options.run} to {options.out}")


def sweep(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.epilog, parser.allow_abbrev = "Any other option goes to every `dtp-rl fit`, such as --objects.", False
    parser.add_argument("plan", metavar="NAME|FILE", help="algorithms, denoising-steps, small, or a file like them")
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--tasks", nargs="+", metavar="NAME|FILE", help="in place of the plan's")
    parser.add_argument("--algorithms", nargs="+", metavar="NAME", help="in place of the plan's")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="S", help="default: 0 1 2")
    parser.add_argument(
        "--episodes", type=int, default=100, metavar="N", help="of each final evaluation (default: 100)"
    )
    parser.add_argument("--dry-run", action="store_true", help="only estimate the time and the disk")
    parser.add_argument(
        "--workers", type=int, metavar="N", help="runs at once (default: one for two cores, or one GPU)"
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster instead")
    options, overrides = parser.parse_known_args(arguments)
    require_extra()
    from rl_finetune.sweep import sweep

    sweep(vars(options).pop("plan"), overrides=overrides, **vars(options))


def plot(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("runs", nargs="+", metavar="DIR", help="runs, sweeps, or folders that hold them")
    parser.add_argument("--out", required=True, metavar="FILE", help="a .png, .svg or .pdf")
    options = parser.parse_args(arguments)
    from rl_finetune import plot

    plot(*options.runs, out=options.out)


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
    "collect": (collect, "Record demonstrations, from a planner or from a trained run."),
    "pretrain": (pretrain, "Train an agent on demonstrations alone."),
    "fit": (fit, "Train an agent, or continue training it."),
    "eval": (evaluate, "Score a run."),
    "export": (export, "Write a run as an agent for a real robot."),
    "sweep": (sweep, "Train over tasks, algorithms and seeds."),
    "plot": (plot, "Draw success curves."),
    "preview": (preview, "Check objects, and draw them as they are simulated."),
}


def main(arguments: Sequence[str]) -> None:
    """Runs one command. A user's mistake raises `InputError`."""
    dispatch("dtp-rl", "Train hybrid diffusion actors by reinforcement learning.", COMMANDS, arguments)


def run() -> None:
    run_in_shell(main)
