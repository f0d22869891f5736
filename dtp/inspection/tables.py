"""The score table of several results: for the terminal, as CSV and as LaTeX."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from datamodules.text import table
from dtp.evaluation.results import Results


def labels(everything: Sequence[Results]) -> list[str]:
    """The folders' names, with as many of their parents as it takes to tell them apart."""
    paths = [results.path.resolve() for results in everything]
    if len({path.name for path in paths}) == len(set(paths)):
        return [path.name for path in paths]
    return [str(path.relative_to(Path(os.path.commonpath([each.parent for each in paths])))) for path in paths]


def as_csv(everything: Sequence[Results]) -> str:
    """Every rate with the two ends of its interval, unrounded."""
    rows = []
    for label, results in zip(labels(everything), everything, strict=True):
        chains, row = results.chain_score, dict[str, object](results=label, episodes=len(results.episodes))
        scores = {f"in_a_row_{n}": score for n, score in enumerate(chains.in_a_row, 1)}
        scores = (scores if chains.length > 1 else {"success_rate": results.score}) | results.task_scores
        cells = {name: (score.rate, *score.interval) for name, score in scores.items()}
        if chains.length > 1:
            cells = {"average_length": (chains.average, *chains.interval)} | cells
        row["notes"] = " ".join(results.notes)
        for name, values in cells.items():
            row |= dict(zip([name, f"{name}_low", f"{name}_high"], values, strict=True))
        rows.append(row)
    return pd.DataFrame(rows).to_csv(index=False, lineterminator="\n")


def as_text(everything: Sequence[Results]) -> str:
    return "\n".join([table(*_cells(everything)), *_notes(everything)])


def as_latex(everything: Sequence[Results]) -> str:
    """Needs the `booktabs` package. The notes are part of the table, so that they go wherever it does."""
    header, rows = _cells(everything)
    body = tabulate(
        rows, header, "latex_booktabs", disable_numparse=True, colalign=["left", *["right"] * (len(header) - 1)]
    )
    escaped = [tabulate([[note]], tablefmt="latex").splitlines()[2].strip() for note in _notes(everything)]
    notes = [
        rf"\multicolumn{{{len(header)}}}{{p{{0.9\linewidth}}}}{{\footnotesize {note[:-2].strip()}}} \\"
        for note in escaped
    ]
    return body.replace(r"\end{tabular}", "\n".join([*notes, r"\end{tabular}"])) + "\n"


def _cells(everything: Sequence[Results]) -> tuple[list[str], list[list[str]]]:
    length, rows = everything[0].chain_score.length, []
    for label, results in zip(labels(everything), everything, strict=True):
        chains = results.chain_score
        rates = [f"{100 * score.rate:.1f}" for score in chains.in_a_row]
        last = [f"{chains.average:.2f}", "{:.2f} to {:.2f}".format(*chains.interval)]
        single = ["{:.1f} to {:.1f}".format(*(100 * end for end in results.score.interval))]
        rows.append([label, str(len(results.episodes)), *rates, *(last if length > 1 else single)])
    columns = [*map(str, range(1, length + 1)), "average length"] if length > 1 else ["success, %"]
    return ["results", "episodes", *columns, "95% interval"], rows


def _notes(everything: Sequence[Results]) -> list[str]:
    named = zip(labels(everything), everything, strict=True)
    return [f"{label}: {' '.join(results.notes)}" for label, results in named if results.notes]
