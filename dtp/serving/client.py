"""What `dtp eval --policy ws://...` finds at an address: `dtp serve`, or somebody else's policy."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from datamodules.conventions import Conventions
from datamodules.errors import InputError, require_at_least
from datamodules.window import Window
from dtp.serving.adapter import Adapter, RemoteOptions
from dtp.serving.card import ROWS, UNSEEN, Card, digest
from dtp.serving.link import Link
from dtp.serving.remote import RemoteMemory, RemotePolicy
from dtp.serving.wire import numbers


def connect(url: str, conventions: Conventions, options: Mapping[str, Any], execute: int | None) -> RemotePolicy:
    """Somebody else's policy is taken to act by the benchmark's `conventions`, as far as `options` do not adapt it."""
    parsed = RemoteOptions.parse(options, "--remote")
    require_at_least(1, execute=execute)
    link = Link(url, parsed.protocol, parsed.timeout)
    if link.protocol != "openpi" or "dtp" not in link.metadata:
        link.close()
        return _Foreign(url, link, conventions, parsed, execute or 1)
    try:
        if extra := sorted(parsed.model_fields_set - {"protocol", "timeout"}):
            raise InputError(f"{extra[0]} does not apply: {link.address} is `dtp serve`, which describes its policy.")
        policy = _Served(link)
        if execute not in (None, policy.execute):
            raise InputError(f"The served policy executes {policy.execute} actions. Pass --execute to `dtp serve`.")
    except InputError:
        link.close()
        raise
    return policy


class _Served(RemotePolicy):
    """Behind `dtp serve`, which is sent whole batches."""

    def __init__(self, link: Link) -> None:
        card = Card.parse(link.metadata["dtp"], f"The description from {link.address} (is its dtp newer?)")
        super().__init__(card, link.address, {})
        self._link, self._ended = link, list[int]()

    def plan(self, memories: Sequence[RemoteMemory | None]) -> np.ndarray:
        rows = [each and {"memory": each.number, "seed": each.seed, "steps": each.unsent} for each in memories]
        self._link.send({ROWS: {"rows": rows, "ended": self._ended}})
        self._ended = []
        for memory in filter(None, memories):
            memory.unsent = []
        chunks = numbers(self._link.receive().get("actions"), "The policy's action")
        if chunks.shape != (shape := (len(rows), self.window.horizon, len(self.card.conventions.action.names))):
            raise InputError(f"{self._link.address} sent chunks of shape {chunks.shape}, instead of {shape}.")
        return chunks

    def end(self, memory: RemoteMemory) -> None:
        self._ended.append(memory.number)

    def close(self) -> None:
        self._link.close()


class _Foreign(RemotePolicy):
    """Each task gets a connection of its own, which is the only boundary that openpi's protocol has."""

    def __init__(self, url: str, first: Link, conventions: Conventions, options: RemoteOptions, execute: int) -> None:
        if first.protocol == "vla-eval" and execute != 1:
            raise InputError("--execute does not apply: a vla-eval server is sent every step, and keeps its own chunk.")
        self._url, self._protocol, self._timeout = url, first.protocol, options.timeout
        self._adapter = Adapter(options, conventions, first.protocol, first.metadata)
        self._links: dict[RemoteMemory, Link] = {}
        metadata = _plain(first.metadata)
        identity = {
            "weights": UNSEEN,
            "name": options.name or first.address,
            "protocol": first.protocol,
            "metadata": digest(metadata),
            "execute": execute,
            "options": options.model_dump(mode="json", exclude={"name", "protocol"}),
        }
        window = Window(cameras=tuple(self._adapter.cameras), image_size=options.image_size, frames=1, horizon=execute)
        space = conventions.action.model_copy(update={"frame": options.frame or conventions.action.frame})
        card = Card(
            window=window,
            conventions=conventions.model_copy(update={"action": space}),
            identity=identity,
            device="its server",
        )
        super().__init__(card, first.address, {"metadata": metadata} if len(json.dumps(metadata)) < 20_000 else {})

    def plan(self, memories: Sequence[RemoteMemory | None]) -> list[np.ndarray]:
        """All are asked before any is heard, so that a server which batches can."""
        for memory in filter(None, memories):
            step, memory.unsent = memory.unsent[-1], []
            if memory not in self._links:
                link = self._links[memory] = Link(self._url, self._protocol, self._timeout)
                if self._protocol == "vla-eval":
                    link.send({"task": {"name": step["instruction"], "seed": memory.seed}}, "episode_start")
            self._links[memory].send(self._adapter.observation(step["images"], step["instruction"], step["state"]))
        return [
            self._adapter.chunk(self._links[memory].receive(), self.execute) if memory else np.zeros(0)
            for memory in memories
        ]

    def end(self, memory: RemoteMemory) -> None:
        if link := self._links.pop(memory, None):
            if self._protocol == "vla-eval":
                with suppress(InputError):  # The episode is played, whatever has become of the server.
                    link.send({"metrics": {}}, "episode_end")
            link.close()

    def close(self) -> None:
        for memory in list(self._links):
            self.end(memory)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, list):
        return [_plain(each) for each in value]
    is_plain = value is None or isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value))
    return value if is_plain else repr(value)
