"""What serving adds to a request, beside the makers' servers around the same policy; or, with --soak, a long run."""

import argparse
import asyncio
import contextlib
import functools
import importlib
import itertools
import multiprocessing
import runpy
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import vla_eval
from vla_eval.connection import Connection
from vla_eval.model_servers.predict import PredictModelServer
from vla_eval.protocol.numpy_codec import set_image_format

from benchmarks.common import print_table, seconds
from dtp import Policy, Server
from dtp.serving.link import Link
from tests.generated import photo
from tests.serving.parts import random_policy

CAMERAS = ("primary", "wrist")
PROMPT = "put the carrot on the plate"
EPISODE_STEPS = 25
TURN = 10
"""Requests in a row by one client."""


def small_policy(frames: int) -> Policy:
    """It plans at every step, and is quick, so that its own jitter does not hide the server's share."""
    torch.set_num_threads(1)  # On few cores, its threads would compete with the clients.
    return random_policy(cameras=CAMERAS, state=True, frames=frames, execute=1)


def pictures(side: int, seed: int) -> dict[str, np.ndarray]:
    return {role: photo((side, side), 2 * seed + n) for n, role in enumerate(CAMERAS)}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    """Of the client and the server together. Other work on the machine disturbs this less."""


class Served(NamedTuple):
    urls: dict[str, str]
    process: psutil.Process
    report: Callable[[], tuple[float, float]]
    """The CPU seconds of that process so far, and the mean batch of `dtp serve`."""


@contextlib.contextmanager
def served(frames: int, *, peers: bool = False, openpi: Path | None = None) -> Iterator[Served]:
    """The servers run in a process of their own, on loopback."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, frames, peers, openpi), daemon=True)
    process.start()
    theirs.close()

    def report() -> tuple[float, float]:
        ours.send(None)
        return ours.recv()

    try:
        yield Served(ours.recv(), psutil.Process(process.pid), report)
    finally:
        process.kill()


def _serve(pipe: Pipe, frames: int, peers: bool, openpi: Path | None) -> None:
    policy = small_policy(frames)

    class Wrapped(PredictModelServer):  # type: ignore[misc]
        def predict(self, observation: dict[str, Any], context: object = None) -> dict[str, Any]:
            return {"actions": policy.act(observation["images"], PROMPT, observation["states"])}

        infer = predict

    with Server(policy, port=0) as server:
        urls = {"dtp": server.url}
        if peers:
            harness = vla_eval.serve_background(Wrapped())
            urls["vla-eval"] = harness.url
        if openpi:
            _openpi_client(openpi)
            makers = runpy.run_path(str(openpi / "src/openpi/serving/websocket_policy_server.py"))
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            reference = makers["WebsocketPolicyServer"](Wrapped(), "127.0.0.1", port)
            threading.Thread(target=reference.serve_forever, daemon=True).start()
            urls["openpi"] = f"ws://127.0.0.1:{port}"
        pipe.send(urls)
        while pipe.recv() is None:
            batcher = server.service.batcher
            pipe.send((time.process_time(), batcher.requests / max(1, batcher.batches)))


def _openpi_client(checkout: Path) -> Any:
    sys.path.append(str(checkout / "packages/openpi-client/src"))
    return importlib.import_module("openpi_client.websocket_client_policy").WebsocketClientPolicy


def overheads(
    sides: tuple[int, ...] = (224, 480), openpi: Path | None = None, repeats: int = 300
) -> dict[int, dict[str, Cost]]:
    """By the pictures' side: the median cost of `Policy.act`, and of a request through a client and a server."""
    policy, state = small_policy(1), np.zeros(8)
    with served(1, peers=True, openpi=openpi) as servers, asyncio.Runner() as runner:
        urls = servers.urls

        def through_harness(connection: Connection, form: Any, observation: dict[str, Any]) -> None:
            set_image_format(form)
            runner.get_loop().run_until_complete(connection.act(observation))

        def through_link(link: Link, observation: dict[str, Any]) -> None:
            link.send(observation)
            link.receive()

        def turn(call: Callable[[], object], count: int) -> Cost:
            before = servers.report()[0] + time.process_time()
            wall = statistics.median(seconds(call) for _ in range(count))
            return Cost(wall, (time.process_time() + servers.report()[0] - before) / count)

        link = Link(f"{urls['dtp']}/openpi", "openpi", 30)
        clients: dict[str, Callable[[Any], object]] = {"dtp's client, dtp serve": functools.partial(through_link, link)}
        for name in ("dtp", "openpi") if openpi else ():
            clients[f"openpi's client, {_server_name(name)}"] = _openpi_client(openpi or Path())(urls[name]).infer
        connections = {name: Connection(urls[name]) for name in ("dtp", "vla-eval")}
        for connection in connections.values():
            runner.run(connection.connect())
            runner.run(connection.start_episode({"task": {}}))
        for form, name in itertools.product(("raw", "png"), connections):
            call = functools.partial(through_harness, connections[name], form)
            clients[f"vla-eval's client ({form}), {_server_name(name)}"] = call

        times: dict[int, dict[str, Cost]] = {}
        for side in sides:
            images = pictures(side, 0)
            observation = {"images": images, "states": state, "task_description": PROMPT}
            calls = {name: functools.partial(client, observation) for name, client in clients.items()}
            direct = {"Policy.act": functools.partial(policy.act, images, PROMPT, state)}
            # The calls take turns. The harness's own PNG encoder takes tens of milliseconds, so it gets fewer.
            turns = [
                {
                    name: turn(call, 1 if "png" in name else TURN)
                    for name, call in (direct | calls).items()
                    if "png" not in name or n % 5 == 0
                }
                for n in range(1 + max(5, repeats // TURN))
            ][1:]
            times[side] = {
                name: Cost(*np.median([each[name] for each in turns if name in each], 0)) for name in direct | calls
            }
        link.close()
        for connection in connections.values():
            runner.run(connection.close())
    return times


def _server_name(name: str) -> str:
    return "dtp serve" if name == "dtp" else "its own server"


def soak(clients: int = 16, duration: float = 600, hertz: float = 5) -> dict[str, float]:
    """Half the clients speak each protocol. Every action is checked against a local run of that episode."""
    policy = small_policy(2)

    def expected(number: int, episode: list[dict[str, np.ndarray]]) -> np.ndarray:
        policy.reset(number)
        return np.array([policy.act(images, f"do task {number}", np.zeros(8)) for images in episode])

    stock = [pictures(224, seed) for seed in range(EPISODE_STEPS + clients)]
    episodes = [stock[number : number + EPISODE_STEPS] for number in range(clients)]
    actions = [expected(number, episode) for number, episode in enumerate(episodes)]
    # What the check would see if the earlier of the two frames were another client's.
    mixed = [expected(n, [stock[n + 2], episodes[n][1]])[1] - actions[n][1] for n in range(clients)]

    def play(url: str, number: int) -> list[tuple[float, float]]:
        path, protocol = (("/openpi", "openpi"), ("/vla-eval", "vla-eval"))[number % 2]
        extras, found = {"states": np.zeros(8), "prompt": f"do task {number}", "noise_seed": number}, []
        while time.monotonic() < end:
            with contextlib.closing(Link(url + path, protocol, 30)) as link:  # type: ignore[arg-type]
                for images, action in zip(episodes[number], actions[number], strict=True):
                    time.sleep(-time.monotonic() % (1 / hertz))  # All at once, as is hardest for the batcher.
                    start = time.monotonic()
                    link.send({"images": images} | extras)
                    error = np.abs(link.receive()["actions"] - action).max()
                    found.append((time.monotonic() - start, float(error)))
        return found

    with served(2) as server, ThreadPoolExecutor(clients) as pool:
        end, megabytes = time.monotonic() + duration, []
        playing = [pool.submit(play, server.urls["dtp"], number) for number in range(clients)]
        for _ in range(100):
            time.sleep(duration / 100)
            megabytes.append(server.process.memory_info().rss / 1e6)
        latencies, errors = np.concatenate([each.result() for each in playing]).T
        return {
            "requests": len(errors),
            "mean batch": server.report()[1],
            "median latency, ms": 1000 * float(np.median(latencies)),
            "99th percentile, ms": 1000 * float(np.quantile(latencies, 0.99)),
            "largest error of an action": float(errors.max()),
            "least error that a mixed-up frame gives": min(float(np.abs(each).max()) for each in mixed),
        } | {
            f"server's memory in tenth {tenth}, MB": round(statistics.median(megabytes[10 * tenth - 10 : 10 * tenth]))
            for tenth in (1, 2, 5, 10)
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--openpi", type=Path, help="a checkout of Physical-Intelligence/openpi")
    parser.add_argument("--repeats", type=int, default=300)
    parser.add_argument("--soak", type=float, nargs="?", const=600, metavar="SECONDS", help="16 clients, at 5 Hz")
    options = parser.parse_args()
    if options.soak:
        print_table(["16 clients", ""], list(soak(duration=options.soak).items()))
        return
    for side, times in overheads(openpi=options.openpi, repeats=options.repeats).items():
        rows = [
            [name, 1000 * own.seconds, *1000 * np.subtract(own, times["Policy.act"])] for name, own in times.items()
        ]
        print_table([f"two pictures of {side} x {side}", "ms", "ms added", "CPU ms added"], rows)


if __name__ == "__main__":
    main()
