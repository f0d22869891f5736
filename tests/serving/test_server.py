import json
import os
import signal
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from vla_eval.protocol.messages import unpack_message
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from datamodules import InputError
from dtp import Server
from dtp.cli.main import main
from dtp.serving import openpi, wire
from dtp.serving.options import ServerOptions
from dtp.serving.wire import pack_harness, pack_openpi
from tests.conftest import wait_for
from tests.serving.parts import SOURCE, OpenpiClient, acted, frame, random_policy, through_harness


def episode(length, first=0, instruction="lift the block"):
    """As the arguments of `Policy.act`."""
    return [
        ({"primary": frame(n), "wrist": frame(1000 + n)}, instruction, np.sin(n + np.arange(8.0)))
        for n in range(first, first + length)
    ]


def as_openpi(images, instruction, state):
    pictures = {"observation/image": images["primary"], "observation/wrist_image": images["wrist"]}
    return pictures | {"observation/state": state, "prompt": instruction, "noise_seed": 0}


def as_harness(images, instruction, state):
    return {"images": images, "task_description": instruction, "states": state, "noise_seed": 0}


def through_openpi(server, steps):
    with OpenpiClient(server) as client:
        return np.concatenate([client.infer(as_openpi(*step)) for step in steps])


def test_both_protocols_act_as_the_policy_does_at_one_address(policy, server):
    steps = episode(5) + episode(3, 5, "now push it")
    expected = acted(policy, steps)

    with OpenpiClient(server, path="") as client:
        np.testing.assert_array_equal([client.infer(as_openpi(*step)) for step in steps], expected[:, None])
    np.testing.assert_array_equal(through_harness(server.url, [as_harness(*step) for step in steps])[0], expected)
    assert client.metadata["actions_per_reply"] == 1
    assert "one-frame" in str(server)
    assert not np.allclose(expected[3], acted(policy, [*steps[:2], *episode(1, 50), steps[3]])[3]), "history matters"


def test_an_ensembling_policy_hears_of_every_step():
    policy, steps = random_policy(frames=1, ensemble=0.5), episode(7)
    with Server(policy, port=0) as server:
        np.testing.assert_array_equal(through_openpi(server, steps), acted(policy, steps))


def test_whole_chunks_go_to_a_policy_without_history_or_a_client_that_brings_it(one_frame, policy, server):
    def chunk(policy, steps):
        memory = policy.begin(0)
        for step in steps:
            policy.observe(memory, *step)
        return policy.plan([memory])[0]

    steps = episode(2)
    sent = [as_openpi(*step) for step in steps]
    stacked = {key: np.stack([each[key] for each in sent]) for key in sent[0] if key.startswith("observation/")}
    with Server(one_frame, port=0) as other, OpenpiClient(other) as plain, OpenpiClient(server) as stacking:
        np.testing.assert_array_equal(plain.infer(sent[0]), chunk(one_frame, steps[:1]))
        np.testing.assert_array_equal(stacking.infer(sent[0] | stacked), chunk(policy, steps))


def test_a_restart_or_a_pause_forgets_the_history_and_the_chunk(policy, server, monkeypatch):
    before, after = episode(2), episode(2, 9)
    expected = np.concatenate([acted(policy, before), acted(policy, after)])
    sent = [as_harness(*step) for step in before + after]
    sent[2]["episode_restart"] = True

    np.testing.assert_array_equal(through_harness(server.url, sent)[0], expected)
    with OpenpiClient(server) as client:
        np.testing.assert_array_equal([client.infer(each)[0] for each in sent], expected)
        monkeypatch.setattr(openpi, "PAUSE_SECONDS", 0)
        np.testing.assert_array_equal(client.infer(sent[0])[0], expected[0])


def test_the_harnesss_noise_follows_the_task_and_not_the_connection(server):
    sent = [as_harness(*episode(1)[0]) | {"noise_seed": None}]
    first, again, other = (through_harness(server.url, sent, task={"episode_idx": n})[0] for n in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.fixture
def held(server, monkeypatch):
    """Inference waits for `held.set()`. `held.sizes` has the size of each batch that has begun."""
    event, plan = threading.Event(), server.policy.plan
    event.sizes = []

    def waiting(rows):
        event.sizes.append(len(rows))
        assert event.wait(20)
        return plan(rows)

    monkeypatch.setattr(server.policy, "plan", waiting)
    yield event
    event.set()


def test_waiting_clients_share_a_batch_keep_their_histories_and_health_answers_meanwhile(policy, server, held):
    episodes = [episode(7, 10 * n, f"do task {n}") for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        played = [pool.submit(through_openpi, server, episodes[0])]
        wait_for(lambda: held.sizes)
        played += [pool.submit(through_openpi, server, steps) for steps in episodes[1:]]
        wait_for(lambda: server.service.batcher.waiting == 5)
        address = server.url.replace("ws", "http")
        assert urllib.request.urlopen(f"{address}/healthz", timeout=5).read() == b"OK\n"
        assert json.load(urllib.request.urlopen(f"{address}/health", timeout=5)) == {"status": "ok"}
        held.set()

    assert held.sizes[0] == 1
    assert held.sizes[1] >= 5
    for steps, actions in zip(episodes, played, strict=True):
        np.testing.assert_allclose(actions.result(), acted(policy, steps), atol=1e-5)


@pytest.mark.gpu
def test_on_a_gpu_padded_batches_keep_their_histories():
    policy, episodes = random_policy(device="cuda"), [episode(7, 10 * n, f"do task {n}") for n in range(6)]
    with Server(policy, port=0, max_batch=8) as server, ThreadPoolExecutor(6) as pool:
        played = list(pool.map(lambda steps: through_openpi(server, steps), episodes))

    local = np.array([acted(policy, steps) for steps in episodes])
    distances = np.abs(np.array(played)[:, None] - local).mean((2, 3))
    assert distances.argmin(1).tolist() == list(range(6))
    np.testing.assert_allclose(played, local, atol=0.05)  # Rounded to bfloat16, in batches of other sizes.


def test_a_non_finite_action_is_never_sent_and_fails_no_other_row(policy, server, held, monkeypatch):
    observe = policy.observe

    def overflowing(memory, images, instruction, *others):
        observe(memory, images, instruction, *others)
        if instruction == "overflow":
            memory.history[-1].state[:] = np.nan

    monkeypatch.setattr(policy, "observe", overflowing)
    with ThreadPoolExecutor(3) as pool:
        pool.submit(through_openpi, server, episode(1))
        wait_for(lambda: held.sizes)
        good, bad = (pool.submit(through_openpi, server, episode(1, 0, text)) for text in ("lift", "overflow"))
        wait_for(lambda: server.service.batcher.waiting == 2)
        held.set()

    assert held.sizes == [1, 2, 1, 1]
    np.testing.assert_allclose(good.result(), acted(policy, episode(1, 0, "lift")), atol=1e-6)
    assert "not finite" in str(bad.exception())
    assert SOURCE not in str(bad.exception())


def test_a_bug_and_the_policys_path_stay_on_the_server(server, monkeypatch):
    monkeypatch.setattr(server.policy, "plan", lambda rows: open(SOURCE))  # noqa: PTH123, SIM115
    with OpenpiClient(server) as client, pytest.raises(RuntimeError) as error:
        client.infer(as_openpi(*episode(1)[0]))
    assert str(error.value) == "The server failed on this request. Its log has the cause."
    assert SOURCE not in repr(client.metadata) + repr(through_harness(server.url, [])[1])


GOOD = as_openpi(*episode(1)[0])
BAD = {
    "binary frame": "some text",
    "not valid msgpack": b"\xc1",
    "must be a map": msgpack.packb([1]),
    "limit is 100,000": GOOD | {"extra": np.zeros(100_001, np.uint8)},
    "needs 8 bytes": GOOD | {"extra": {b"__ndarray__": True, b"data": b"1", b"dtype": "<f8", b"shape": [1]}},
    "dtype 'O'": GOOD | {"extra": {"__ndarray__": True, "data": bytes(8), "dtype": "O", "shape": [1]}},
    "uint8 RGB": GOOD | {"observation/image": frame(0) / 255},
    "got NoneType": GOOD | {"observation/image": None},
    "must be a uint8 RGB picture": GOOD | {"observation/image": frame(0, (8, 8))},
    "must have shape": GOOD | {"observation/image": frame(0, (8, 8, 4))},
    "stack every input": GOOD | {"observation/image": frame(0, (5, 8, 8, 3))},
    "--camera wrist=KEY": {key: value for key, value in GOOD.items() if "wrist" not in key},
    "More than one picture": GOOD | {"images": {"cam_high": frame(0)}},
    "state of 8 numbers": GOOD | {"observation/state": np.zeros(7)},
    "several keys hold": GOOD | {"state": np.zeros(8)},
    "not finite": GOOD | {"observation/state": np.full(8, 1e300)},
    "array of numbers": GOOD | {"observation/state": ["a"] * 8},
    "--prompt": GOOD | {"prompt": None},
    "limit is 77": GOOD | {"prompt": "a b " * 50},
    "noise_seed": GOOD | {"noise_seed": -1, "episode_restart": True},
}


def test_a_bad_message_gets_its_protocols_error_and_disturbs_nobody(policy, server, monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 100_000)
    steps = episode(len(BAD))
    with OpenpiClient(server) as bystander, connect(f"{server.url}/vla-eval", proxy=None) as harness:
        for step, action, (cause, bad) in zip(steps, acted(policy, steps), BAD.items(), strict=True):
            with OpenpiClient(server) as client:
                with pytest.raises(RuntimeError, match=cause):
                    client.infer(bad)
                with pytest.raises(ConnectionClosed, match="1011"):
                    client.socket.recv(5)
            harness.send(pack_harness("observation", bad, 7) if isinstance(bad, dict) else bad)
            assert cause in unpack_message(harness.recv(5)).payload["error"]

            harness.send(pack_harness("observation", as_harness(*step), 8))
            reply = unpack_message(harness.recv(5))
            assert reply.seq == 8
            np.testing.assert_array_equal(
                [reply.payload["actions"], bystander.infer(as_openpi(*step))[0]], [action] * 2
            )

        for cause, bad in {"Unknown type": pack_harness("dance", {}, 9), "'type'": pack_openpi({"seq": 9})}.items():
            harness.send(bad)
            reply = unpack_message(harness.recv(5))
            assert (reply.type, reply.seq) == ("error", 9)
            assert cause in reply.payload["error"]


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::"])
def test_an_open_address_needs_a_key_or_an_opt_out(host, monkeypatch):
    with pytest.raises(InputError, match="--no-auth"):
        main(["serve", "nowhere", "--host", host])
    assert ServerOptions(host=host, no_auth=True).api_key is None
    monkeypatch.setenv("DTP_API_KEY", "")
    with pytest.raises(InputError, match="not empty"):
        ServerOptions(host=host)


def test_a_key_is_checked_for_both_clients(policy, monkeypatch):
    monkeypatch.setenv("DTP_API_KEY", "secret")
    with Server(policy, port=0) as server:
        for header in ("", "Api-Key wrong", "Api-Key sécret", "Basic !", "Other secret"):
            with pytest.raises(InvalidStatus, match="401"):
                OpenpiClient(server, additional_headers={"Authorization": header} if header else None)
        with OpenpiClient(server, additional_headers={"Authorization": "Api-Key secret"}) as client:
            assert client.infer(GOOD).shape == (1, 7)
        assert through_harness(server.url.replace("//", "//dtp:secret@"), [GOOD])[0].shape == (1, 7)
        assert urllib.request.urlopen(server.url.replace("ws", "http") + "/health", timeout=5).status == 200


def test_the_default_is_loopback_and_web_pages_are_refused(server):
    assert server.url.startswith("ws://127.0.0.1:")
    with pytest.raises(InvalidStatus, match="403"):
        OpenpiClient(server, origin="http://a-page.invalid")


def test_a_taken_port_and_wrong_options_are_named(policy, one_frame, server):
    cases = {
        "in use": (policy, {"port": int(server.url.rpartition(":")[2])}),
        "Did you mean 'wrist'": (policy, {"cameras": {"wirst": "key"}}),
        "--state does not apply": (one_frame, {"state": ["key"]}),
        "two different": (policy, {"gripper": [1, 1]}),
        "already loaded": (policy, {"execute": 2}),
    }
    threads = threading.active_count()
    for cause, (served, options) in cases.items():
        with pytest.raises(InputError, match=cause), Server(served, **{"port": 0} | options):
            pass
    assert threading.active_count() <= threads


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_until_a_signal_and_says_goodbye(one_frame, number, tmp_path, monkeypatch):
    one_frame.saved.write(tmp_path)
    started, enter = [], Server.__enter__
    monkeypatch.setattr(Server, "__enter__", lambda self: (enter(self), started.append(self))[0])

    def use():
        wait_for(lambda: started, seconds=20)
        with OpenpiClient(started[0]) as client:
            try:
                actions = client.infer({"front": frame(0), "top": frame(1)})
            finally:
                os.kill(os.getpid(), number)
            with pytest.raises(ConnectionClosed, match="1001"):
                client.socket.recv(5)
        return actions

    with ThreadPoolExecutor(1) as pool:
        used = pool.submit(use)
        main(["serve", str(tmp_path), "--port=0", "--camera=primary=top", "--prompt=lift", "--gripper", "80", "-20"])

    expected = acted(one_frame, [({"primary": frame(1)}, "lift")] * 3, seed=[[0, 0]])
    np.testing.assert_allclose(used.result()[:3], expected * [1, 1, 1, 1, 1, 1, -100] + 80 * (np.arange(7) == 6), 1e-5)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    socket.create_server(("127.0.0.1", int(started[0].url.rpartition(":")[2]))).close()
