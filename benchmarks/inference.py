"""One chunk of 10 actions from 10 DDIM steps: `Policy.act` beside the authors' `inference`, with the same weights."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.authors import authors_network, imported
from benchmarks.common import median_seconds, print_table
from dtp import Policy
from tests.generated import photo

INSTRUCTION = "open the drawer"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dita", type=Path, required=True, help="a checkout of RoboDita/Dita")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()
    device, batch = options.device, options.batch
    theirs = authors_network(options.dita, 11, device).eval()
    saved = imported(theirs)

    # Their evaluation encodes the instruction once a task, so neither side pays for it. Only ours pays for the resize.
    images, text = torch.randn(batch, 2, 3, 224, 224, device=device), torch.randn(batch, 2, 77, 768, device=device)
    frames = {"primary": np.stack([photo((200, 200), row) for row in range(batch)])}

    def chunk_of(execute: int) -> Callable[[], object]:
        policy = Policy(saved, device=device, execute=execute)
        return lambda: [policy.act(frames, INSTRUCTION) for _ in range(execute)]

    calls = {
        "the authors' code": lambda: theirs.inference(
            {"image": images, "natural_language_embedding": text}, num_pred_action=10
        ),
        "dtp, a chunk at every step (one new frame)": chunk_of(1),
        "dtp, ten actions a chunk (two new frames)": chunk_of(10),
    }
    times = median_seconds(calls, repeats=50 if device == "cuda" else 9, warmup=2)
    rows = [[name, 1000 * time, f"{times[next(iter(times))] / time:.2f}x"] for name, time in times.items()]
    print_table([f"batch {batch}", "ms a chunk", "speed"], rows, device)


if __name__ == "__main__":
    main()
