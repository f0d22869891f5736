"""openpi's own client and server, unmodified. They are not on PyPI: set OPENPI_ROOT to a checkout."""

import os
import runpy
import socket
import threading
from pathlib import Path

import numpy as np
import pytest

import dtp
from dtp import Server
from tests.conftest import wait_for
from tests.serving.parts import acted, frame

pytestmark = pytest.mark.skipif("OPENPI_ROOT" not in os.environ, reason="needs openpi's checkout at OPENPI_ROOT")


@pytest.fixture
def checkout(monkeypatch):
    root = Path(os.environ["OPENPI_ROOT"])
    monkeypatch.syspath_prepend(root / "packages/openpi-client/src")
    return root


@pytest.mark.parametrize(("served", "horizon"), [("one_frame", 3), ("policy", 1)])
def test_their_client_and_broker_get_the_policys_own_actions(checkout, served, horizon, request):
    from openpi_client.action_chunk_broker import ActionChunkBroker
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    policy = request.getfixturevalue(served)
    steps = [({"primary": frame(n), "wrist": frame(50 + n)}, "lift", np.full(8, n / 9)) for n in range(9)]
    sent = [
        {"observation/image": images["primary"], "observation/wrist_image": images["wrist"], "observation/state": state}
        | {"prompt": prompt, "noise_seed": np.int64(0)}
        for images, prompt, state in steps
    ]
    with Server(policy, port=0, api_key="secret") as server:
        client = WebsocketClientPolicy("127.0.0.1", int(server.url.rpartition(":")[2]), api_key="secret")
        broker = ActionChunkBroker(client, horizon)
        actions = [broker.infer(observation)["actions"] for observation in sent]
        with pytest.raises(RuntimeError, match="--camera primary=KEY"):
            client.infer({"prompt": "lift"})

    np.testing.assert_array_equal(actions, acted(policy, steps))


def test_a_policy_on_their_server_is_scored_with_no_options(checkout, tmp_path):
    class Rising:
        def infer(self, observation):
            assert (
                observation["observation/image"].shape == observation["observation/wrist_image"].shape == (224, 224, 3)
            )
            return {"actions": np.tile([0, 0, 0.01, 0, 0, 0, 1], (25, 1))}

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    makers = runpy.run_path(checkout / "src/openpi/serving/websocket_policy_server.py")
    threading.Thread(target=makers["WebsocketPolicyServer"](Rising(), *address).serve_forever, daemon=True).start()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    wait_for(is_listening)
    results = dtp.evaluate("tabletop", f"ws://127.0.0.1:{address[1]}", tmp_path, episodes=2, workers=1, execute=25)

    np.testing.assert_array_equal(results.rollout(1).actions, np.tile([0, 0, 0.01, 0, 0, 0, 1], (50, 1)))
