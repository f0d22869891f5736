"""CALVIN (Mees et al., 2022): chains of five instructions, in the real simulator from the user's checkout."""

from dtp.evaluation.calvin.simulator import Calvin

__all__ = ["Calvin"]
