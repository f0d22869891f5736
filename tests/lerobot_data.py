"""LeRobot folders of every version, in which each frame and row shows its own episode and step."""

import io
import json
import os

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FPS = 30
JOINTS = ["pan.pos", "lift.pos", "gripper.pos"]
TASKS = ["pick the cube", "pose la tasse à café"]
FRONT = "observation.images.front"
ENCODERS = {
    "h264": ("libx264", {"crf": "16", "g": "25", "preset": "veryfast"}),  # With B-frames, and keyframes anywhere.
    "av1": ("libsvtav1", {"crf": "30", "g": "2", "preset": "12", "svtav1-params": "lp=1"}),  # LeRobot's default.
}
PATHS = {
    "v2": {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    },
    "v3": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}


def barcode(episode, step, camera=0):
    """Sixteen black or white blocks, which outlast any codec."""
    bits = (camera << 14 | episode << 9 | step) >> np.arange(16) & 1
    return np.kron(bits.reshape(4, 4, 1) * 255, np.ones((16, 24, 3))).astype(np.uint8)


def read_barcode(frame):
    height, width = frame.shape[:2]
    bits = frame[height // 8 :: height // 4, width // 8 :: width // 4, 1] > 127
    number = int(bits.ravel() @ (1 << np.arange(16)))
    return number >> 9 & 31, number & 511, number >> 14


def joint_targets(episode, length):
    """Degrees, with a gripper from 0 to 100."""
    steps = np.arange(length)
    return np.column_stack([40 * np.sin(steps / 3 + episode), steps + 10 * episode, steps % 5 * 25]).astype(np.float32)


def write_video(path, frames, codec="h264", *, matrix=None, full_range=False, times=None):
    os.environ.setdefault("SVT_LOG", "1")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(ENCODERS[codec][0], FPS, options=ENCODERS[codec][1])
        stream.codec_context.thread_count = 1
        colours = {}
        if matrix:
            stream.codec_context.colorspace = {"ITU709": 1, "ITU601": 6}[matrix]
            stream.codec_context.color_range = 2 if full_range else 1
            colours = {"dst_colorspace": matrix, "dst_color_range": "JPEG" if full_range else "MPEG"}
        for number, pixels in enumerate(frames):
            if number == 0:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p", threads=1, **colours)
            frame.pts = times[number] if times else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return {"bytes": stream.getvalue(), "path": "frame.png"}


def write_lerobot(
    folder,
    version="v3.0",
    lengths=(12, 9, 14),
    *,
    cameras=(FRONT,),
    codec="h264",
    names=JOINTS,
    actions=joint_targets,
    states=lambda episode, length: joint_targets(episode, length) - 0.5,
    frame=barcode,
    per_file=100,
    video=write_video,
):
    """With the codec `png`, images are in the tables. In v3.0 each later camera has more episodes in a file."""
    v3, paths, in_table = version == "v3.0", PATHS[version[:2]], codec == "png"
    starts = np.cumsum([0, *lengths])

    def frames(episode, camera):
        return (frame(episode, step, camera) for step in range(lengths[episode]))

    def table(episode):
        length = lengths[episode]
        columns = {
            "action": list(actions(episode, length)),
            "observation.state": list(states(episode, length)),
            "timestamp": (np.arange(length) / FPS).astype(np.float32),
            "frame_index": np.arange(length),
            "episode_index": np.full(length, episode),
            "index": starts[episode] + np.arange(length),
            "task_index": np.full(length, episode % 2),
        }
        pictures = {key: list(map(_png, frames(episode, n))) for n, key in enumerate(cameras) if in_table}
        return pa.table(columns | pictures)

    def files(template, size, key=""):
        size = size if v3 else 1
        for first in range(0, len(lengths), size):
            place = {"chunk_index": 0, "file_index": first // size, "episode_chunk": first // 2, "episode_index": first}
            path = folder / template.format(video_key=key, **place)
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path, first // size, range(first, min(first + size, len(lengths)))

    rows = [{"episode_index": n, "tasks": [TASKS[n % 2]], "length": length} for n, length in enumerate(lengths)]
    places = [{"dataset_from_index": starts[n], "dataset_to_index": starts[n + 1]} for n in range(len(lengths))]
    for path, number, own in files(paths["data_path"], per_file):
        pq.write_table(pa.concat_tables(map(table, own)), path, row_group_size=max(10, max(lengths) // 2))
        for n in own:
            places[n] |= {"data/chunk_index": 0, "data/file_index": number}
    for camera, key in enumerate(() if in_table else cameras):
        for path, number, own in files(paths["video_path"], per_file + camera, key):
            video(path, (pixels for n in own for pixels in frames(n, camera)), codec)
            for n in own:
                start, end = (starts[[n, n + 1]] - starts[own[0]]) / FPS
                place = {"chunk_index": 0, "file_index": number, "from_timestamp": start, "to_timestamp": end}
                places[n] |= {f"videos/{key}/{name}": value for name, value in place.items()}

    picture = {"dtype": "image" if in_table else "video", "shape": frame(0, 0, 0).shape, "names": None}
    features = {
        "action": {"dtype": "float32", "shape": [actions(0, 2).shape[1]], "names": names},
        "observation.state": {"dtype": "float32", "shape": [states(0, 2).shape[1]], "names": names},
        **dict.fromkeys(cameras, picture),
        "timestamp": {"dtype": "float32", "shape": [1], "names": None},
        **{
            key: {"dtype": "int64", "shape": [1], "names": None}
            for key in ("frame_index", "episode_index", "index", "task_index")
        },
    }
    totals = {"total_episodes": len(lengths), "total_frames": sum(lengths), "total_tasks": len(TASKS)}
    info = {"codebase_version": version, "robot_type": "arm", "fps": FPS, "chunks_size": 2, **totals, **paths}
    meta = folder / "meta"
    meta.mkdir()
    (meta / "info.json").write_text(
        json.dumps(info | {"splits": {"train": f"0:{len(lengths)}"}, "features": features}, indent=1)
    )
    if v3:
        (meta / "episodes/chunk-000").mkdir(parents=True)
        episodes = pa.Table.from_pylist([row | place for row, place in zip(rows, places, strict=True)])
        pq.write_table(episodes, meta / "episodes/chunk-000/file-000.parquet")
        pd.DataFrame({"task_index": range(len(TASKS))}, index=TASKS).to_parquet(meta / "tasks.parquet")
    else:
        tasks = [{"task_index": n, "task": task} for n, task in enumerate(TASKS)]
        for name, lines in [("episodes", rows), ("tasks", tasks)]:
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            (meta / f"{name}.jsonl").write_text(text, "utf-8")
    return folder


def edit_info(folder, **changes):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_table(path, edit):
    """`edit` takes the rows as dicts, and returns those to write."""
    pq.write_table(pa.Table.from_pylist(edit(pq.read_table(path).to_pylist())), path)
