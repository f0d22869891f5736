"""The command that serves a policy."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence


def _role_and_key(text: str) -> tuple[str, str]:
    role, _, key = text.partition("=")
    if not (role and key):
        raise ArgumentTypeError(f"expected ROLE=KEY, such as primary=observation/front, got {text!r}")
    return role, key


def serve(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("policy", metavar="POLICY", help="a policy, a run or a checkpoint")
    parser.add_argument("--host", metavar="H", help="default: 127.0.0.1. Any but loopback needs a key or --no-auth")
    parser.add_argument("--port", type=int, metavar="P", help="default: 8000")
    parser.add_argument("--api-key", metavar="KEY", help="better set in DTP_API_KEY, which other users cannot list")
    parser.add_argument("--no-auth", action="store_true", help="let anyone who can reach --host use the policy")
    parser.add_argument("--max-batch", type=int, metavar="N", help="requests computed at once (default: 32)")
    parser.add_argument("--seed", type=int, metavar="S", help="decides the noise (default: 0)")

    clients = parser.add_argument_group("where the clients follow no known convention")
    for option, name, what in (("--camera", "cameras", "picture"), ("--depth", "depths", "depth")):
        summary = f"the key of a camera's {what}; one for each"
        clients.add_argument(
            option, dest=name, action="append", type=_role_and_key, default=[], metavar="ROLE=KEY", help=summary
        )
    clients.add_argument("--state", nargs="+", metavar="KEY", help="the keys that, joined, are the robot's state")
    clients.add_argument("--prompt", metavar="TEXT", help="the instruction for observations that have none")
    clients.add_argument("--gripper", nargs=2, type=float, metavar=("CLOSED", "OPEN"), help="the values to send")
    clients.add_argument("--unchecked", action="store_true", help="serve vla-eval's benchmarks for other robots too")

    acting = parser.add_argument_group("acting")
    acting.add_argument("--device", help="default: a GPU if there is one")
    acting.add_argument("--dataset", help="whose units to act in, if the policy was trained on several")
    acting.add_argument("--execute", type=int, metavar="N", help="actions used of each chunk (default: the policy's)")
    acting.add_argument("--steps", type=int, metavar="N", help="denoising steps (default: the policy's)")
    acting.add_argument(
        "--ensemble", type=float, metavar="W", help="average overlapping chunks, each older one weighing W; 0 is off"
    )
    acting.add_argument("--trust", action="store_true", help="let the policy import classes from outside dtp")
    options = vars(parser.parse_args(arguments))
    from dtp.serving.server import serve

    serve(options.pop("policy"), **options | {name: dict(options[name]) for name in ("cameras", "depths")})
