"""Turns a run of LeRobot episodes into `Episode`s, one at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from upath import UPath

from datamodules import images
from datamodules.conventions import Conventions
from datamodules.episode import Dropped, Episode, Faulty
from datamodules.recipes.recipe import Recipe
from datamodules.shards.frames import StoredImages, UnusableFrame, shrink_and_encode
from datamodules.sources.lerobot.files import Unusable
from datamodules.sources.lerobot.metadata import Entry
from datamodules.sources.lerobot.tables import Table
from datamodules.sources.lerobot.videos import Video
from datamodules.storage import locate

File = TypeVar("File", Table, Video)


def instructions_in(column: np.ndarray, tasks: Mapping[int, str]) -> list[str]:
    """From text, or from indices into the table of tasks. Text with no letter or digit is no instruction."""
    values = column.reshape(len(column), -1)[:, 0].tolist()
    texts = {}
    for value in dict.fromkeys(values):
        if not isinstance(value, str) and value not in tasks:
            raise Unusable("invalid values", f"it has task {value:g}, which the table of tasks lacks")
        text = value if isinstance(value, str) else tasks[value]
        texts[value] = text.strip() if any(character.isalnum() for character in text) else ""
    return [texts[value] for value in values]


class _OpenFiles:
    """The table, and each camera's video, that the last episode used. In v3.0 the next mostly uses the same."""

    def __init__(self, folder: UPath) -> None:
        self._folder = folder
        self._files: dict[str, Any] = {}

    def get(self, slot: str, kind: Callable[[UPath, str], File], file: str) -> File:
        if slot in self._files and self._files[slot].file != file:
            self._files.pop(slot).close()
        if slot not in self._files:
            self._files[slot] = kind(self._folder, file)
        return self._files[slot]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


@dataclass(frozen=True, kw_only=True)
class LeRobotReader:
    location: str
    recipe: Recipe
    conventions: Conventions
    tasks: Mapping[int, str]
    image_size: int

    @property
    def views(self) -> dict[str, str]:
        """The field of each view that is kept."""
        return {
            view: key
            for role in self.conventions.cameras
            for view, key in zip(self.conventions.views(role), self.recipe.cameras[role], strict=True)
        }

    def __call__(self, entries: Sequence[Entry]) -> Iterator[Episode | Dropped | Faulty]:
        files = _OpenFiles(locate(self.location))
        try:
            for entry in entries:
                try:
                    yield self._episode(entry, files)
                except ValueError as error:
                    files.close()  # A decoder that has failed cannot go on to the next episode.
                    reason = error.reason if isinstance(error, Unusable) else "invalid values"
                    yield Faulty(reason, f"episode {entry.index}: {error}")
        finally:
            files.close()

    def _episode(self, entry: Entry, files: _OpenFiles) -> Episode | Dropped:
        recipe = self.recipe
        if entry.length <= 0:
            return Dropped("too short")
        table = files.get("", Table, entry.table)
        keys = ["timestamp", recipe.instruction, *recipe.numeric_keys, *(rule.key for rule in recipe.drop)]
        steps = table.columns(entry, keys)
        for rule in recipe.drop:
            if any(rule.matches(value) for value in steps[rule.key].ravel()):
                return Dropped(rule.reason)
        if not (kept := recipe.kept_steps(steps)):
            return Dropped("too short")
        texts = instructions_in(steps[recipe.instruction][kept.start : kept.stop], self.tasks)
        texts = [text or recipe.default_instruction or "" for text in texts]
        if not any(texts):
            return Dropped("no instruction")
        timestamps = steps["timestamp"][:, 0]
        if not (np.isfinite(timestamps).all() and (np.diff(timestamps) >= 0).all()):
            raise Unusable("damaged table", f"its timestamps in {entry.table} are not in order")
        actions, state = recipe.actions(steps), recipe.states(steps)
        frames = {view: self._frames(entry, key, timestamps, files) for view, key in self.views.items()}
        return Episode(
            name=f"episode {entry.index}",
            actions=actions,
            state=state,
            instruction=texts[0],
            later_instructions={step: texts[step] for step in range(1, len(texts)) if texts[step] != texts[step - 1]},
            images=StoredImages({view: jpegs[kept.start : kept.stop] for view, jpegs in frames.items()}),
            held_out=entry.held_out,
            metadata={"episode_index": entry.index},
        )

    def _frames(self, entry: Entry, key: str, timestamps: np.ndarray, files: _OpenFiles) -> list[bytes]:
        resize, bgr = self.conventions.resize, self.recipe.colour_order == "bgr"
        if span := entry.videos.get(key):
            frames = files.get(key, Video, span.file).frames(span, timestamps, self.image_size, resize)
            return [images.encode(frame, bgr=bgr) for frame in frames]
        try:
            encoded = files.get("", Table, entry.table).images(entry, key)
            return shrink_and_encode(encoded, self.image_size, resize, images.JPEG_QUALITY, bgr=bgr)
        except UnusableFrame as error:
            raise Unusable("undecodable image", f"frame {error.step} of {key} is unusable: {error}") from None
