"""The one exception that means "fix your input", and helpers that word it."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """A mistake that the user can fix. The command line prints it without a traceback."""


def suggest(given: str, choices: Iterable[str]) -> str:
    """A sentence that names the closest choice, or nothing if none is close."""
    closest = difflib.get_close_matches(given, list(choices), n=1)
    return f" Did you mean {closest[0]!r}?" if closest else ""


def unknown(what: str, given: str, choices: Iterable[str]) -> InputError:
    names = sorted(choices)
    return InputError(f"Unknown {what} {given!r}.{suggest(given, names)} Choices: {', '.join(names) or 'none'}.")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise InputError(f"This needs {module}. In the dtp checkout, run: pip install '.[{extra}]'") from None


def require_positive(config: object, *fields: str) -> None:
    """Checks those of a config's fields that are set."""
    for field in fields:
        value = getattr(config, field)
        if value is not None and not value > 0:
            raise InputError(f"{field} of {type(config).__name__} must be above 0, got {value}.")


def require_at_least(lowest: int, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not lowest <= value < float("inf"):
            raise InputError(f"{name} must be at least {lowest}, got {value}.")
