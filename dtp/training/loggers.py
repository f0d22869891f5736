"""The logs of a run. A resumed run continues them, and forgets the steps that it must repeat."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger
from pytorch_lightning.utilities import rank_zero_only

from datamodules.documents import read_text
from datamodules.errors import InputError
from datamodules.storage import write_bytes

METRICS = "metrics.csv"


class ContinuingCsvLogger(Logger):
    """Lightning's own CSV logger deletes the file when a run is resumed."""

    name, version = "csv", 0

    def __init__(self, run: Path, resumed_step: int) -> None:
        self._path, self._resumed_step = run / METRICS, resumed_step
        self._columns: list[str] = []

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step, **metrics}
        if row.keys() - self._columns:
            self._rewrite(list(row))
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def _rewrite(self, columns: list[str]) -> None:
        # The last piece is empty, or a line that a kill cut short.
        lines = read_text(self._path).split("\n")[:-1] if self._path.exists() else []
        reader = csv.DictReader(lines)
        text = io.StringIO()
        try:
            rows = [row for row in reader if self._columns or int(row["step"]) <= self._resumed_step]
            self._columns = list(dict.fromkeys([*(reader.fieldnames or []), *columns]))
            writer = csv.DictWriter(text, self._columns)
            writer.writeheader()
            writer.writerows(rows)
        except (KeyError, ValueError, TypeError, csv.Error):
            raise InputError(f"{self._path} is not as the run wrote it. Move it away, and the run continues.") from None
        write_bytes(self._path, text.getvalue().encode())


def run_loggers(run: Path, resumed_step: int) -> list[Logger]:
    resumed_step = resumed_step or -1  # A run that starts again also repeats what it logged before its first step.
    tensorboard = TensorBoardLogger(run, "tensorboard", "", default_hp_metric=False, purge_step=resumed_step + 1)
    return [ContinuingCsvLogger(run, resumed_step), tensorboard]


def continue_in_wandb(loggers: Sequence[Logger], run_id: str) -> None:
    """Gives every attempt at a run the same W&B id, unless the user chose one. Lightning resumes a known id."""
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            logger._wandb_init["id"] = logger._wandb_init["id"] or run_id
