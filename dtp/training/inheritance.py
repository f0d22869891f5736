"""`--inherit`: the config that a fine-tuning run starts from, made of the pretrained policy's and the new data's."""

from typing import Any

from datamodules.errors import InputError
from datamodules.mixture import Mixture
from dtp.model.config import BUILT_IN, REPLACEABLE
from dtp.policy.saved import SavedPolicy


def inherited_config(origin: SavedPolicy, mixture: Mixture) -> dict[str, Any]:
    """The policy's network and window, reading every camera and the state that the data has."""
    spec, offered = origin.spec, [shards.conventions for shards in mixture.datasets.values()]
    for part in REPLACEABLE:
        if (path := spec.network[part]["class_path"]) not in BUILT_IN:
            raise InputError(
                f"{origin.source} names {path}, which is not part of dtp, and inheriting it would run that code. "
                "If you trust it, give the config that it was trained with, and --inherit false."
            )
    stored = {camera for conventions in offered for camera in conventions.cameras}
    preferred = [*spec.window.cameras, "primary", *sorted(stored)]
    window = spec.plain()["window"] | {
        "cameras": [camera for camera in dict.fromkeys(preferred) if camera in stored],
        "depth": [camera for camera in spec.window.depth if any(camera in (own.depth or ()) for own in offered)],
        "state": any(conventions.state_size for conventions in offered),
    }
    return {"data": {"window": window}, "model": {"network": spec.network, "execute": spec.execute}}
