"""What an evaluation must know of a policy. A server sends it, so it holds no path."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, Any, Self

from datamodules.conventions import Conventions
from datamodules.record import Record
from datamodules.window import Window

if TYPE_CHECKING:
    from dtp.policy.policy import Policy

ROWS = "dtp/rows"
"""The key of a request that is a whole batch, which a server with a card takes."""
UNSEEN = "unseen"
"""In place of the digest of weights that are on somebody else's server."""


class Card(Record):
    window: Window
    conventions: Conventions
    identity: dict[str, Any]
    """All that decides its actions. Results are continued only by a policy with the same."""
    device: str
    step: int | None = None
    scenes: tuple[str, ...] | None = None
    """Those of a benchmark that it was trained in, if that is known."""
    scripted_data: bool = False

    @classmethod
    def of(cls, policy: Policy) -> Self:
        saved = policy.saved
        identity = {
            "weights": saved.digest,
            "spec": digest(saved.spec.plain()),
            "dataset": policy.dataset,
            "execute": policy.execute,
            "steps": getattr(policy.config.head, "steps", None),
        }
        return cls(
            window=policy.window,
            conventions=policy.conventions,
            identity=identity | ({"ensemble": policy.ensemble} if policy.ensemble else {}),
            device=str(policy.device),
            step=saved.step,
            scenes=saved.spec.scenes,
            scripted_data=any(body.conventions.scripted for body in saved.spec.embodiments.values()),
        )


def is_address(policy: object) -> bool:
    return isinstance(policy, str) and policy.startswith(("ws://", "wss://"))


def digest(plain: object) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]
