"""The side of `benchmarks.lerobot` that imports `lerobot`, so that it can run in an environment of its own."""

import json
import sys
import time
from importlib.metadata import version

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

BATCH = 16


def main(folder: str, camera: str, seconds: float) -> None:
    torch.set_num_threads(1)
    frames = LeRobotDataset("local/timed", root=folder, video_backend="torchcodec")
    offsets = {camera: [-1 / frames.fps, 0], "action": [step / frames.fps for step in range(-1, 15)]}
    windows = LeRobotDataset("local/timed", root=folder, video_backend="torchcodec", delta_timestamps=offsets)

    def rate(dataset: LeRobotDataset, *, shuffle: bool) -> float:
        loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle, generator=torch.Generator().manual_seed(0))
        next(iter(loader))
        start, count = time.process_time(), 0
        while True:
            for batch in loader:
                count += len(batch["action"])
                if (elapsed := time.process_time() - start) > seconds:
                    return count / elapsed

    name = f"lerobot {version('lerobot')} with torchcodec {version('torchcodec')}"
    print(json.dumps({"name": name, "windows": rate(windows, shuffle=True), "frames": rate(frames, shuffle=False)}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]))
