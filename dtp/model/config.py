"""The network's settings, and their plain form in checkpoints and policies."""

import pkgutil
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from datamodules.errors import InputError
from dtp.model.clip import ClipText
from dtp.model.convolutional import Convolutional
from dtp.model.diffusion import Diffusion
from dtp.model.dinov2 import Dinov2
from dtp.model.discrete import Discrete
from dtp.model.flow import Flow
from dtp.model.interfaces import HeadConfig, TextConfig, VisionConfig
from dtp.model.mlp import MlpDiffusion
from dtp.model.qformer import QFormerConfig
from dtp.model.trunk import TrunkConfig
from dtp.model.words import Words

BUILT_IN = {
    f"dtp.model.{kind.__name__}": kind
    for kind in (ClipText, Words, Dinov2, Convolutional, Diffusion, Flow, MlpDiffusion, Discrete)
}
REPLACEABLE = ("text", "vision", "head")


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The defaults are the published network."""

    text: TextConfig = field(default_factory=ClipText)
    vision: VisionConfig = field(default_factory=Dinov2)
    """Each camera gets an encoder of its own."""
    qformer: QFormerConfig = field(default_factory=QFormerConfig)
    trunk: TrunkConfig = field(default_factory=TrunkConfig)
    head: HeadConfig = field(default_factory=Diffusion)
    read_text_padding: bool = False
    """Whether the network reads all 77 text states, as the authors' does, instead of the instruction's own."""

    def plain(self) -> dict[str, Any]:
        plain = asdict(self)
        for name in REPLACEABLE:
            kind = type(getattr(self, name))
            if not is_dataclass(kind):
                raise InputError(f"{kind.__name__} must be a dataclass, so that its settings can be saved.")
            module = "dtp.model" if kind in BUILT_IN.values() else kind.__module__
            plain[name] = {"class_path": f"{module}.{kind.__qualname__}", "init_args": plain[name]}
        return plain

    @classmethod
    def from_plain(cls, plain: dict[str, Any], *, trust: bool = False) -> Self:
        """Without `trust`, refuses to import a class from outside dtp."""
        try:
            values = {field.name: plain[field.name] for field in fields(cls)}
            for name in REPLACEABLE:
                kind = _find_class(plain[name]["class_path"], trust)
                values[name] = TypeAdapter(kind).validate_python(plain[name]["init_args"])
            values |= {"qformer": QFormerConfig(**plain["qformer"]), "trunk": TrunkConfig(**plain["trunk"])}
        except (KeyError, TypeError, ValidationError) as error:
            raise InputError(f"The saved network's settings are not valid: {error}") from None
        return cls(**values)


def _find_class(path: str, trust: bool) -> Any:
    if path in BUILT_IN:
        return BUILT_IN[path]
    if not trust:
        raise InputError(
            f"This policy names {path}, which is not part of dtp, and loading it would run that code. "
            "If you trust it, pass --trust, or trust=True in Python."
        )
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"This policy needs {path}, which cannot be imported: {error}") from None
