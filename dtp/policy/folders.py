"""The files of a policy folder and of a run."""

from pathlib import Path

from datamodules.folder import FolderKind

WEIGHTS = "weights.safetensors"
POLICY = FolderKind(name="policy", version=1, command="dtp export", files=(WEIGHTS,), work=WEIGHTS)

LAST = "checkpoints/last.ckpt"
BEST = "checkpoints/best.ckpt"
RUN = FolderKind(
    name="run",
    version=1,
    command="dtp fit",
    files=("checkpoints", "milestones", "config.yaml", "metrics.csv"),
    work="*/*.ckpt",
)


def last_checkpoint(run: Path) -> Path | None:
    """`last.ckpt`, or the newest checkpoint if a copy dropped that link or its target was deleted."""
    return run / LAST if (run / LAST).exists() else max(run.glob("checkpoints/step-*.ckpt"), default=None)
