"""The files of a policy folder and of a run."""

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
