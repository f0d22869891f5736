"""Small real policies with random weights, and the two kinds of client."""

import asyncio
import contextlib

import numpy as np
import torch
from websockets.sync.client import connect

from datamodules.conventions import Conventions
from datamodules.normalise import Embodiment, Statistics
from datamodules.window import Window
from dtp import Policy
from dtp.model import Convolutional, Diffusion, NetworkConfig, QFormerConfig, TrunkConfig, Words
from dtp.policy.saved import PolicySpec, SavedPolicy
from dtp.serving.wire import pack_openpi, unpack

SOURCE = "/private/folder/policy"
NETWORK = NetworkConfig(
    text=Words(),
    vision=Convolutional(stride=8, regions=32),
    qformer=QFormerConfig(queries=2, layers=1, heads=4, mlp_ratio=2),
    trunk=TrunkConfig(width=64, layers=1, heads=4, hidden=128),
    head=Diffusion(prediction="action", steps=2),
)


def statistics(size, high):
    return Statistics(
        mean=[0] * size,
        std=[high] * size,
        **dict.fromkeys(("min", "q01"), [-high] * size),
        **dict.fromkeys(("max", "q99"), [high] * size),
    )


def random_policy(conventions=None, *, execute=3, ensemble=None, device="cpu", **window):
    """Its actions depend on every input. `conventions` is whole, or a dict of changes."""
    window = Window(**{"image_size": 32, "horizon": 10} | window)
    if not isinstance(conventions, Conventions):
        usual = {"name": "arm", "robot": "an arm", "control_hz": 10, "state_size": 8, "depth": window.depth or None}
        conventions = Conventions(**usual | {"cameras": dict.fromkeys(window.cameras, (1,))} | (conventions or {}))
    body = Embodiment(
        conventions=conventions,
        action_statistics=statistics(len(conventions.action.names), 0.03),
        state_statistics=statistics(conventions.state_size, 1),
    )
    spec = PolicySpec(window=window, network=NETWORK.plain(), embodiments={conventions.name: body}, execute=execute)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        network = spec.build(NETWORK)
        for weight in network.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return Policy(SavedPolicy(spec, network.state_dict(), SOURCE), device=device, ensemble=ensemble)


def frame(seed, shape=(24, 40, 3)):
    return np.random.default_rng(seed).integers(1, 256, size=shape, dtype=np.uint8)


def acted(policy, steps, seed=0):
    """What the policy does locally, for these arguments of `act`."""
    policy.reset(seed)
    return np.array([policy.act(*step) for step in steps])


class OpenpiClient(contextlib.ExitStack):
    """Behaves as the makers' does, which is not on PyPI. `test_makers_openpi.py` runs theirs."""

    def __init__(self, server, path="/openpi", **options):
        super().__init__()
        self.socket = self.enter_context(connect(server.url + path, compression=None, proxy=None, **options))
        self.metadata = unpack(self.socket.recv(10))

    def infer(self, observation):
        self.socket.send(pack_openpi(observation) if isinstance(observation, dict) else observation)
        if isinstance(reply := self.socket.recv(10), str):
            raise RuntimeError(reply)
        return unpack(reply)["actions"]


def through_harness(url, observations, benchmark=None, task=None):
    """One episode through the makers' client: its actions, and the server's `hello`."""
    from vla_eval.connection import Connection

    async def play():
        connection = Connection(url, timeout=10, max_retries=1)
        try:
            await connection.connect(benchmark=benchmark)
            await connection.start_episode({"task": task or {}})
            actions = [(await connection.act(observation))["actions"] for observation in observations]
            await connection.end_episode({"metrics": {}, "steps": len(actions), "elapsed_sec": 0.0})
            return np.array(actions), connection.server_info
        finally:
            await connection.close()

    return asyncio.run(play())
