"""What the person who starts a server may decide."""

import ipaddress
import math
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from datamodules.errors import InputError, require_at_least

KEY_VARIABLE = "DTP_API_KEY"


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    """0 takes any free one."""
    api_key: str | None = field(default_factory=lambda: os.environ.get(KEY_VARIABLE), repr=False)
    no_auth: bool = False
    """Allows an address other than loopback without a key."""
    max_batch: int = 32
    seed: int = 0
    """Decides the noise of clients that bring no seed."""
    cameras: Mapping[str, str] = field(default_factory=dict)
    """The clients' key for a camera role, where no convention finds it."""
    depths: Mapping[str, str] = field(default_factory=dict)
    state: Sequence[str] = ()
    """The clients' keys that, joined, are the state."""
    prompt: str | None = None
    """The instruction for observations that have none."""
    gripper: Sequence[float] | None = None
    """What the clients take for closed and for open. By default, as the policy's robot expects."""
    unchecked: bool = False
    """Serves the harness's benchmarks even if the policy was not trained for their robot."""

    def __post_init__(self) -> None:
        require_at_least(1, max_batch=self.max_batch)
        require_at_least(0, seed=self.seed)
        if not 0 <= self.port < 2**16:
            raise InputError(f"The port must be from 0 to 65535, got {self.port}.")
        if self.gripper is not None and not (len(set(self.gripper)) == 2 and all(map(math.isfinite, self.gripper))):
            raise InputError(f"--gripper takes two different numbers, for closed and open, got {list(self.gripper)}.")
        if self.api_key is not None:
            check_key(self.api_key)
        elif not self.no_auth and not _is_loopback(self.host):
            raise InputError(
                f"Anyone who can reach {self.host or 'this machine'} could use the policy. Set a key, in the variable "
                f"{KEY_VARIABLE} or with --api-key; or, on a network that you trust, pass --no-auth."
            )


def check_key(key: str) -> str:
    if not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise InputError(f"The API key ({KEY_VARIABLE}) must be printable ASCII, not empty, with no space at its ends.")
    return key


def _is_loopback(host: str) -> bool:
    try:
        return bool(host) and all(ipaddress.ip_address(own[4][0]).is_loopback for own in socket.getaddrinfo(host, None))
    except (socket.gaierror, UnicodeError):
        raise InputError(f"The host {host!r} is not an address, or a name that resolves.") from None
