"""A policy at rest: its description and weights, read from a policy folder, a run or a checkpoint."""

import logging
import pickle
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import PositiveInt, SerializerFunctionWrapHandler, field_serializer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from datamodules.errors import InputError
from datamodules.folder import MANIFEST, folders_near, read_manifest
from datamodules.normalise import Embodiment
from datamodules.record import IF_SET, Record
from datamodules.storage import Location, locate, locate_on_disk
from datamodules.window import Window
from dtp.model import Network, NetworkConfig
from dtp.model.pretrained import load_exactly
from dtp.policy.folders import BEST, POLICY, RUN, WEIGHTS, last_checkpoint
from dtp.policy.weights import digest_of, read_weights, write_weights

log = logging.getLogger(__name__)


class PolicySpec(Record):
    """All of a policy but its weights."""

    window: Window
    network: dict[str, Any]
    """A `NetworkConfig` in its plain form, so that reading it imports nothing."""
    embodiments: dict[str, Embodiment]
    """The datasets that it was trained on, in whose units it can act."""
    execute: PositiveInt = 1
    """Actions of each chunk that are executed before the next is predicted, unless the caller chooses."""
    earlier_scenes: tuple[str, ...] | None = IF_SET
    """The `scenes` of the weights that its training started from."""
    added_cameras: tuple[str, ...] | None = IF_SET
    """Those that the weights gained after they had been trained with others."""
    ensemble: float | None = IF_SET
    """As in `Policy.load`, unless the caller chooses."""

    @field_serializer("window", mode="wrap")
    def _without_empty_depth(self, window: Window, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """As `IF_SET` does for a record's fields."""
        return {key: value for key, value in serialise(window).items() if key != "depth" or value}

    def following(self, earlier: "PolicySpec") -> Self:
        """This spec, for weights that start from those of `earlier`."""
        joined = set(earlier.window.cameras) - set(earlier.added_cameras or ())
        added = tuple(camera for camera in self.window.cameras if camera not in joined)
        if added == self.window.cameras:
            added = added[1:]  # The first camera takes the place of those that are gone.
        scenes = None if set(earlier.scenes) <= set(self.scenes) else earlier.scenes
        return self.model_copy(update={"added_cameras": added or None, "earlier_scenes": scenes})

    @property
    def scenes(self) -> tuple[str, ...]:
        """All the scenes of a benchmark that the weights have been trained on."""
        own = [body.conventions.scenes or () for body in self.embodiments.values()]
        return tuple(sorted(set(self.earlier_scenes or ()).union(*own)))

    @property
    def action_size(self) -> int:
        return len(next(iter(self.embodiments.values())).conventions.action.names)

    @property
    def state_size(self) -> int:
        return max(body.conventions.state_size for body in self.embodiments.values()) if self.window.state else 0

    def masked_inputs(self) -> list[str]:
        """A sentence for each dataset that lacks some of the inputs."""
        offered = {name: self.window.within(body.conventions).inputs for name, body in self.embodiments.items()}
        lacking = {name: [each for each in self.window.inputs if each not in own] for name, own in offered.items()}
        return [f"Masked in {name}, which lacks them: {', '.join(own)}." for name, own in lacking.items() if own]

    def build(self, config: NetworkConfig) -> Network:
        optional = self.window.state and not all(body.conventions.state_size for body in self.embodiments.values())
        network = Network(config, self.window, self.action_size, self.state_size, state_optional=optional)
        network.add_cameras(self.added_cameras or ())
        return network


@dataclass(frozen=True, eq=False)
class SavedPolicy:
    spec: PolicySpec
    weights: Mapping[str, Tensor]
    source: str
    step: int | None = None
    """Optimiser steps of training, if known."""

    @classmethod
    def read(cls, location: Location) -> Self:
        """A run stands for its best checkpoint if it selects one, and otherwise for its last."""
        path = locate_on_disk(location, "A policy")
        if path.name in (WEIGHTS, MANIFEST):
            raise InputError(f"{path} is one file of a policy. Give its folder: {path.parent}")
        if path.is_file():
            return cls.from_checkpoint(read_torch_file(path), path)
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a policy folder, a run or a checkpoint.")
        manifest = read_manifest(locate(path))
        if manifest is not None and manifest.kind == RUN.name:
            RUN.open(path, unfinished=True)
            if (last := last_checkpoint(path)) is None:
                raise InputError(f"The run {path} has no checkpoint yet.")
            return cls.read(path / BEST if (path / BEST).exists() else last)
        if manifest is None and (near := folders_near(locate(path), POLICY.name, RUN.name)):
            raise InputError(f"{path} is neither a policy nor a run. Did you mean {near[0]}?")
        settings = POLICY.open(path).manifest.settings
        weights = read_weights(path, settings.get("digest"))
        saved = cls(PolicySpec.parse(settings.get("spec"), path / MANIFEST), weights, str(path), settings.get("step"))
        vars(saved)["digest"] = settings["digest"]  # Just checked, and it takes a second at full size.
        return saved

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any], path: object) -> Self:
        if "dtp" not in checkpoint:
            advice = (
                " For the authors' checkpoints, use `dtp export FILE --preset NAME`."
                if "parameter" in checkpoint
                else ""
            )
            raise InputError(f"{path} is not a dtp checkpoint.{advice}")
        if checkpoint["dtp"]["format_version"] > RUN.version:
            raise InputError(f"{path} was written by a newer dtp. Upgrade dtp.")
        weights = {name.removeprefix("network."): tensor for name, tensor in checkpoint["state_dict"].items()}
        return cls(PolicySpec.parse(checkpoint["dtp"]["spec"], path), weights, str(path), checkpoint["global_step"])

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the weights. A checkpoint and its export have the same."""
        return digest_of(self.weights)

    def network(self, config: NetworkConfig) -> Network:
        with torch.random.fork_rng(devices=[]), _SkipInitialisation():
            network = self.spec.build(config)
        load_exactly(network, self.weights, self.source)
        return network

    def write(self, out: Location) -> None:
        path = locate_on_disk(out, "A policy")
        held = read_manifest(locate(path))
        if held and held.kind == POLICY.name and held.complete and held.settings.get("digest") != self.digest:
            raise InputError(f"{path} already holds another policy. Export to a new folder, or delete that one first.")
        with POLICY.claim(path, {"digest": self.digest, "step": self.step, "spec": self.spec.plain()}) as folder:
            write_weights(path, self.weights)
            folder.update(complete=True)


def checkpoint_header(spec: PolicySpec) -> dict[str, Any]:
    """What a checkpoint holds under `dtp`, beside Lightning's entries."""
    return {"format_version": RUN.version, "spec": spec.plain()}


def export(source: Location, out: Location) -> None:
    """Writes a run or a checkpoint as a self-contained policy folder."""
    saved = SavedPolicy.read(source)
    saved.write(out)
    log.info("Exported %s (step %s) to %s", saved.source, saved.step, out)


def read_torch_file(path: Path) -> dict[str, Any]:
    """Only tensors and plain data are read, so the file cannot run code."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a checkpoint, or is cut short.")
    try:
        # Resolved first: the file is opened twice, and a run that is still training may move `last.ckpt` meanwhile.
        contents = torch.load(path.resolve(), map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        names = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        raise InputError(f"{path} holds more than tensors and plain data, and could run code: {names}") from None
    except (RuntimeError, EOFError) as error:
        raise InputError(f"{path} is not a checkpoint, or is damaged: {error}") from None
    if not isinstance(contents, dict):
        raise InputError(f"{path} is not a checkpoint.")
    return contents


class _SkipInitialisation(TorchFunctionMode):
    """Drawing 336 million weights that are about to be replaced would take longer than reading them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Iterable[type], args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else (kwargs or {})["tensor"]
        return func(*args, **(kwargs or {}))
