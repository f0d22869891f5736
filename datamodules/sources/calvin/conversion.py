"""From a CALVIN archive to shards: one episode for each annotation, reading only the annotated frames."""

import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass

import numpy as np
from upath import UPath

from datamodules.conventions import Conventions
from datamodules.episode import Dropped, Episode, Faulty
from datamodules.errors import InputError, unknown
from datamodules.executor import Executor
from datamodules.shards.build import RESTORE_ADVICE, ShardJob, build_shards
from datamodules.shards.reader import Shards
from datamodules.sources.calvin.actions import CAMERAS, UNIT, ActionFrame, calvin_conventions, difference, to_tool_frame
from datamodules.sources.calvin.annotations import PUBLISHED, Annotation, frame_name, read_annotations
from datamodules.sources.calvin.archive import FIRST_READ, LATER_READS, Archive, Member, read_arrays
from datamodules.storage import Location

log = logging.getLogger(__name__)

URLS = {name: f"http://calvin.cs.uni-freiburg.de/dataset/{name}.zip" for name in PUBLISHED}
EPISODES_PER_SHARD = 64
REMOTE_READS_AT_ONCE = 8
JPEG_QUALITY = 93
"""The wood's grain is costly. At the usual 95, a frame of both cameras can take over 25 kB."""


@dataclass(frozen=True)
class _Part:
    annotations: Sequence[Annotation]
    """In the order of their frames, and all of one split."""
    members: dict[int, Member | None]
    dropped: Sequence[Dropped]


def convert_calvin(
    path: UPath,
    out: Location,
    *,
    cameras: Sequence[str] | None,
    depth: bool,
    action_frame: ActionFrame,
    use_validation: bool,
    image_size: int,
    drop_faulty: bool,
    executor: Executor,
    task: tuple[int, int] | None,
) -> Shards | None:
    for camera in cameras or ():
        if camera not in CAMERAS:
            raise unknown("camera", camera, CAMERAS)
    if action_frame not in ("world", "tool"):
        raise unknown("action frame", action_frame, ["world", "tool"])
    log.info("Listing %s", path)
    archive = Archive.open(path)
    annotations = read_annotations(archive, use_validation=use_validation)
    roles = [role for role in CAMERAS if role in (cameras or CAMERAS)]
    conventions = calvin_conventions(action_frame, "".join(each.scene for each in annotations.kept)).model_copy(
        update={"cameras": dict.fromkeys(roles, (1.0,)), "depth": tuple(roles) if depth else None}
    )

    parts: dict[str, _Part] = {}
    dropped = [Dropped(reason, count) for reason, count in annotations.dropped.items() if count]
    for split, group in itertools.groupby(annotations.kept, lambda each: each.split):
        own = list(group)
        for start in range(0, len(own), EPISODES_PER_SHARD):
            some = own[start : start + EPISODES_PER_SHARD]
            members = {frame: archive.member(frame_name(split, frame)) for each in some for frame in each.frames}
            parts[f"{split}-{start // EPISODES_PER_SHARD:05d}"] = _Part(some, members, () if parts else dropped)
    frames = {
        frame_name(part.annotations[0].split, n): own for part in parts.values() for n, own in part.members.items()
    }
    if (missing := [name for name, member in frames.items() if member is None]) and not drop_faulty:
        raise InputError(
            f"{path} lacks {len(missing):,} of its {len(frames):,} annotated frames, such as {missing[0]}. "
            "Finish the download or `unzip`, or add --drop-faulty to convert the rest."
        )
    log.info(
        "CALVIN, scenes %s: %s annotations over %s frames, with %s-frame actions.",
        *("".join(conventions.scenes or ()), f"{len(annotations.kept):,}", f"{len(frames):,}", action_frame),
    )
    if annotations.unread:
        log.info("validation/ is scene D, the test scene, so it is not read. Whole play recordings are held out.")
    del archive, frames

    digest = hashlib.sha256(repr([astuple(each) for each in annotations.kept]).encode()).hexdigest()[:16]
    source = {"dataset": "calvin", "annotations": digest, "unused_splits": annotations.unread}
    job = ShardJob(
        read=_Reader(conventions),
        conventions=conventions,
        image_size=image_size,
        jpeg_quality=JPEG_QUALITY,
        drop_faulty=drop_faulty,
        advice=RESTORE_ADVICE,
    )
    return build_shards(out, job, parts, source, executor, task)


@dataclass(frozen=True)
class _Reader:
    conventions: Conventions

    def __call__(self, part: _Part) -> Iterator[Episode | Dropped | Faulty]:
        yield from part.dropped
        frames: dict[int, dict[str, np.ndarray] | str] = {}
        is_remote = any(member and "://" in member.location for member in part.members.values())
        with ThreadPoolExecutor(REMOTE_READS_AT_ONCE) as threads:
            for annotation in part.annotations:
                # Annotations overlap, and each frame is read once.
                frames = {number: frame for number, frame in frames.items() if number >= annotation.first}
                new = [number for number in annotation.frames if number not in frames]
                members = [part.members[number] for number in new]
                frames |= zip(
                    new, threads.map(self._frame, members) if is_remote else map(self._frame, members), strict=True
                )
                yield self._episode(annotation, [frames[number] for number in annotation.frames])

    @property
    def _shapes(self) -> dict[str, tuple[int, ...] | None]:
        keys: dict[str, tuple[int, ...] | None] = {"actions": (7,), "rel_actions": (7,), "robot_obs": (15,)}
        keys |= dict.fromkeys(f"rgb_{CAMERAS[role]}" for role in self.conventions.cameras)
        return keys | dict.fromkeys(f"depth_{CAMERAS[role]}" for role in self.conventions.depth or ())

    def _frame(self, member: Member | None) -> dict[str, np.ndarray] | str:
        """Or what is wrong with it."""
        if member is None:
            return "is missing"
        shapes = self._shapes
        try:
            arrays = read_arrays(member, shapes, LATER_READS if self.conventions.depth else FIRST_READ)
        except ValueError as error:
            return f"is damaged: {error}"
        wrong = [key for key, shape in shapes.items() if shape not in (None, arrays[key].shape)]
        wrong += [key for key in shapes if arrays[key].dtype.kind not in "fiu"]
        return f"has a {wrong[0]} of shape {arrays[wrong[0]].shape}, {arrays[wrong[0]].dtype}" if wrong else arrays

    def _episode(self, annotation: Annotation, frames: list[dict[str, np.ndarray] | str]) -> Episode | Faulty:
        name, whole = f"{annotation.split}, frames {annotation.first} to {annotation.last}", []
        for number, frame in zip(annotation.frames, frames, strict=True):
            if isinstance(frame, str):
                return Faulty("missing or damaged frame", f"{frame_name(annotation.split, number)} {frame}")
            whole.append(frame)
        try:
            steps = {key: np.stack([frame[key] for frame in whole]) for key in self._shapes}
        except ValueError:
            return Faulty("missing or damaged frame", f"{name}: the pictures differ in size")
        motion, pose = steps["rel_actions"][:, :6] * UNIT, steps["robot_obs"][:, :6]
        if self.conventions.action.frame == "tool":
            # `actions` is the pose that the next frame reached. Unlike `rel_actions`, this motion is not clipped.
            motion = to_tool_frame(pose, difference(pose, steps["actions"][:, :6]))
        return Episode(
            name=name,
            actions=np.column_stack([motion, steps["actions"][:, 6] > 0]),
            instruction=annotation.instruction,
            images={role: steps[f"rgb_{CAMERAS[role]}"] for role in self.conventions.cameras},
            depths={role: steps[f"depth_{CAMERAS[role]}"] for role in self.conventions.depth or ()},
            state=steps["robot_obs"],
            held_out=annotation.held_out,
            metadata={key: getattr(annotation, key) for key in ("task", "scene", "split", "recording", "first")},
        )
