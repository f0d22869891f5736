"""The memory of fine-tuning the published network at batch 32, and whether merging the adapters changes its actions.

On a CPU, the memory is that of the whole process, libraries and checkpoints included.
"""

import argparse
import resource
import tempfile
from pathlib import Path

import torch

import dtp
from benchmarks.common import print_table, write_source, write_untrained
from datamodules import convert
from dtp.training.commands import Job
from dtp.training.config import as_arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="train all the weights, instead of LoRA's")
    overlays = ["constant-rate"] if parser.parse_args().full else ["constant-rate", "lora"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        source = write_source(scratch / "rlds", files=1, episodes=10)
        convert(source, scratch / "shards", recipe=source / "recipe.yaml")
        options: dict[str, object] = {"data.root": scratch / "shards"}
        random = {f"model.network.{part}.pretrained": None for part in ("text", "vision")}
        options["init_from"] = write_untrained(["oxe"], options | random, scratch / "origin")
        options |= {"trainer.default_root_dir": scratch / "run", "trainer.max_steps": 2, "trainer.devices": 1}
        options |= {"trainer.precision": "bf16-mixed", "data.validation_windows": 32 if device == "cuda" else 1}
        job = Job("fit", as_arguments(["finetune", *overlays], options))
        job.fit()
        resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak = torch.cuda.max_memory_reserved() if device == "cuda" else resident

        inputs = torch.randn(1, 2, 3, 224, 224), torch.randn(1, 8, 768), torch.randn(1, 16, 7)
        merged, origin = (dtp.Policy.load(scratch / name, "cpu").network.sample(*inputs) for name in ("run", "origin"))
        with torch.compiler.set_stance("force_eager"):
            unmerged = job.module.network.cpu().eval().sample(*inputs)
    rows = [
        ["peak memory, GB", f"{peak / 1e9:.1f}"],
        ["largest change of a normalised action, by merging", f"{(merged - unmerged).abs().max():.1e}"],
        ["the same, by the two steps of training", f"{(merged - origin).abs().max():.1e}"],
    ]
    print_table([" + ".join(["finetune", *overlays]), ""], rows, device)


if __name__ == "__main__":
    main()
