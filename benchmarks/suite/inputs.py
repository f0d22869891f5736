"""Generated inputs of realistic weight. Each function fills a folder, for a size."""

import itertools
import shutil
from collections.abc import Iterable
from pathlib import Path

import av
import numpy as np

import dtp
from benchmarks.common import write_source, write_untrained
from datamodules import convert
from tests.calvin_archive import robot_at, write_frame, write_split
from tests.generated import photo
from tests.lerobot_data import write_lerobot, write_video

RLDS_FRAMES_PER_FILE = 310
LEROBOT_STEPS = 150
CALVIN_STEPS = 65


def rlds(folder: Path, frames: int, shape: tuple[int, int] = (256, 256), kind: str = "JPEG") -> None:
    write_source(folder / "source", files=frames // RLDS_FRAMES_PER_FILE, episodes=10, shape=shape, kind=kind)


def rlds_png(folder: Path, frames: int) -> None:
    rlds(folder, frames, (240, 320), "PNG")


def calvin_starts(frames: int) -> list[int]:
    """As in ABC, there is an annotation for each 100 frames, and they overlap so as to cover about 40%."""
    return [200 * (number // 2) + (40, 55)[number % 2] for number in range(frames // CALVIN_STEPS)]


def calvin(folder: Path, frames: int) -> None:
    """CALVIN's layout. Twenty files, each about as large as a real one, stand for all."""
    random, starts, split = np.random.default_rng(0), calvin_starts(frames), folder / "source" / "training"
    span = (0, starts[-1] + 100)
    write_split(split, [span], [(start, start + 64, "open_drawer", "open it") for start in starts], {"D": span})
    for number in range(20):
        sides = {"static": (200, 200), "gripper": (84, 84)}
        pictures = {f"rgb_{name}": photo(shape, number) for name, shape in sides.items()}
        pictures["rgb_tactile"] = random.integers(128, size=(160, 120, 6), dtype=np.uint8)
        sides["tactile"] = (160, 240)
        pictures |= {f"depth_{name}": 1 + random.random(shape, np.float32) / 100 for name, shape in sides.items()}
        write_frame(folder / "stock", number, robot_at(number), robot_at(number + 1), pictures)
    for number, file in zip(range(span[1] + 1), itertools.cycle(sorted(folder.glob("stock/*")))):
        (split / f"episode_{number:07d}.npz").hardlink_to(file)


def lerobot(folder: Path, frames: int) -> None:
    """v3.0 in AV1, with one 480 x 640 camera that pans across a scene with sensor noise."""
    episodes, scene = frames // LEROBOT_STEPS, photo((480 + LEROBOT_STEPS, 640 + LEROBOT_STEPS), 0)
    noise = np.random.default_rng(0).integers(0, 4, (960, 640, 3), np.uint8)

    def frame(_episode: int, step: int, _camera: int) -> np.ndarray:
        return np.minimum(scene[step // 2 :, step:][:480, :640], 250) + noise[step * 37 % 480 :][:480]

    def video(path: Path, pictures: Iterable[np.ndarray], codec: str) -> None:
        """One episode is encoded, and joined to itself as LeRobot joins episodes."""
        write_video(one := folder / "one.mp4", itertools.islice(pictures, LEROBOT_STEPS), codec)
        with av.open(str(path), "w") as joined:
            for episode in range(episodes):
                with av.open(str(one)) as source:
                    stream = source.streams.video[0]
                    if episode == 0:
                        target = joined.add_stream_from_template(stream, opaque=True)
                    shift = episode * (stream.duration or 0)
                    for packet in source.demux(stream):
                        if packet.pts is not None and packet.dts is not None:
                            packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, target
                            joined.mux(packet)

    lengths = [LEROBOT_STEPS] * episodes
    write_lerobot(folder / "source", lengths=lengths, codec="av1", frame=frame, video=video, per_file=episodes)


def convert_source(folder: Path, out: Path) -> Path:
    recipe = folder / "source" / "recipe.yaml"
    convert(folder / "source", out, recipe=recipe if recipe.exists() else None, workers=1)
    return out


def untrained(folder: Path, benchmark: str, preset: str, overrides: dict[str, object] | None = None) -> None:
    """Its policy has random weights. It fails every episode, so each is as long as can be."""
    dtp.collect(benchmark, folder / "shards", episodes=20 if benchmark == "tabletop" else 1, camera_every=50, workers=1)
    write_untrained([preset], {"data.root": folder / "shards", **(overrides or {})}, folder / "policy")


def demo_policy(folder: Path, size: int) -> None:
    untrained(folder, "tabletop", "demo")


def checkpoint(folder: Path, millions: int) -> None:
    """A run of one step, of about so many million parameters. 336 is the published network."""
    dtp.collect("tabletop", folder / "shards", episodes=4, workers=1)
    sizes: dict[str, object] = {"text.pretrained": None, "vision.pretrained": None}
    if millions < 336:
        sizes |= {"text": "Words", "vision.layers": 1, "qformer.layers": 1, "trunk.layers": 2}
        del sizes["text.pretrained"]
    options = {"data.root": folder / "shards", "trainer.default_root_dir": folder / "run", "trainer.max_steps": 1}
    options |= {"data.batch_size": 1, "data.clip_windows": 1, "trainer.limit_val_batches": 0}
    dtp.fit("oxe", overrides=options | {f"model.network.{key}": value for key, value in sizes.items()})
    dtp.export(folder / "run", folder / "policy")
    shutil.rmtree(folder / "shards")
