"""A CALVIN archive's annotations: their frames, scenes and play recordings, and which of them are held out."""

import logging
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from datamodules.errors import InputError
from datamodules.sources.calvin.archive import RECORDINGS, Archive

log = logging.getLogger(__name__)

ANNOTATIONS = "lang_annotations/auto_lang_ann.npy"
SCENE_INFO = "training/scene_info.npy"
HELD_OUT_SHARE = 0.02
MAX_FRAMES = 10_000
"""In one annotation. CALVIN's have at most 65."""

PUBLISHED = {
    "task_D_D": {"D": (0, 611098)},
    "task_ABC_D": {"B": (0, 598909), "C": (598910, 1191338), "A": (1191339, 1795044)},
    "task_ABCD_D": {"D": (0, 611098), "B": (611099, 1210008), "C": (1210009, 1802437), "A": (1802438, 2406143)},
    "calvin_debug_dataset": {"D": (358482, 361252)},
}
"""The first and last frame of each scene."""


@dataclass(frozen=True, order=True)
class Annotation:
    split: str
    first: int
    last: int
    """Inclusive."""
    task: str
    instruction: str
    scene: str
    recording: int
    held_out: bool = False

    @property
    def frames(self) -> range:
        return range(self.first, self.last + 1)


@dataclass(frozen=True)
class Annotations:
    kept: list[Annotation]
    dropped: Counter[str]
    unread: dict[str, int]
    """Annotations by split."""


def frame_name(split: str, frame: int) -> str:
    return f"{split}/episode_{frame:07d}.npz"


def read_annotations(archive: Archive, *, use_validation: bool) -> Annotations:
    """`validation` is all in scene D. If `training` is not, it stays unread, and play recordings are held out."""
    dropped = Counter[str]()
    training = _read_split(archive, "training", _scenes(archive), dropped)
    if not training:
        raise InputError(f"{archive.location} has no usable annotation in training/.")
    is_there = archive.member(f"validation/{ANNOTATIONS}") is not None
    if use_validation or (is_there and any(annotation.scene == "D" for annotation in training)):
        validation = _read_split(archive, "validation", {"D": (0, 2**63)}, dropped)
        return Annotations(training + [replace(each, held_out=True) for each in validation], dropped, {})
    unread = {"validation": len(_windows(archive, "validation"))} if is_there else {}
    return Annotations(_hold_out_recordings(training), dropped, unread)


def _windows(archive: Archive, split: str) -> list[tuple[int, int, str, str]]:
    content = archive.load(f"{split}/{ANNOTATIONS}")
    try:
        assert isinstance(content, dict)
        rows = zip(content["info"]["indx"], content["language"]["task"], content["language"]["ann"], strict=True)
        return [(int(first), int(last), str(task), str(text).strip()) for (first, last), task, text in rows]
    except (AssertionError, LookupError, OverflowError, TypeError, ValueError):
        raise InputError(
            f"{split}/{ANNOTATIONS} in {archive.location} must hold info.indx, language.task and language.ann."
        ) from None


def _read_split(
    archive: Archive, split: str, scenes: dict[str, tuple[int, int]], dropped: Counter[str]
) -> list[Annotation]:
    recordings = archive.load(f"{split}/{RECORDINGS}")
    if not isinstance(recordings, np.ndarray) or recordings.dtype.kind not in "iu" or recordings.shape[1:] != (2,):
        raise InputError(f"{split}/{RECORDINGS} in {archive.location} must be integers of shape (recordings, 2).")
    files = sum(name.startswith(f"{split}/episode_") for name in archive.entries)
    if (strays := files - int((recordings[:, 1] - recordings[:, 0] + 1).sum())) > 0:
        log.info("%s/ has %d stray frames that belong to no play recording. They are left out.", split, strays)
    windows, kept = _windows(archive, split), []
    dropped["repeats another annotation"] += len(windows) - len(set(windows))
    for first, last, task, text in sorted(set(windows)):
        inside = np.flatnonzero((recordings[:, 0] <= first) & (last <= recordings[:, 1]))
        if not len(inside) or not 0 <= last - first < MAX_FRAMES:
            dropped["not within one play recording"] += 1
            continue
        scene = next((name for name, (low, high) in scenes.items() if low <= first and last <= high), None)
        if scene is None:
            raise InputError(f"{SCENE_INFO} in {archive.location} gives no scene for frames {first} to {last}.")
        kept.append(Annotation(split, first, last, task, text, scene, int(inside[0])))
    return kept


def _scenes(archive: Archive) -> dict[str, tuple[int, int]]:
    content = archive.load(SCENE_INFO)
    try:
        assert isinstance(content, dict)
        scenes = {name.removeprefix("calvin_scene_"): (int(low), int(high)) for name, (low, high) in content.items()}
        last = max(high for _, high in scenes.values())
        assert scenes.keys() <= set("ABCD")
    except (AssertionError, AttributeError, OverflowError, TypeError, ValueError):
        raise InputError(f"{SCENE_INFO} in {archive.location} must map calvin_scene_A to _D to two frames.") from None
    for name, right in PUBLISHED.items():
        if last != max(high for _, high in right.values()) or scenes == right:
            continue
        if len(right) == 1:
            log.info("This is %s with its old scene_info.npy, which names the wrong scene. It is scene D.", name)
            return right
        raise InputError(
            f"This is {name} as it was published before 16 September 2022: its scene_info.npy is wrong, and so are "
            "its annotations. Apply the fixes that CALVIN's README lists under that date, or convert today's copy "
            f"without a download: dtp convert {name}"
        )
    return scenes


def _hold_out_recordings(annotations: list[Annotation]) -> list[Annotation]:
    """Annotations overlap, so a split by annotation would put the same frames on both sides."""
    held_out = set()
    for scene in {annotation.scene for annotation in annotations}:
        sizes = Counter(annotation.recording for annotation in annotations if annotation.scene == scene)
        wanted = HELD_OUT_SHARE * sizes.total()
        for recording in sorted(sizes, key=lambda each: (abs(sizes[each] - wanted), each))[:-1]:
            if wanted > 0:
                held_out.add(recording)
                wanted -= 2 * sizes[recording]
    return [replace(annotation, held_out=annotation.recording in held_out) for annotation in annotations]
