"""Archives in CALVIN's layout, and a loopback server for them."""

import re
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from datamodules.sources.calvin.actions import UNIT, difference


def write_frame(folder, number, robot, reached, pictures):
    """As CALVIN's recorder does: the action is the next frame's pose and gripper command."""
    relative = np.append((difference(robot[:6], reached[:6]) / UNIT).clip(-1, 1), reached[14])
    vectors = {"actions": np.append(reached[:6], reached[14]), "rel_actions": relative, "robot_obs": robot}
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / f"episode_{number:07d}.npz", **vectors, scene_obs=np.zeros(24), **pictures)


def write_split(folder, recordings, annotations, scenes=None):
    """`annotations` are (first, last, task, sentence)."""
    (folder / "lang_annotations").mkdir(parents=True, exist_ok=True)
    np.save(folder / "ep_start_end_ids.npy", np.array(recordings))
    language = {
        "ann": [each[3] for each in annotations],
        "task": [each[2] for each in annotations],
        "emb": np.zeros((len(annotations), 1, 384), np.float32),
    }
    info = {"episodes": [], "indx": [(np.int64(each[0]), np.int64(each[1])) for each in annotations]}
    np.save(folder / "lang_annotations" / "auto_lang_ann.npy", {"language": language, "info": info})
    if scenes:
        np.save(folder / "scene_info.npy", {f"calvin_scene_{name}": list(span) for name, span in scenes.items()})


def robot_at(number):
    """A hand that drifts along x, with its roll passing through pi and its gripper changing every fourth frame."""
    roll = (3.1 + 0.01 * number + np.pi) % (2 * np.pi) - np.pi
    return np.array([0.004 * number, -0.1, 0.5, roll, 0, np.pi / 2, 0.08, *np.zeros(7), 1 if number // 4 % 2 else -1])


def small_pictures(number):
    noise = np.random.default_rng(number).integers(256, size=(160, 120, 6), dtype=np.uint8)
    return {
        "rgb_static": np.full((20, 20, 3), (2 * number % 256, 0, 200), np.uint8),
        "rgb_gripper": np.full((12, 12, 3), (0, 2 * number % 256, 0), np.uint8),
        "rgb_tactile": np.vstack([noise, noise[::-1]]),
        "depth_static": np.linspace(3.7, 6.2, 400, dtype=np.float32).reshape(20, 20),
        "depth_gripper": np.full((12, 12), 0.1 + 0.001 * number, np.float32),
    }


def write_archive(root, scenes=None):
    """Scenes A and B with two play recordings each, and a validation recording whose annotation is repeated."""
    training = [(0, 5, "open_drawer", "open it"), (3, 8, "open_drawer", "pull the drawer")]
    training += [(start, start + 3, "turn_on_led", "press the button") for start in (12, 22, 24, 33)]
    recordings = [(0, 9), (10, 19), (20, 29), (30, 39)]
    write_split(root / "training", recordings, training[::-1], scenes or {"A": (0, 19), "B": (20, 39)})
    write_split(root / "validation", [(50, 55)], [(50, 54, "close_drawer", "shut it")] * 2)
    for split, numbers in [("training", range(40)), ("validation", range(50, 56))]:
        for number in numbers:
            write_frame(root / split, number, robot_at(number), robot_at(number + 1), small_pictures(number))
    return root


def zip_folder(root, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(root.with_suffix(".zip"), "w", compression, compresslevel=1) as archive:
        for path in sorted(root.rglob("*")):
            archive.write(path, path.relative_to(root.parent))
    return root.with_suffix(".zip")


@contextmanager
def serve(path, *, ranges=True):
    """Yields the file's URL, and a list of the sizes of the responses."""
    sent, size = [], path.stat().st_size

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_HEAD(self):
            asked = ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, stop = (int(asked[1]), min(int(asked[2]) + 1, size)) if asked else (0, size)
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", str(stop - start))
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
            self.end_headers()
            return start, stop

        def do_GET(self):
            start, stop = self.do_HEAD()
            sent.append(stop - start)
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{path.name}", sent
        server.shutdown()
