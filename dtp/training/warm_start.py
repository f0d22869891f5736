"""`--init_from`: takes the weights that fit from another policy, and says exactly what it did."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping

from torch import Tensor

from datamodules.errors import InputError
from datamodules.folder import differences
from dtp.model import Network
from dtp.policy.saved import PolicySpec, SavedPolicy

log = logging.getLogger(__name__)


def initialise(network: Network, spec: PolicySpec, earlier: SavedPolicy | None) -> list[str]:
    """Returns the weights that `earlier` lacks. Encoders that it does not fill start from their pretrained ones."""
    own, offered = network.state_dict(), _offered(earlier, spec) if earlier else {}
    fitting = {name: tensor for name, tensor in offered.items() if name in own and tensor.shape == own[name].shape}
    if earlier is not None and not any(name.startswith("trunk.blocks.") for name in fitting):
        listed = "".join(f"\n  {line}" for line in differences(earlier.spec.network, spec.network, "network")[:12])
        raise InputError(f"The trunk of {earlier.source} does not fit this network. Use its sizes:{listed}")
    resized = {
        name: _overlap(offered[name], own[name])
        for name in own
        if name.startswith("head.") and name not in fitting and name in offered and offered[name].ndim == own[name].ndim
    }
    new = [name for name in own if name not in fitting | resized]
    for prefix, encoder in network.encoders().items():
        if any(name.startswith(f"{prefix}.") and not name.startswith(f"{prefix}.depth.") for name in new):
            encoder.load_pretrained()
    if earlier is not None:
        network.load_state_dict(fitting | resized, strict=False)
        log.info("Starting from the weights of %s, with a new optimiser.", earlier.source)
        log.info("  Loaded: %s", _summary(fitting, own))
        for camera in spec.window.cameras:
            if camera not in earlier.spec.window.cameras and any(f"vision.{camera}." in name for name in fitting):
                log.info("  Copied: vision.%s, from vision.%s", camera, earlier.spec.window.cameras[0])
        if resized:
            log.info("  Resized, keeping the leading rows and columns: %s", ", ".join(resized))
        log.info("  New: %s", _summary(new, own))
        log.info("  Not used: %s", _summary((name for name in offered if name not in fitting | resized), offered))
        log.info("  Changed:%s", "".join(f"\n    {line}" for line in _changes(earlier.spec, spec)) or " nothing")
    return new


def _offered(earlier: SavedPolicy, spec: PolicySpec) -> dict[str, Tensor]:
    """A new camera gets a copy of the first camera's encoder, whose features the Q-Former has learned to read."""
    offered, first = dict(earlier.weights), f"vision.{earlier.spec.window.cameras[0]}."
    for camera in spec.window.cameras:
        if camera not in earlier.spec.window.cameras:
            copied = (name for name in earlier.weights if name.startswith(first))
            offered |= {f"vision.{camera}.{name.removeprefix(first)}": earlier.weights[name] for name in copied}
    return offered


def _overlap(earlier: Tensor, new: Tensor) -> Tensor:
    """For another action size or horizon. The trunk has learned to denoise the leading columns, whatever they mean."""
    shared, result = tuple(map(slice, map(min, earlier.shape, new.shape))), new.clone()
    result[shared] = earlier[shared]
    return result


def _summary(names: Iterable[str], tensors: Mapping[str, Tensor]) -> str:
    sizes = Counter[str]()
    for name in names:
        sizes[".".join(name.split(".")[: 2 if name.startswith("vision.") else 1])] += tensors[name].numel()
    return ", ".join(f"{part} ({size:,})" for part, size in sizes.items()) or "nothing"


def _changes(before: PolicySpec, after: PolicySpec) -> list[str]:
    old, new = before.plain(), after.plain()
    lines = [line for key in ("window", "network", "execute") for line in differences(old[key], new[key], key)]
    for name, embodiment in after.embodiments.items():
        if name not in before.embodiments:
            lines.append(f"statistics: those of {name} replace those of {', '.join(before.embodiments)}")
        elif embodiment != before.embodiments[name]:
            lines += differences(old["embodiments"][name], new["embodiments"][name], name)
    return lines
