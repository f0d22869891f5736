"""Every long command on a tiny input, and what of its folder must not depend on how often it was interrupted."""

import csv
import importlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from datamodules.folder import MANIFEST
from dtp.policy.saved import read_torch_file
from dtp.training.config import as_arguments
from tests.calvin_archive import write_archive, zip_folder
from tests.conftest import QUICK
from tests.faults.attempts import Attempt
from tests.generated import write_bridge
from tests.lerobot_data import write_lerobot
from tests.rl_finetune.conftest import QUICK as RL_QUICK

# What the commands import late, and each fork would otherwise import again.
for module in (
    "datamodules.conversion",
    "datamodules.shards.writer",
    "datamodules.sources.lerobot.conversion",
    "dtp.inspection.report",
    "dtp.training.commands",
    "rl_finetune.evaluation",
    "rl_finetune.training",
    "torch.utils.tensorboard",
):
    importlib.import_module(module)


@dataclass(frozen=True)
class Command:
    words: list
    """`{}` stands for the folder that it writes."""
    finished_work: str = ""
    """The pattern of the files that, once there, must never be written again."""
    prepare: Callable[[Path], object] = lambda folder: None

    def start(self, folder, **options):
        if not folder.exists():
            self.prepare(folder)
        return Attempt([str(word).replace("{}", str(folder)) for word in self.words], folder, **options)

    def complete(self, folder):
        ending = self.start(folder).wait()
        assert ending.code == 0, ending.output
        return ending


def make_command(name, scratch, fixture):
    """`fixture` gives the tests' shared inputs by name."""

    def made_by(other):
        make_command(other, scratch, fixture).complete(scratch / other)
        return scratch / other

    def convert(source):
        return Command(["dtp", "convert", source, "--out={}", "--workers=1"], "index/*.json")

    def train(*words, **options):
        options = {key.replace("__", "."): value for key, value in options.items()}
        preset, quick = ("tiny", QUICK | {"checkpoints.every": 2}) if words[0] == "dtp" else ("simple", RL_QUICK)
        return Command([*words, *as_arguments([preset], quick | options), "--trainer.default_root_dir={}"])

    def damaged_copy(folder):
        shutil.copytree(scratch / "collect", folder)
        for name in ("train-00000.rows", "train-00001.json", "train-00002.rows", "catalogue.npz"):
            (folder / "index" / name).write_bytes(b"damaged")

    match name:
        case "convert-rlds":
            return convert(write_bridge(scratch / "rlds", files=5))
        case "convert-calvin":
            return convert(zip_folder(write_archive(scratch / "calvin", {"C": (0, 19), "D": (20, 39)})))
        case "convert-lerobot":
            return convert(write_lerobot(scratch / "lerobot"))
        case "collect":
            words = ["dtp", "collect", "tests.faults.benchmarks.Counting", "--episodes=12", "--out={}", "--workers=1"]
            return Command(words, "index/*.json")
        case "repair":
            made_by("collect")
            return Command(["dtp", "verify", "{}", "--repair", "--workers=1"], "*.tar", damaged_copy)
        case "fit":
            return train("dtp", "fit", data__root=fixture("shards"), data__workers=0, checkpoints__milestone_every=4)
        case "export":
            return Command(["dtp", "export", fixture("run"), "--out={}"])
        case "eval":
            words = ["dtp", "eval", "tests.faults.benchmarks.Counting", "--policy", fixture("tabletop_run")]
            return Command([*words, "--episodes=8", "--batch-size=2", "--workers=1", "--out={}"], "episodes/*.npz")
        case "report":
            words = ["dtp", "report", "{}", "--out={}/report.html", "--bundle", "--trust", "--clips=2", "--workers=1"]
            results = made_by("eval")
            return Command(words, "clips/*.mp4", lambda folder: shutil.copytree(results, folder))
        case "rl-collect":
            return Command(["dtp-rl", "collect", "--config=simple", "--episodes=5", "--out={}"], "episodes/*.npz")
        case "rl-pretrain":
            shown = made_by("rl-collect")
            return train("dtp-rl", "pretrain", demonstrations=shown, trainer__pretraining_steps=16, checkpoint_every=8)
        case "rl-fit":
            return train("dtp-rl", "fit")
        case "rl-fine-tune":
            return train("dtp-rl", "fit", init_from=made_by("rl-pretrain"), trainer__max_steps=32)
        case "rl-eval":
            return Command(["dtp-rl", "eval", made_by("rl-fit"), "--episodes=24", "--out={}"])
    raise KeyError(name)


def outcome(folder):
    """Every file, hidden ones too, less the times and the random id of a run."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.parent.name != "tensorboard"]
    return {str(path.relative_to(folder)): _content(path) for path in paths}


def _content(path):
    if path.name == MANIFEST:
        manifest = json.loads(path.read_bytes())
        manifest["details"].pop("id", None)
        return manifest
    if path.name == "metrics.csv":
        rows = csv.DictReader(path.read_text().splitlines())
        return [{key: value for key, value in row.items() if value and not key.startswith("speed/")} for row in rows]
    if path.suffix == ".ckpt":
        checkpoint = read_torch_file(path)
        return _plain({key: checkpoint.get(key) for key in ("global_step", "state_dict", "optimizer_states")})
    return path.read_bytes()


def _plain(tree):
    if isinstance(tree, dict | list):
        return {key: _plain(value) for key, value in (tree.items() if isinstance(tree, dict) else enumerate(tree))}
    return tree.numpy().tobytes() if isinstance(tree, torch.Tensor) else tree
