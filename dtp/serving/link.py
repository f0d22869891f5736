"""A client's connection to a policy server of either protocol."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal, TypeAlias
from urllib.parse import urlsplit

from datamodules.errors import InputError, import_extra
from dtp.serving.options import KEY_VARIABLE, check_key
from dtp.serving.wire import HARNESS_VERSION, MAX_MESSAGE_BYTES, open_envelope, pack_harness, pack_openpi, unpack

websockets = import_extra("websockets", "serve")
_client = import_extra("websockets.sync.client", "serve")

Protocol: TypeAlias = Literal["openpi", "vla-eval"]

SILENCE_SECONDS = 2.0
"""A server that has not spoken by then is waiting for the harness's `hello`."""


def public_address(url: str) -> str:
    """Without the password or the query, either of which may be a secret."""
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 (raises if it is not a number)
    except ValueError:
        raise InputError("A served policy's address must be ws://HOST:PORT, or wss://HOST:PORT.") from None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


class Link:
    protocol: Protocol
    metadata: dict[str, Any]
    """openpi's first message, or the harness's answer to `hello`."""

    def __init__(self, url: str, protocol: Protocol | None, timeout: float) -> None:
        self.address, self._timeout, self._seq = public_address(url), timeout, itertools.count(1)
        key = None if urlsplit(url).password else os.environ.get(KEY_VARIABLE)
        self._open = ExitStack()
        with self._explained():
            dialled = _client.connect(
                url,
                additional_headers={"Authorization": f"Api-Key {check_key(key)}"} if key else None,
                compression=None,
                max_size=MAX_MESSAGE_BYTES,
                # The makers' servers answer neither a handshake nor a ping while the model runs.
                open_timeout=timeout,
                ping_interval=None,
                close_timeout=1,
                proxy=None,
            )
            self._socket = self._open.enter_context(dialled)
        try:
            self._greet(protocol)
        except BaseException:
            self.close()
            raise

    def send(self, payload: dict[str, Any], kind: str = "observation") -> None:
        data = pack_openpi(payload) if self.protocol == "openpi" else pack_harness(kind, payload, next(self._seq))
        with self._explained():
            self._socket.send(data)

    def receive(self) -> dict[str, Any]:
        with self._explained():
            message = self._read(self._socket.recv(self._timeout))
        if self.protocol == "openpi":
            return message
        envelope = open_envelope(message)
        if envelope.type == "error":
            raise self._refusal(str(envelope.payload.get("error")))
        return envelope.payload

    def close(self) -> None:
        self._open.close()

    def _greet(self, protocol: Protocol | None) -> None:
        self.protocol = protocol or "vla-eval"
        if protocol is None:
            with self._explained(), suppress(TimeoutError):
                self.metadata, self.protocol = self._read(self._socket.recv(SILENCE_SECONDS)), "openpi"
                return
        if self.protocol == "vla-eval":
            self.send({"harness_version": "dtp", "protocol_version": HARNESS_VERSION}, "hello")
        try:
            self.metadata = self.receive()
        except InputError as error:
            raise InputError(f"{error} It was spoken to as {self.protocol}: see --remote protocol=NAME.") from None

    def _read(self, data: bytes | str) -> dict[str, Any]:
        if isinstance(data, str):
            raise self._refusal(data)
        try:
            return unpack(data)
        except InputError as error:
            raise InputError(f"{self.address} sent what is not a policy's reply. {error}") from None

    def _refusal(self, text: str) -> InputError:
        """Only the end, since openpi's server sends a whole traceback."""
        last = text.strip().splitlines()[-1 if text.startswith("Traceback") else 0 :]
        shown = "".join(each if each.isprintable() else " " for each in " ".join(last)[:2000])
        return InputError(f"{self.address} refused a request: {shown}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise InputError(
                f"{self.address} did not answer within {self._timeout:g} s. To wait longer: --remote timeout=SECONDS."
            ) from None
        except websockets.InvalidStatus as error:
            status = error.response.status_code
            advice = f" Put its key in the variable {KEY_VARIABLE}." * (status in (401, 403))
            raise InputError(f"{self.address} refused the connection, with HTTP {status}.{advice}") from None
        except websockets.InvalidURI:
            raise InputError(f"{self.address} is not of the form ws://HOST:PORT.") from None
        except websockets.ConnectionClosed as error:
            raise InputError(
                f"{self.address} closed the connection ({error}). The same command continues once it is back."
            ) from None
        except (OSError, websockets.WebSocketException) as error:
            raise InputError(f"No policy server answers at {self.address}: {error}") from None
