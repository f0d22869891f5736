import pytest

from dtp import Server
from tests.serving.parts import random_policy


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv("DTP_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "*")  # The makers' clients would otherwise dial loopback through a proxy.


@pytest.fixture(scope="package")
def policy():
    """Two cameras, a state, two frames, and three actions of each chunk."""
    return random_policy(cameras=("primary", "wrist"), state=True)


@pytest.fixture(scope="package")
def one_frame():
    return random_policy(frames=1)


@pytest.fixture
def server(policy):
    with Server(policy, port=0) as server:
        yield server
