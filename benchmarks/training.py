"""Windows a second at full size: `dtp fit`, loader included, beside the authors' step on batches already in memory."""

import argparse
import csv
import gc
import statistics
import tempfile
from pathlib import Path

import torch
from transformers import CLIPTextConfig, CLIPTextModel

import dtp
from benchmarks.authors import authors_network
from benchmarks.common import median_seconds, print_table, write_source
from datamodules import convert


def authors_rate(checkout: Path, batch: int, steps: int, device: str) -> float:
    """What their pretraining loop computes: CLIP on every sample, then float16 autocast with recomputation."""
    network = authors_network(checkout, 16, device).train()
    clip = CLIPTextModel(CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)).to(device)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4)
    images, actions = torch.randn(batch, 2, 3, 224, 224, device=device), torch.randn(batch, 16, 7, device=device)
    tokens = torch.randint(49_000, (batch, 77), device=device)

    def step() -> None:
        optimizer.zero_grad()
        noise, timesteps = torch.randn_like(actions), torch.randint(100, (batch,), device=device)
        text = clip(input_ids=tokens, attention_mask=torch.ones_like(tokens))[0].detach()[:, None].repeat(1, 2, 1, 1)
        noisy = network.noise_scheduler.add_noise(actions, noise, timesteps)
        with torch.autocast(device, enabled=device == "cuda"):
            observation = {"image": images, "natural_language_embedding": text}
            predicted = network(observation, None, noisy_action_tokens=noisy, timesteps=timesteps, num_pred_action=15)
        (predicted - noise).square().mean().backward()
        optimizer.step()

    return batch / median_seconds({"step": step}, steps)["step"]


def our_rate(shards: Path, overlays: list[str], batch: int, steps: int, device: str) -> float:
    interval = 5 if device == "cuda" else 1
    with tempfile.TemporaryDirectory() as run:
        overrides = {
            "data.root": shards,
            "data.batch_size": batch,
            "trainer.default_root_dir": Path(run, "run"),
            "trainer.accelerator": device,
            "trainer.devices": 1,
            "trainer.max_steps": steps + interval,
            "trainer.log_every_n_steps": interval,
            "trainer.limit_val_batches": 0,
            "model.network.text.pretrained": None,
            "model.network.vision.pretrained": None,
        }
        with (dtp.fit("oxe", *overlays, overrides=overrides) / "metrics.csv").open() as file:
            return statistics.median([float(row["speed/windows_per_second"]) for row in csv.DictReader(file)][1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dita", type=Path, help="a checkout of RoboDita/Dita; without it, only dtp is timed")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch", type=int, help="default: 256 on a GPU, 8 on a CPU")
    parser.add_argument("--overlays", nargs="*", default=["paper"], help="each is also timed with `oxe`")
    options = parser.parse_args()
    device = options.device
    batch, steps = options.batch or (256 if device == "cuda" else 8), 30 if device == "cuda" else 3
    rows: list[tuple[str, float, str]] = []

    def add(name: str, rate: float) -> None:
        rows.append((name, rate, f"{torch.cuda.max_memory_reserved() / 2**30:.1f} GiB" if device == "cuda" else ""))
        gc.collect()
        if device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    with tempfile.TemporaryDirectory() as scratch:
        source, shards = write_source(Path(scratch, "rlds"), files=4, episodes=40), Path(scratch, "shards")
        convert(source, shards, recipe=source / "recipe.yaml")
        for overlay in [None, *options.overlays]:
            overlays = [overlay] if overlay else []
            add(" + ".join(["dtp, oxe", *overlays]), our_rate(shards, overlays, batch, steps, device))
    if options.dita:
        add("the authors' code", authors_rate(options.dita, batch, min(steps, 10), device))
    print_table(
        [f"batch {batch}", "windows/s", "speed", "GPU memory"],
        [[name, rate, f"{rate / rows[-1][1]:.2f}x", memory] for name, rate, memory in rows],
        device,
    )


if __name__ == "__main__":
    main()
