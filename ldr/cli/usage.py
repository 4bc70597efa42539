"""The text of `--help`, made from the schema so that the two cannot part."""

import inspect
from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from typing import Any

from ldr.cli.settings import COMMANDS, FITTING, GROUPS, OBSERVERS, REFUSED, REQUIRED

_COLUMN = 36


def keys(schema: type, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    """The dotted keys of a schema, apart from those in config groups."""
    for entry in fields(schema):
        if is_dataclass(entry.default_factory):
            yield from keys(entry.type, f"{prefix}{entry.name}.")
        elif entry.metadata:
            yield prefix + entry.name, entry


def known_keys(command: str) -> dict[str, Field[Any]]:
    """Every key that the command has under some choice of its groups."""
    known = dict(keys(COMMANDS[command]))
    for group, options in GROUPS.items() if command in FITTING else ():
        for schema, _ in options.values():
            known |= dict(keys(schema, f"{group}."))
    return known


def groups(command: str) -> tuple[str, ...]:
    """The command's packaged config groups."""
    observers = OBSERVERS if command == "train" else ()
    return (*GROUPS, *observers, "experiment") if command in FITTING else ()


def describe(command: str) -> tuple[str, str]:
    """What goes above the flags, and what goes below."""
    schema, refused = COMMANDS[command], REFUSED.get(command, ())
    lines = ["settings, with their defaults:", *_key_lines(keys(schema), "  ")]
    for group, options in GROUPS.items() if command in FITTING else ():
        each = [
            {k: f for k, f in keys(option, f"{group}.") if k not in refused}
            for option, _ in options.values()
        ]
        common = {k: f for k, f in each[0].items() if all(other.get(k) is f for other in each)}
        lines.append("")
        for number, (name, (_, about)) in enumerate(options.items()):
            lines.append(_choice_line(group, name, about, number))
            own = ((k, f) for k, f in each[number].items() if k not in common)
            lines += _key_lines(own, "    ")
        lines += _key_lines(iter(common.items()), "  ")
    for group, abouts in OBSERVERS.items() if command == "train" else ():
        lines += ["", *(_choice_line(group, x, abouts[x], n) for n, x in enumerate(abouts))]
    return inspect.cleandoc(schema.__doc__ or "").replace("\nldr", "\n  ldr"), "\n".join(lines)


def _choice_line(group: str, name: str, about: str, number: int) -> str:
    return _line(f"  {group}={name}", about + ("" if number else " (default)"))


def _key_lines(entries: Iterator[tuple[str, Field[Any]]], indent: str) -> list[str]:
    lines = []
    for name, entry in entries:
        unset = entry.default in (None, REQUIRED) or isinstance(entry.default, tuple)
        shown = "" if unset else str(entry.default).lower()
        note = " (required)" if entry.default == REQUIRED else ""
        lines.append(_line(f"{indent}{name}={shown}", entry.metadata["about"] + note))
    return lines


def _line(setting: str, about: str) -> str:
    return f"{setting:<{_COLUMN}} {about}"
