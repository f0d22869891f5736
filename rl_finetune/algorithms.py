"""The eight algorithms, as choices of an actor head and a backup."""

from typing import Literal, NamedTuple

from datamodules.errors import unknown


class Algorithm(NamedTuple):
    head: Literal["direct", "diffusion", "consistency"]
    soft: bool
    """The soft backup and a learned variance; otherwise TD3's backup and a fixed one."""
    hybrid: bool
    """Whether it chooses a contact point on a cloud. Otherwise the state is the only candidate."""


ALGORITHMS = {
    "hacman": Algorithm("direct", soft=False, hybrid=True),
    "hybriddiff-td3": Algorithm("diffusion", soft=False, hybrid=True),
    "hybridcon-td3": Algorithm("consistency", soft=False, hybrid=True),
    "hysac": Algorithm("direct", soft=True, hybrid=True),
    "diff-hysac": Algorithm("diffusion", soft=True, hybrid=True),
    "con-hysac": Algorithm("consistency", soft=True, hybrid=True),
    "diffsac": Algorithm("diffusion", soft=True, hybrid=False),
    "consac": Algorithm("consistency", soft=True, hybrid=False),
}


def find_algorithm(name: str) -> Algorithm:
    if name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name]
