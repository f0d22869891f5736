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


def initialise(network: Network, spec: PolicySpec, earlier: SavedPolicy | None) -> None:
    """Encoders that `earlier` does not fill completely start from their pretrained weights."""
    own, offered = network.state_dict(), earlier.weights if earlier else {}
    fitting = {name: tensor for name, tensor in offered.items() if name in own and tensor.shape == own[name].shape}
    new = [name for name in own if name not in fitting]
    if earlier is not None and not any(name.startswith("trunk.blocks.") for name in fitting):
        listed = "".join(f"\n  {line}" for line in differences(earlier.spec.network, spec.network, "network")[:12])
        raise InputError(f"The trunk of {earlier.source} does not fit this network. Use its sizes:{listed}")
    for prefix, encoder in network.encoders().items():
        if any(name.startswith(f"{prefix}.") for name in new):
            encoder.load_pretrained()
    if earlier is None:
        return
    network.load_state_dict(fitting, strict=False)
    log.info("Starting from the weights of %s, with a new optimiser.", earlier.source)
    log.info("  Loaded: %s", _summary(fitting, own))
    log.info("  New: %s", _summary(new, own))
    log.info("  Not used: %s", _summary((name for name in offered if name not in fitting), offered))
    log.info("  Changed:%s", "".join(f"\n    {line}" for line in _changes(earlier.spec, spec)) or " nothing")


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
