"""`dtp serve`: one port, which answers both protocols and their health checks."""

import asyncio
import base64
import contextlib
import dataclasses
import hmac
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, Self

from datamodules.errors import InputError, import_extra
from datamodules.storage import Location
from dtp.policy.policy import Policy
from dtp.serving import harness, openpi
from dtp.serving.options import ServerOptions
from dtp.serving.service import Service
from dtp.serving.wire import MAX_MESSAGE_BYTES

if TYPE_CHECKING:
    from websockets.asyncio.server import ServerConnection
    from websockets.http11 import Request, Response

websockets = import_extra("websockets", "serve")
log = logging.getLogger(__name__)

OPENPI_PATH, HARNESS_PATH = "/openpi", "/vla-eval"
FIRST_WORD_SECONDS = 0.3
"""On any other path, a client that speaks within this time is the harness's, and one that waits is openpi's."""
MAX_CONNECTIONS = 512
MAX_FRAME_BYTES = 4 * MAX_MESSAGE_BYTES
"""Up to this, an oversized message is read, to be answered in its protocol. Beyond it the connection is closed."""
_HEALTH = {"/healthz": ("OK\n", "text/plain"), "/health": ('{"status": "ok"}\n', "application/json")}
_QUIET = logging.Logger("websockets", logging.CRITICAL)  # It logs a traceback for every stray connection.


def serve(policy: Policy | Location, **options: Any) -> None:
    """Serves until Ctrl-C or SIGTERM. The options are the fields of `ServerOptions`, and those of `Policy.load`."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), Server(policy, **options) as server:
            log.info("%s", server)
            while True:  # A signal that reaches another thread would not end an endless wait.
                time.sleep(0.2)
    finally:
        signal.signal(signal.SIGTERM, previous)
    log.info("Stopped.")


class Server:
    """Serves in the background for the length of a `with` block. It takes the arguments of `serve`."""

    url: str

    def __init__(self, policy: Policy | Location, **options: Any) -> None:
        own = {field.name for field in dataclasses.fields(ServerOptions)}
        given = {name: value for name, value in options.items() if value is not None}
        self.options = ServerOptions(**{name: given.pop(name) for name in own & given.keys()})
        if isinstance(policy, Policy) and given:
            raise InputError(f"{next(iter(given))} is not an option of the server, and the policy is already loaded.")
        self.policy = policy if isinstance(policy, Policy) else Policy.load(policy, **given)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.service = Service(self.policy, self.options)
            stack.callback(self.service.batcher.close)
            loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
            thread = threading.Thread(target=loop.run_forever, name="dtp-server", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(loop.call_soon_threadsafe, loop.stop)

            def run(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
                asyncio.run_coroutine_threadsafe(work(), loop).result()

            # A port that is taken is noticed before the warm-up, but clients are let in only after it.
            run(self._bind)
            stack.callback(run, self._close)
            self.service.batcher.warm_up()
            run(self._listener.start_serving)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def __str__(self) -> str:
        policy, space = self.policy, self.policy.conventions.action
        inputs = [*policy.window.cameras, *(f"{role} depth" for role in policy.window.depth)]
        inputs += [f"a state of {policy.conventions.state_size}"] * policy.window.state
        lines = [
            f"Serving {policy.saved.source} on {policy.device} at {self.url}, to openpi's and vla-eval's clients.",
            f"It reads {', '.join(inputs)}, and gives {space.brief_names} (units: {space.units}).",
        ]
        if openpi.is_stepwise(self.service):
            lines.append(
                "It must see every control step, so openpi's clients get chunks of one action: set their "
                f"action_horizon or replan_steps to 1. {openpi.ONE_FRAME}"
            )
        return "\n".join(lines)

    async def _bind(self) -> None:
        host, port = self.options.host, self.options.port
        try:
            self._listener = await websockets.serve(
                self._talk,
                host,
                port,
                process_request=self._admit,
                compression=None,
                max_size=MAX_FRAME_BYTES,
                max_queue=1,
                ping_timeout=None,  # The harness answers no ping while its simulator loads. TCP notices a dead peer.
                close_timeout=1,
                server_header=None,
                logger=_QUIET,
                start_serving=False,
            )
        except OSError as error:
            cause = (
                error.strerror if isinstance(error, socket.gaierror) or not error.errno else os.strerror(error.errno)
            )
            raise InputError(f"Cannot listen on {host}:{port}: {cause or error}. Change --host or --port.") from None
        address, port = self._listener.sockets[0].getsockname()[:2]
        self.url = f"ws://[{address}]:{port}" if ":" in address else f"ws://{address}:{port}"

    async def _close(self) -> None:
        self._listener.close()
        # A peer that never finishes its handshake, or reads nothing, is not waited for.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._listener.wait_closed(), 2)
        left = asyncio.all_tasks() - {asyncio.current_task()}
        for task in left:
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    def _admit(self, connection: "ServerConnection", request: "Request") -> "Response | None":
        if (path := request.path.partition("?")[0]) in _HEALTH:
            response = connection.respond(HTTPStatus.OK, _HEALTH[path][0])
            del response.headers["Content-Type"]
            response.headers["Content-Type"] = _HEALTH[path][1]
            return response
        if (key := self.options.api_key) is not None:
            if not any(_opens(header, key) for header in request.headers.get_all("Authorization")):
                return connection.respond(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.\n")
        elif "Origin" in request.headers:  # Any web page may dial loopback, and only browsers must send this.
            return connection.respond(HTTPStatus.FORBIDDEN, "A server without an API key refuses web pages.\n")
        if len(self._listener.connections) >= MAX_CONNECTIONS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"The limit is {MAX_CONNECTIONS} clients.\n")
        return None

    async def _talk(self, connection: "ServerConnection") -> None:
        assert connection.request is not None
        path, first = connection.request.path.partition("?")[0].rstrip("/"), None
        with contextlib.suppress(websockets.ConnectionClosed):
            if path not in (OPENPI_PATH, HARNESS_PATH):
                with contextlib.suppress(TimeoutError):
                    first = await asyncio.wait_for(connection.recv(), FIRST_WORD_SECONDS)
            if path == HARNESS_PATH or first is not None:
                await harness.talk(connection, self.service, first)
            else:
                await openpi.talk(connection, self.service)


def _opens(header: str, key: str) -> bool:
    """openpi's client sends `Api-Key`. The harness's has no key, but sends a URL's password as `Basic`."""
    scheme, _, text = header.partition(" ")
    given = text.encode(errors="replace")
    if scheme.lower() == "basic":
        try:
            given = base64.b64decode(given).partition(b":")[2]
        except ValueError:
            return False
    return scheme.lower() in ("api-key", "bearer", "basic") and hmac.compare_digest(given, key.encode())
