"""Callbacks that the tests add through the config, as a user would."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from pytorch_lightning import Callback


class RecordClips(Callback):
    def __init__(self, folder: str):
        self.folder = Path(folder)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        with (self.folder / f"clips-{trainer.global_rank}.jsonl").open("a") as file:
            print(json.dumps([trainer.global_step, batch.first, batch.origin.tolist()]), file=file)


class SignalAt(Callback):
    """Signals the whole job in the middle of a step, once, as a scheduler would."""

    def __init__(self, step: int, name: str, marker: str):
        self.step, self.signal, self.marker = step, signal.Signals[name], Path(marker)

    def on_after_backward(self, trainer, module):
        if trainer.global_step == self.step and trainer.is_global_zero and not self.marker.exists():
            self.marker.touch()
            scheduler = f"import os; os.killpg({os.getpgrp()}, {self.signal.value})"
            subprocess.run([sys.executable, "-c", scheduler], start_new_session=True, check=True)


class PoisonAt(Callback):
    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == self.step:
            batch.actions[0] = float("nan")


def callback(kind, **arguments):
    return {"class_path": f"{__name__}.{kind.__name__}", "init_args": arguments}


def clips_by_step(folder):
    """Each optimiser step's global batch, in order."""
    steps = {}
    for step, _, clips in sorted(
        json.loads(line) for path in folder.glob("clips-*") for line in path.read_text().splitlines()
    ):
        steps.setdefault(step, []).extend(clips)
    return steps
