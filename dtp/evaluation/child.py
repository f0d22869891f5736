"""An object that lives in a process of its own, so that its crashes, its hangs and its global state stay there."""

import faulthandler
import os
import signal
import traceback
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

import cloudpickle
from loky.backend import get_context

from datamodules.errors import InputError
from datamodules.executor import ONE_THREAD, die_with_parent

HANG_SECONDS = 600


class Crash(RuntimeError):
    """The child raised an exception, whose traceback is the message, or its process ended."""


class Child:
    def __init__(
        self, make: Callable[[], object], environment: Mapping[str, str] | None = None, seconds: float = HANG_SECONDS
    ) -> None:
        """If it works for so many `seconds` with no answer and no `keep_alive`, that is a crash."""
        self._seconds = seconds
        context = get_context("loky")
        self.pipe, theirs = context.Pipe()
        arguments = (theirs, cloudpickle.dumps(make), os.getpid(), seconds)
        self._process = context.Process(target=_serve, args=arguments, env=ONE_THREAD | dict(environment or {}))
        self._process.start()
        theirs.close()
        # Also called on garbage collection, and at exit before multiprocessing waits for its children.
        self.close = Finalize(self, _stop, (self.pipe, self._process), exitpriority=0)

    def send(self, method: str, *arguments: object) -> None:
        """Starts a call, whose result `receive` waits for."""
        with suppress(ConnectionError):  # `receive` reports it.
            self.pipe.send((method, arguments))

    def receive(self) -> Any:
        try:
            answer = self.pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            if self._process.exitcode == -signal.SIGALRM:
                raise Crash(f"it hung, with no progress for {self._seconds:g} s") from None
            raise Crash(f"its process ended with code {self._process.exitcode}") from None
        if isinstance(answer, InputError | Crash):
            raise answer
        return answer

    def call(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.receive()


def _stop(pipe: Connection, process: Any) -> None:
    pipe.close()
    process.join(2)  # Time to release a display or a device.
    if process.is_alive():
        os.kill(process.pid, signal.SIGKILL)
        process.join()


def keep_alive(seconds: float) -> None:
    """Gives this child so long to make progress; 0 is no limit. The kernel ends it then, wherever it is stuck."""
    signal.setitimer(signal.ITIMER_REAL, seconds)


def _serve(pipe: Connection, make: bytes, parent: int, seconds: float) -> None:
    die_with_parent(parent)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM):  # The parent decides when to stop.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, chain=True)  # Shows where it hung.
    try:
        build = cloudpickle.loads(make)
        keep_alive(seconds)
        served = build()
        while True:
            keep_alive(0)
            method, arguments = pipe.recv()
            keep_alive(seconds)
            answer = getattr(served, method)(*arguments)
            # A generator reports its progress, with one answer for each value.
            for each in answer if isinstance(answer, Generator) else [answer]:
                keep_alive(0)  # A parent that is slow to read is no hang.
                pipe.send(each)
                keep_alive(seconds)
    except Exception as error:
        keep_alive(0)
        with suppress(OSError):  # The parent may have gone.
            pipe.send(error if isinstance(error, InputError) else Crash(traceback.format_exc().strip()))
