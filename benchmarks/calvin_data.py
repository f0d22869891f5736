"""Converting CALVIN, and loading its windows beside one `.npz` a frame. One core, with the files in the page cache.

The archive has CALVIN's layout, and repeats the real frames that are given, such as some of the debug dataset's.
"""

import argparse
import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import print_table, seconds, use_one_core
from datamodules import ShardDataModule, convert
from datamodules.clips import ClipLoader
from datamodules.images import make_square
from datamodules.window import Window
from tests.calvin_archive import serve, write_split, zip_folder

BATCH = 128


def write_archive(root: Path, frames: list[Path], count: int) -> list[tuple[int, int, str, str]]:
    """As in ABC, there is an annotation for each 100 frames, and they overlap so as to cover about 40%."""
    starts = [start + shift for start in range(0, count - 199, 200) for shift in (40, 55)]
    annotations = [(start, start + 64, "open_drawer", "open the drawer") for start in starts]
    write_split(root / "training", [(0, count - 1)], annotations, {"D": (0, count - 1)})
    for number, frame in zip(range(count), itertools.cycle(frames)):
        (root / "training" / f"episode_{number:07d}.npz").symlink_to(frame.absolute())
    return annotations


def one_file_a_frame(root: Path, annotations: list[tuple[int, int, str, str]]) -> Iterator[int]:
    """Two static frames at 224 pixels and 11 actions, reading no other key of any file."""
    random = np.random.default_rng(0)
    while True:
        first = annotations[random.integers(len(annotations))][0] + random.integers(54)
        files = [np.load(root / "training" / f"episode_{first + step:07d}.npz") for step in range(11)]
        make_square(torch.from_numpy(np.stack([file["rgb_static"] for file in files[:2]])), 224, "pad")
        np.stack([file["rel_actions"] for file in files])
        yield 1


def ours(shards: Path, *, decode: bool) -> Iterator[int]:
    data = ShardDataModule(str(shards), window=Window(horizon=10))
    loader, clips = ClipLoader(data.sources, data.window, 4, decode), map(data.training_order.clip, itertools.count())
    while True:
        yield int(loader.load(list(itertools.islice(clips, BATCH // 4)), 0, BATCH // 4).valid[..., 0].sum())


def rate(windows: Iterator[int], steps: int) -> float:
    next(windows)
    counts: list[int] = []
    time = seconds(lambda: counts.extend(itertools.islice(windows, steps)))
    return sum(counts) / time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames", nargs="+", type=Path, metavar="FRAME.npz")
    parser.add_argument("--count", type=int, default=2000, help="frames in the archive")
    options = parser.parse_args()
    use_one_core()
    with tempfile.TemporaryDirectory() as scratch:
        root, out = Path(scratch, "task_D"), Path(scratch)
        annotations = write_archive(root, options.frames, options.count)
        zipped, stored = zip_folder(root), 65 * len(annotations)
        with serve(zipped) as (url, sent):
            sources = {"warm-up": root, "folder": root, "zip": zipped, "URL, on loopback": url}
            times = {
                name: seconds(functools.partial(convert, source, out / name, workers=1))
                for name, source in sources.items()
            }
        print_table(["from", "stored frames/s"], [[name, stored / time] for name, time in times.items()][1:])
        size = sum(path.stat().st_size for path in (out / "zip").rglob("*"))
        print(f"kB a frame in the zip: {zipped.stat().st_size / options.count / 1000:.0f}.")
        print(f"kB a frame in the shards: {size / stored / 1000:.1f}.")
        print(f"Fetched from the URL: {sum(sent) / zipped.stat().st_size:.1%} of the zip.")
        rates = {
            "one .npz a frame": rate(one_file_a_frame(root, annotations), 600),
            "dtp, decoding on the CPU": rate(ours(out / "zip", decode=True), 30),
            "dtp, leaving that to the GPU": rate(ours(out / "zip", decode=False), 200),
        }
    print_table(
        ["", "windows/s", "speed"],
        [[name, own, f"{own / rates['one .npz a frame']:.1f}x"] for name, own in rates.items()],
    )


if __name__ == "__main__":
    main()
