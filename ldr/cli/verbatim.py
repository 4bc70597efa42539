"""Paths and column names, which cross Hydra's grammar inside quotes and so arrive as typed."""

import csv
import os
import re
from dataclasses import Field
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from ldr.cli.usage import known_keys
from ldr.errors import LDRError, listing

# These name run folders, which may be named after settings.
_INTERPOLATED = ("out", "init", "run", "hydra.run.dir", "hydra.sweep.dir")
_NEVER_SWEPT = ("out", "data.decimal", "hydra.run.dir", "hydra.sweep.dir")
_PLAIN = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z/][\w./-]*", re.ASCII | re.IGNORECASE)


def keys(command: str) -> set[str]:
    """The settings of a command that are taken as typed."""
    return {key for key, entry in known_keys(command).items() if "verbatim" in entry.metadata}


def for_hydra(command: str, words: list[str], sweeping: bool) -> list[str]:
    """The command line's settings as overrides that Hydra can parse."""
    if bare := [word for word in words if "=" not in word or word.startswith("~")]:
        raise LDRError(
            f"Settings have the form KEY=VALUE, as in data.path=FILE; got {listing(bare)}."
        )
    as_typed = keys(command).union(_INTERPOLATED)

    def override(word: str) -> str:
        key, _, text = word.lstrip("+").partition("=")
        if key not in as_typed:
            return word
        choices = _choices(text) if sweeping and key not in _NEVER_SWEPT else [text]
        texts = choices if key in _INTERPOLATED else map(escaped, choices)
        return f"{key}={','.join(map(_quoted, texts))}"

    return [override(word) for word in words]


def value(text: str, entry: Field[Any]) -> str | list[str] | None:
    """What the text means for this setting."""
    if "list" in str(entry.type) or (entry.type is Any and text.startswith("[")):
        return _split(text[1:-1] if text.startswith("[") and text.endswith("]") else text)
    if entry.type is Any and text in ("", "null"):
        return None
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""  # as Hydra would need
    return text[1:-1] if quoted else text


def escaped(text: str) -> str:
    """Keep OmegaConf from reading an interpolation into a name."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _choices(text: str) -> list[str]:
    if text.startswith("["):
        return re.split(r"(?<=\]),(?=\[)", text)
    return [text] if os.path.exists(text) else _split(text) or [text]  # noqa: PTH110 - never raises


def _split(text: str) -> list[str]:
    quote = '"' if '"' in text or "'" not in text else "'"
    items = next(csv.reader([text], quotechar=quote, skipinitialspace=True), [])
    return [item.strip() for item in items]


def _quoted(text: str) -> str:
    """Only where it must be, since jobs and their folders may be named after their overrides."""
    return text if _PLAIN.fullmatch(text) else QuotedString(text, Quote.single).with_quotes()
