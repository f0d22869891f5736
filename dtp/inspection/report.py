"""`dtp report`: results as one self-contained HTML page, or their score table as CSV or LaTeX."""

import base64
import logging
from importlib.resources import files
from typing import Any

import jinja2

from datamodules.errors import InputError, require_at_least
from datamodules.storage import Location, locate_on_disk, write_unclaimed
from datamodules.text import table
from dtp.evaluation.results import Results
from dtp.inspection.clips import FRAMES_PER_SECOND, bundled, last_task_clips, stride
from dtp.inspection.comparison import compare, require_one_benchmark
from dtp.inspection.study import Study, load_results
from dtp.inspection.tables import as_csv, as_latex, as_text, labels

log = logging.getLogger(__name__)

MAX_CLIPS = 120
"""In one page, which keeps it under 25 MB."""
SUCCESSES_SHOWN = 3
_TABLES = {".csv": as_csv, ".tex": as_latex}


def report(
    *locations: Results | Location,
    out: Location,
    clips: int = 24,
    bundle: bool = False,
    trust: bool = False,
    workers: int | None = None,
) -> None:
    """Later results are compared with the first. Clips that are not bundled are rendered by replaying."""
    path = locate_on_disk(out, "A report")
    suffix = path.suffix.lower()
    if suffix not in (".html", ".htm", *_TABLES):
        raise InputError(f"The report's name must end in .html, or in .csv or .tex for the table alone, got {out}.")
    require_at_least(0, clips=clips)
    require_at_least(1, workers=workers)
    everything = [load_results(each.path if isinstance(each, Results) else each, trust=trust) for each in locations]
    require_one_benchmark(list(everything))
    log.info("%s", as_text(everything))
    if suffix in _TABLES:
        text = _TABLES[suffix](everything)
        for results in everything if bundle else ():
            results.bundle_clips(clips, workers=workers)
    else:
        text = _page(everything, min(clips, MAX_CLIPS // len(everything)), bundle, workers)
    write_unclaimed(path, text.encode())
    log.info("Wrote %s", path)


def _page(everything: list[Study], clips: int, bundle: bool, workers: int | None) -> str:
    first, names = everything[0], labels(everything)
    shared = [first.outcomes.index.intersection(results.outcomes.index) for results in everything[1:]]
    comparisons = [
        compare(first, other) if len(own) else None for other, own in zip(everything[1:], shared, strict=True)
    ]
    # What was fixed is a failure of the first results, and what was broken is one of the later.
    fixed = {episode: "fixed" for each in comparisons if each for episode in each.fixed}
    sections: list[dict[str, Any]] = []
    for label, results, comparison in zip(names, everything, [None, *comparisons], strict=True):
        if len(results.causes):
            rows = [[cause, int(count), f"{share:.0%}"] for cause, count, share in results.causes.itertuples()]
            log.info("\n%s", table([f"{label}: cause", "failures", "share"], rows))
        if comparison:
            log.info("\n%s against %s. %r", label, names[0], comparison)
        changes = dict.fromkeys(comparison.broken, "broken") if comparison else {} if sections else fixed
        episodes = _episodes(results, changes, clips, bundle, workers)
        sections.append({"label": label, "results": results, "comparison": comparison} | episodes)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = "{:.1%}".format
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    scores = [results.task_scores for results in everything]
    tasks = sorted(
        {task for own in scores for task in own},
        key=lambda task: (min(own[task].rate for own in scores if task in own), task),
    )
    return template.render(
        benchmark=everything[0].settings["benchmark"]["name"], sections=sections, scores=scores, tasks=tasks
    )


def _episodes(results: Study, changes: dict[int, str], clips: int, bundle: bool, workers: int | None) -> dict[str, Any]:
    """A row for each failure and for a few successes, some with a clip, and why any clips are missing."""
    last, problem = results.tasks.groupby("episode").tail(1).set_index("episode", drop=False), None
    successes = last[last.success].drop_duplicates("task").index[: min(clips, SUCCESSES_SHOWN)].tolist()
    wanted = results.varied_failures(clips, preferred=changes) + successes
    try:
        videos = last_task_clips(results, wanted, bundle=bundle, workers=workers)
    except InputError as error:
        if bundle:
            raise
        videos = last_task_clips(results, [episode for episode in wanted if bundled(results, episode).exists()])
        problem = f"{len(wanted) - len(videos)} clips are not bundled, and cannot be rendered. {error}"
        log.warning("%s", problem)
    rows = [
        row | _clip(row, videos.get(row["episode"])) | {"change": changes.get(row["episode"], "")}
        for row in last[~last.success | last.index.isin(list(videos))].to_dict("records")
    ]
    return {"rows": rows, "problem": problem}


def _clip(row: dict[str, Any], video: bytes | None) -> dict[str, Any]:
    if video is None:
        return {"video": None}
    deciding = 0 if row["success"] else (row["step"] - row["start"]) / stride(row["steps"]) / FRAMES_PER_SECOND
    return {"video": base64.b64encode(video).decode(), "seconds": round(deciding, 2)}
