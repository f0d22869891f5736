"""Runs a command in a fork of this process, which has done the imports, and disturbs it at a chosen write."""

import gc
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import threading
import traceback
import warnings
from typing import NamedTuple

from tqdm import tqdm

from dtp.cli.main import run as run_dtp
from rl_finetune.cli import run as run_dtp_rl

PROGRAMS = {"dtp": run_dtp, "dtp-rl": run_dtp_rl}
PATIENCE = 90


class Ending(NamedTuple):
    code: int
    output: str
    writes: int
    """How often it opened a file for writing, renamed, linked or deleted in its folder."""


class Attempt:
    def __init__(self, words, folder, *, at=None, send=signal.SIGKILL, delay=0.0, file_limit=None):
        """The whole process group gets the signal just before a write, or `delay` seconds later.

        `at` is the write's number, or a part of the file's name.
        """
        self._writes = multiprocessing.RawValue("i", 0)
        self._output, theirs = os.pipe()
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid:
            os.close(theirs)
            return
        code = 1
        try:
            _detach(theirs)
            if file_limit is not None:
                resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
            self._watch(str(folder), at, send, delay)
            sys.argv = [str(word) for word in words]
            PROGRAMS[words[0]]()
            code = 0
        except SystemExit as stop:
            code = stop.code if isinstance(stop.code, int) else print(stop.code) or 1
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _watch(self, folder, at, send, delay):
        numbers, pid = itertools.count(1), os.getpid()

        def hook(event, arguments):
            nonlocal at
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if not (writes or event in ("os.rename", "os.remove", "os.symlink")) or os.getpid() != pid:
                return
            if (path := str(arguments[event == "os.symlink"])).startswith(folder):
                self._writes.value = number = next(numbers)
                at = number if isinstance(at, str) and at in path else at
                if number == at and delay:
                    threading.Timer(delay, os.killpg, (pid, send)).start()
                elif number == at:
                    os.killpg(pid, send)

        sys.addaudithook(hook)

    def wait_until_stopped(self):
        assert os.WIFSTOPPED(os.waitpid(self.pid, os.WUNTRACED)[1])

    def resume(self):
        os.killpg(self.pid, signal.SIGCONT)

    def wait(self):
        """The output ends only when every process that it started has gone too."""
        with os.fdopen(self._output) as stream:
            output = stream.read()
        return Ending(os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]), output, self._writes.value)


def _detach(output):
    """Makes the fork like a command that a shell started, and one that ends if it hangs."""
    os.setsid()
    gc.freeze()
    tqdm.set_lock(threading.RLock())  # Its own is shared by all forks, and one may be killed while it holds it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(PATIENCE)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1)
    threading.excepthook, sys.unraisablehook = threading.__excepthook__, sys.__unraisablehook__
    warnings.simplefilter("ignore")
