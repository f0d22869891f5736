"""`dtp report`: results as one self-contained HTML page."""

import base64
import itertools
import logging
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from datamodules.errors import InputError
from datamodules.executor import Executor
from datamodules.folder import differences
from datamodules.storage import Location, locate_on_disk, write_bytes
from dtp.evaluation.results import Results, load_results
from dtp.inspection.clips import clip

log = logging.getLogger(__name__)

FAILURES_SHOWN = 9
SUCCESSES_SHOWN = 3


def report(*locations: Location, out: Location, trust: bool = False, workers: int | None = None) -> None:
    """Clips are rendered by replaying, so the benchmark's simulator must be installed."""
    path = locate_on_disk(out, "A report")
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page, so its name must end in .html, got {out}.")
    everything = [load_results(location, trust=trust) for location in locations]
    names = sorted({results.settings["benchmark"]["name"] for results in everything})
    if len(names) != 1:
        raise InputError(f"A report takes the results of one benchmark, got: {', '.join(names) or 'none'}.")

    shown = [
        {False: _varied(results, False, FAILURES_SHOWN), True: _varied(results, True, SUCCESSES_SHOWN)}
        for results in everything
    ]
    work = [
        (n, everything[n], outcome["episode"])
        for n, groups in enumerate(shown)
        for group in groups.values()
        for outcome in group
    ]
    clips = dict(Executor(workers=workers).map(_render, work))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = "{:.1%}".format
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    tasks = sorted({task for results in everything for task in results.task_scores})
    starts = [{key: results.settings[key] for key in ("benchmark", "seed")} for results in everything]
    unlike = sorted({line.partition(":")[0] for other in starts[1:] for line in differences(starts[0], other)})
    page = template.render(
        benchmark=names[0], everything=everything, shown=shown, clips=clips, tasks=tasks, unlike=unlike
    )
    write_bytes(path, page.encode())
    log.info("Wrote %s", path)


def _varied(results: Results, success: bool, count: int) -> Sequence[dict[str, Any]]:
    """The first episodes with this outcome, taking the tasks in turn."""
    by_task: dict[str, list[dict[str, Any]]] = {}
    for outcome in results.episodes:
        if outcome["success"] == success:
            by_task.setdefault(outcome["tasks"][-1]["name"], []).append(outcome)
    return [outcome for turn in itertools.zip_longest(*by_task.values()) for outcome in turn if outcome][:count]


def _render(work: tuple[int, Results, int]) -> tuple[tuple[int, int], str]:
    number, results, episode = work
    return (number, episode), base64.b64encode(clip(results, episode)).decode()
