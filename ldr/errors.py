"""The error that a user can put right, and the wording shared by its messages."""

from collections.abc import Collection, Iterable
from itertools import islice
from numbers import Real


class LDRError(ValueError):
    """A mistake in the input or the settings. The message names the cause and the remedy."""


def listing(values: Iterable[object], most: int = 8) -> str:
    """The first few values, quoted so that stray spaces and control characters show."""
    shown = [repr(str(value)[:60]) for value in islice(values, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def counted(number: int, noun: str = "") -> str:
    """As in "1 task" and "1,200 tasks"."""
    return f"{number:,} {noun}{'s' * (number != 1)}" if noun else f"{number:,}"


def printable(text: str) -> str:
    """Control characters in a user's text must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def check_choice(setting: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not among the choices, and list those."""
    if value not in choices:
        raise LDRError(f"{setting} must be one of {', '.join(choices)}; got {value!r}.")


def check_at_least(setting: str, value: float | None, least: float) -> None:
    """`None` passes: it asks for the default."""
    if value is not None and not least <= value < float("inf"):
        raise LDRError(f"{setting} must be at least {least:g}; got {value!r}.")


def check_level(level: float) -> None:
    """Refuse what cannot be the probability of an interval."""
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise LDRError(f"level must lie between 0 and 1, as 0.95 does; got {level!r}.")


def check_seed(seed: int) -> None:
    """Refuse a seed that torch or NumPy would not take."""
    if not 0 <= seed < 2**63:
        raise LDRError(f"seed must be at least 0 and below 2**63; got {seed!r}.")
