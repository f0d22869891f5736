"""The user's CALVIN checkout: the simulator, the task definitions and the instructions, and which version they are."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from datamodules.errors import InputError

PAPER_VERSION = "1431a46"
VERSIONS = {"9be76ca81de7": "797142c", "364459aaae0a": PAPER_VERSION}
"""The two commits of `calvin_env` that are in use, by a digest of the files that decide a score."""

_CLONE = "git clone --recurse-submodules https://github.com/mees/calvin"
_TASKS = "calvin_models/conf/callbacks/rollout/tasks/new_playtable_tasks.yaml"
_TRAINING = "calvin_models/conf/annotations/new_playtable.yaml"
_VALIDATION = "calvin_models/conf/annotations/new_playtable_validation.yaml"
_ENVIRONMENT = "calvin_env/calvin_env/envs/play_table_env.py"
_DECISIVE = (
    *(_TASKS, _VALIDATION, _ENVIRONMENT, "calvin_env/calvin_env/envs/tasks.py", "calvin_env/data/**/*.urdf"),
    *(f"calvin_env/calvin_env/{part}/**/*.py" for part in ("camera", "robot", "scene")),
    *(f"calvin_env/conf/{part}/*.yaml" for part in ("cameras/cameras", "env", "robot", "scene")),
)


@dataclass(frozen=True)
class Checkout:
    root: Path

    @classmethod
    def find(cls, root: str | os.PathLike[str] | None) -> "Checkout":
        given = root or os.environ.get("CALVIN_ROOT")
        if not given:
            raise InputError(
                f"This needs a CALVIN checkout, but not its dataset. Get one with `{_CLONE}`, "
                "and pass --calvin-root or set CALVIN_ROOT."
            )
        path = Path(given).expanduser().absolute()
        if not (path / _TASKS).is_file():
            near = [other for other in (path.parent, path / "calvin") if (other / _TASKS).is_file()]
            advice = f"Did you mean {near[0]}?" if near else f"Get one with `{_CLONE}`."
            raise InputError(f"{path} is not a CALVIN checkout: it has no {_TASKS}. {advice}")
        if not (path / _ENVIRONMENT).is_file():
            raise InputError(f"{path}/calvin_env is empty. In {path}, run: git submodule update --init calvin_env")
        return cls(path)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """Without the caches, so that another machine reads its own files."""
        return Checkout, (self.root,)

    @cached_property
    def version(self) -> str:
        """Told from the files, so that a source archive is recognised too, and so is an edit."""
        digest = hashlib.sha256()
        for path in sorted({path for pattern in _DECISIVE for path in self.root.glob(pattern)}):
            digest.update(b"".join(path.read_bytes().split()))
        return VERSIONS.get(digest.hexdigest()[:12], f"modified ({digest.hexdigest()[:12]})")

    @cached_property
    def task_definitions(self) -> dict[str, list[Any]]:
        return self._read(_TASKS)["tasks"]

    @cached_property
    def training_instructions(self) -> dict[str, list[str]]:
        return self._read(_TRAINING)

    @cached_property
    def evaluation_instructions(self) -> dict[str, str]:
        return {task: sentences[0] for task, sentences in self._read(_VALIDATION).items()}

    def _read(self, name: str) -> Any:
        return yaml.safe_load((self.root / name).read_bytes())
