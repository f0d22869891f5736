"""Start-up time and worker memory with an index of 50 million frames in 15 datasets.

The index is real and whole. Its 10,000 shards are hard links to one tar, so the disk's speed is not tested.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import print_table, seconds, write_source
from datamodules import ShardDataModule, convert
from datamodules.shards.build import finish
from datamodules.shards.index import Receipt
from datamodules.shards.layout import SHARDS, receipt_name, rows_name, tar_name

MILLIONS_OF_FRAMES = [26.75, 7.05, 3.95, 3.79, 2.46, 2.14, 1.4, 1.14, 0.36, 0.33, 0.08, 0.08, 0.06, 0.04, 0.37]
FIRST_BATCH = """
import sys
from datamodules import ShardDataModule
next(iter(ShardDataModule(sys.argv[1], clip_windows=4, workers=2).train_dataloader()))
print(flush=True)
"""


def build(scratch: Path) -> Path:
    source = write_source(scratch / "rlds", files=1, episodes=140)
    one = convert(source, scratch / "one", recipe=source / "recipe.yaml", workers=1)
    assert one is not None
    receipt = Receipt.parse(Path(one.location, receipt_name(one.names[0])).read_bytes(), "receipt")
    for number, millions in enumerate(MILLIONS_OF_FRAMES):
        conventions = one.conventions.model_copy(update={"name": f"dataset{number}"})
        root = scratch / "mixture" / conventions.name
        names = [
            f"train-{n:05d}" for n in range(round(millions * 1e6 / sum(entry.length for entry in receipt.episodes)))
        ]
        with SHARDS.claim(root, one.settings | {"conventions": conventions.plain()}) as folder:
            (root / "index").mkdir()
            for name in names:
                for file in (tar_name, rows_name):
                    os.link(Path(one.location, file(one.names[0])), root / file(name))
                # The worst case for the catalogue: no two episodes have the same instruction.
                entries = [
                    entry.model_copy(update={"instructions": {0: f"{entry.instructions[0]} {name}"}})
                    for entry in receipt.episodes
                ]
                (root / receipt_name(name)).write_text(
                    receipt.model_copy(update={"episodes": entries}).model_dump_json()
                )
            finish(folder, names, conventions)
    return scratch / "mixture"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=2000)
    batches = parser.parse_args().batches
    with tempfile.TemporaryDirectory() as scratch:
        built = seconds(lambda: build(Path(scratch)))
        root, start = f"{scratch}/mixture", time.perf_counter()
        with subprocess.Popen([sys.executable, "-c", FIRST_BATCH, root], stdout=subprocess.PIPE) as fresh:
            assert fresh.stdout is not None
            fresh.stdout.readline()
            from_launch = time.perf_counter() - start
        start, data, memory = time.perf_counter(), ShardDataModule(root, clip_windows=4, workers=2), []
        for number, _ in zip(range(batches + 1), data.train_dataloader(), strict=False):
            if number == 0:
                first = time.perf_counter() - start
            elif number % (batches // 20) == 0:
                memory.append(max(worker.memory_full_info().uss for worker in psutil.Process().children()) // 10**6)
    counts = [
        count
        for shards in data.mixture.datasets.values()
        for count in (shards.contents.training, shards.contents.held_out)
    ]
    rows = [
        ["frames", sum(count.frames for count in counts)],
        ["episodes", sum(count.episodes for count in counts)],
        ["seconds to build the catalogues and statistics", built],
        ["seconds to the first batch", first],
        ["the same from launching Python", from_launch],
        ["a worker's most private MB, first half", max(memory[:10])],
        [f"the same, second half of {batches} batches", max(memory[10:])],
    ]
    print_table(["", ""], rows)


if __name__ == "__main__":
    main()
