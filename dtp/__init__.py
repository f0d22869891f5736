"""Pretrain, evaluate and study Diffusion Transformer Policies."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dtp.evaluation.collection import collect
    from dtp.evaluation.runner import evaluate
    from dtp.inspection.comparison import compare
    from dtp.inspection.report import report
    from dtp.inspection.study import load_results
    from dtp.inspection.windows import score_windows
    from dtp.policy.policy import Policy
    from dtp.policy.saved import export
    from dtp.serving.server import Server, serve
    from dtp.training.commands import fit

__all__ = [
    "Policy",
    "Server",
    "collect",
    "compare",
    "evaluate",
    "export",
    "fit",
    "load_results",
    "report",
    "score_windows",
    "serve",
]

# Imported on first use, so that `dtp --help` and the simulators' processes do not pay for torch.
_HOMES = {
    "Policy": "policy.policy",
    "Server": "serving.server",
    "collect": "evaluation.collection",
    "compare": "inspection.comparison",
    "evaluate": "evaluation.runner",
    "export": "policy.saved",
    "fit": "training.commands",
    "load_results": "inspection.study",
    "report": "inspection.report",
    "score_windows": "inspection.windows",
    "serve": "serving.server",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
