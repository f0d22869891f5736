"""`dtp eval --policy ws://...`, against `dtp serve` and against other people's servers."""

import contextlib
import json
import socket
import threading

import numpy as np
import pytest
import vla_eval
from vla_eval.model_servers.predict import PredictModelServer
from vla_eval.specs import GRIPPER_CLOSE_POS
from websockets.sync.server import serve

import dtp
from datamodules import InputError
from dtp import Server
from dtp.cli.main import main
from dtp.evaluation.tabletop import Tabletop
from dtp.serving import link
from dtp.serving.adapter import Adapter, RemoteOptions
from dtp.serving.wire import pack_openpi, unpack
from tests.serving.parts import OpenpiClient, frame, random_policy

MOTION = [0.5, -0.25, 0.125, 0, 0, 1]


@pytest.fixture(scope="module")
def arm():
    inputs = {"cameras": ("primary", "wrist"), "depth": ("wrist",), "state": True, "image_size": 16}
    return random_policy(
        Tabletop.conventions.model_copy(update={"depth": ("wrist",)}), execute=5, ensemble=0.5, **inputs
    )


def test_a_served_policy_gives_the_same_episodes_bit_for_bit(arm, tmp_path):
    how = {"episodes": 3, "batch_size": 2, "seed": 4, "workers": 1}
    local = dtp.evaluate("tabletop", arm, tmp_path / "local", **how)
    with Server(arm, port=0, api_key="secret") as server:
        with pytest.raises(InputError, match=r"HTTP 401.*DTP_API_KEY"):
            dtp.evaluate("tabletop", server.url, tmp_path / "served", **how)
        served = dtp.evaluate("tabletop", server.url.replace("//", "//dtp:secret@"), tmp_path / "served", **how)

    for episode in range(3):
        np.testing.assert_array_equal(served.rollout(episode).actions, local.rollout(episode).actions)
        np.testing.assert_array_equal(served.rollout(episode).states, local.rollout(episode).states)
    assert served.summary == local.summary | {"source": server.url}
    with pytest.raises(InputError, match=r"server does not allow.*at\(step, policy\)"):
        dtp.load_results(served.path).episode(0).at(1)


def test_what_does_not_fit_is_refused_before_any_episode(arm, one_frame, tmp_path):
    with socket.socket() as unused, Server(arm, port=0) as server, Server(one_frame, port=0) as other:
        unused.bind(("127.0.0.1", 0))
        url = f"{server.url}/openpi"
        cases = {
            "robot: the policy has an arm": (f"{other.url}/openpi", {}),
            "Pass --execute to `dtp serve`": (url, {"execute": 2}),
            "steps cannot be set": (url, {"steps": 2}),
            "gripper does not apply": (url, {"remote": {"gripper": [1, 0]}}),
            "Did you mean 'gripper'": (url, {"remote": {"griper": [1, 0]}}),
            "--ray does not apply": (url, {"ray": "auto"}),
            "--remote applies only": ("scripted", {"remote": {"scale": 1}}),
            "No policy server answers": (f"ws://127.0.0.1:{unused.getsockname()[1]}", {}),
            "must be ws://HOST:PORT": ("ws://127.0.0.1:port", {}),
        }
        for cause, (policy, options) in cases.items():
            with pytest.raises(InputError, match=cause):
                dtp.evaluate("tabletop", policy, tmp_path / "results", **options)
    assert not (tmp_path / "results").exists()


def test_a_malformed_batch_is_refused(one_frame):
    row = {
        "memory": 0,
        "seed": 0,
        "steps": [{"images": {"primary": frame(0)}, "instruction": "", "state": None, "depths": {}}],
    }
    cases = {
        "allows 2": [row, None, None],
        "of its own": [row, row],
        "at least one": [None],
        "steps": [row | {"steps": []}],
    }
    with Server(one_frame, port=0, max_batch=2) as server:
        for cause, rows in cases.items():
            with OpenpiClient(server) as client, pytest.raises(RuntimeError, match=cause):
                client.infer({"dtp/rows": {"rows": rows, "ended": []}})


@contextlib.contextmanager
def openpi_server(reply):
    """Yields its address, and the observations of each connection."""
    heard = []

    def talk(connection):
        connection.send(pack_openpi({"reset_pose": np.zeros(2)}))
        heard.append(own := [])
        for data in connection:
            own.append(unpack(data))
            connection.send(reply if isinstance(reply, str) else pack_openpi(reply))

    with serve(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}", heard


def test_an_openpi_policy_is_adapted_scored_diagnosed_and_compared(tmp_path):
    chunk = np.array([[*MOTION, grip, 99] for grip in (1, -1) * 6])
    options = ["name=<b>pi</b>", "image_size=16", "columns=[0,1,2,3,4,5,6]", "scale=0.01", "gripper=[1, -1]"]
    options += ["cameras={wrist: images.hand}", "channels_first=true", "state={joints: [0, 1], grip: [7]}"]
    with openpi_server({"actions": chunk}) as (url, heard):
        command = ["eval", "tabletop", "--policy", url, "--out", str(tmp_path / "pi"), "--episodes=2", "--workers=1"]
        main([*command, "--execute=10", *(f"--remote={option}" for option in options)])
        with pytest.raises(InputError, match="scale"):
            main([*command, "--execute=10", *(f"--remote={option}" for option in [*options, "scale=0.02"])])

    results, (first, second) = dtp.load_results(tmp_path / "pi"), filter(None, heard)
    np.testing.assert_allclose(results.rollout(0).actions[:2], [[*np.divide(MOTION, 100), grip] for grip in (0, 1)])
    start = next(results.replay(0))
    assert (len(first), len(second), first[0]["prompt"]) == (5, 5, results.episodes[0]["tasks"][0]["instruction"])
    np.testing.assert_array_equal(first[0]["images"]["hand"], start.render("wrist", 16).transpose(2, 0, 1))
    np.testing.assert_allclose([*first[0]["joints"], *first[0]["grip"]], start.robot_state()[[0, 1, 7]], 1e-6)
    summary = json.loads((tmp_path / "pi" / "summary.json").read_text())
    assert (summary["policy"]["options"]["gripper"], summary["metadata"]) == ([1, -1], {"reset_pose": [0, 0]})

    dtp.report(results.path, results.path, out=tmp_path / "report.html", clips=0)
    page = (tmp_path / "report.html").read_text()
    assert results.failures.cause.notna().sum() == 2
    assert all(text in page for text in ("Served as &lt;b&gt;pi", "gripper=[1.0, -1.0]", "No clear difference"))


class Counting(PredictModelServer):
    """Its first column is the step of the episode, as the harness counts it."""

    def predict(self, observation, context):
        assert (observation["images"]["primary"].shape, observation["states"].shape) == ((8, 8, 3), (8,))
        return {"actions": np.array([context.step / 1e4, 0, 0, 0, 0, 0, -1])}

    def get_action_spec(self):
        return {"gripper": GRIPPER_CLOSE_POS}

    def get_observation_spec(self):
        return {}


def test_a_policy_on_the_harnesss_own_server_is_told_of_each_episode_and_each_step(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 0.1)
    with vla_eval.serve_background(Counting()) as server:
        with pytest.raises(InputError, match=r"gripper=\[1, -1\]"):
            dtp.evaluate("tabletop", server.url, tmp_path)
        remote = {"gripper": [1, -1], "image_size": 8}
        results = dtp.evaluate("tabletop", server.url, tmp_path, episodes=2, workers=1, remote=remote)

    assert results.settings["policy"]["protocol"] == "vla-eval"
    for episode in range(2):
        np.testing.assert_allclose(results.rollout(episode).actions[:, [0, 6]], [[n / 1e4, 1] for n in range(50)], 1e-6)


def test_a_servers_failure_is_one_line():
    with openpi_server("Traceback (most recent call last):\n  File x\nKeyError: \x1b'state'\n") as (url, _):
        client = link.Link(url, None, 5)
        client.send({})
        with pytest.raises(InputError, match=r"refused a request: KeyError:  'state'$"):
            client.receive()
        client.close()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"other": 1}, "no 'actions'"),
        ({"actions": np.zeros((2, 8))}, "columns="),
        ({"actions": np.zeros((1, 7))}, "--execute is 2"),
        ({"actions": np.full((2, 7), np.nan)}, "not finite"),
        ({"actions": [[0] * 6 + [-1]] * 2}, "gripper=.CLOSED, OPEN"),
        ({"actions": [[*MOTION, 1]] * 2}, "takes metres"),
    ],
)
def test_an_action_that_cannot_be_in_the_benchmarks_convention_names_the_option(reply, cause):
    with pytest.raises(InputError, match=cause):
        Adapter(RemoteOptions(), Tabletop.conventions, "openpi", {}).chunk(reply, 2)
