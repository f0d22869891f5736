"""`dtp-rl eval`: scores a run, into a results folder that can be continued."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from datamodules.errors import InputError, require_at_least
from datamodules.folder import FolderKind
from datamodules.storage import Location, locate_on_disk, write_bytes
from datamodules.text import progress, table
from rl_finetune.envs.task import Outcome
from rl_finetune.machine import choose_device, share_cores
from rl_finetune.playing import BATCH, play, summarise
from rl_finetune.runs import load_run

log = logging.getLogger(__name__)

RL_RESULTS = FolderKind(
    name="reinforcement-results",
    version=1,
    command="dtp-rl eval",
    files=("episodes.jsonl", "summary.json"),
    work="episodes.jsonl",
)


def evaluate(
    run: Location,
    out: Location,
    *,
    episodes: int = 100,
    seed: int = 0,
    objects: Location | None = None,
    split: str | None = None,
    object: str | None = None,
    workers: int | None = None,
    device: str = "auto",
    trust: bool = False,
) -> dict[str, Any]:
    """Returns what `summary.json` holds. The objects are the run's, unless others are named."""
    require_at_least(1, episodes=episodes)
    require_at_least(0, seed=seed)
    trained, path, where = load_run(run, trust=trust), locate_on_disk(out, "Results"), choose_device(device)
    task = trained.task(objects, split=split, object=object)
    agent = trained.agent(task).to(where)
    settings = {
        "algorithm": trained.settings.algorithm,
        "step": trained.step,
        "weights": trained.digest,
        "task": dataclasses.asdict(task.config),
        "objects": task.digests,
        "seed": seed,
        "batch_size": BATCH,
    }
    with RL_RESULTS.claim(path, settings) as folder, share_cores(where, workers) as threads:
        outcomes = _read_outcomes(path / "episodes.jsonl")
        if len(outcomes) > episodes:
            raise InputError(
                f"{path} already holds {len(outcomes)} episodes. Ask for that many, or use another folder."
            )
        if len(outcomes) < episodes:
            folder.update(complete=False)
            del outcomes[len(outcomes) // BATCH * BATCH :]  # A part of a batch rounds differently from the whole.
        with progress(None, "Evaluating", episodes, unit="episode", done=len(outcomes)) as bar:
            for batch in play(agent, task, seed, range(len(outcomes), episodes), threads):
                outcomes += batch
                lines = (json.dumps({"episode": number} | each._asdict()) for number, each in enumerate(outcomes))
                write_bytes(path / "episodes.jsonl", "".join(f"{line}\n" for line in lines).encode())
                bar.update(len(batch))
        by_object = {
            name: summarise(own) for name in task.digests if (own := [o for o in outcomes if o.object == name])
        }
        how = folder.manifest.settings | {"episodes": episodes, "run": str(trained.path), "device": where.type}
        summary = summarise(outcomes) | {"by_object": by_object} | how
        write_bytes(path / "summary.json", json.dumps(summary, indent=1).encode() + b"\n")
        folder.update(complete=True)
    log.info("%s\n%s", path, _as_table(summary))
    return summary


def _read_outcomes(path: Path) -> list[Outcome]:
    try:
        lines = [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
        return [Outcome(*(line[field] for field in Outcome._fields)) for line in lines]
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} is damaged. Delete it, and the same `dtp-rl eval` plays its episodes again."
        ) from None


def _as_table(summary: dict[str, Any]) -> str:
    rows = []
    for name, score in [*(summary["by_object"].items() if len(summary["by_object"]) > 1 else []), ("all", summary)]:
        rows.append([name, score["mean_return"], score["mean_steps"], score["diverged"]])
        if "success_rate" in score:
            rows[-1] += [f"{score['success_rate']:.1%}", "{:.1%} to {:.1%}".format(*score["interval"])]
    return table(["episodes", "return", "steps", "diverged", "success", "95% interval"][: len(rows[0])], rows)
