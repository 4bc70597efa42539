"""Strings in the graph: finding ids and levels as `predict` does, and taking dates apart."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress

import numpy as np

from ldr.data import numbers, values
from ldr.export.graph import Graph

UNKNOWN = -1
GAPS = "None", "nan", "<NA>"
"""What onnxruntime makes of the objects that stand for a missing value in an array of strings."""

_DATE = r"\d{4}-\d\d-\d\d([T ]\d\d?:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?"
_PATTERN_LENGTH = 3000
_DECIMAL = re.compile(r"(-?)(\d+)(?:\.(\d+))?", re.ASCII)
NO_DATE, BAD_DATE = "9999-01-01", "0000-00-00"
"""What stands for a missing date, as it does in databases; and for text that is no date."""


def spellings(names: Iterable[str]) -> list[str]:
    """These, and the other ways in which programs print the same values."""
    keys = {name: values.id_key(name) for name in names}
    accents = (unicodedata.normalize("NFD", key) for key in keys.values())
    found = dict.fromkeys([*keys, *keys.values(), *accents])
    for name in [*found]:
        if name.removeprefix("-").isdecimal():
            found[f"{name}.0"] = None
        elif re.fullmatch(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?", name):
            moment = f"{name} 00:00:00"[: len("YYYY-MM-DD hh:mm:ss")]
            forms = moment, moment.replace(" ", "T")
            found |= dict.fromkeys(x + zone for x in forms for zone in ("", "Z", "+00:00"))
    return [*found | dict.fromkeys(_in_usual_cases(values.TRUTHS))]


def with_gaps(codes: dict[str, int]) -> dict[str, int]:
    """The `GAPS` get the code of the empty string, unless they have one of their own."""
    unknown = (gap for gap in GAPS if codes.get(gap, UNKNOWN) == UNKNOWN)
    return codes | dict.fromkeys(unknown, codes.get("", UNKNOWN))


def trimmed(graph: Graph, text: str) -> str:
    """Without the spaces around each string."""
    # A word is added, since nothing but empty strings would be split into no columns at all.
    words = graph("Concat", text, graph.text(["word"]), axis=0)
    whole, _ = graph.several(2, "StringSplit", words, maxsplit=0)
    return graph("Slice", graph("Gather", whole, 0, axis=1), [0], [-1])


def look_up(graph: Graph, text: str, codes: dict[str, int]) -> str:
    """The code of each string, or `UNKNOWN`."""
    table = {"keys_strings": [*codes], "values_int64s": [*codes.values()]}
    return graph("LabelEncoder", text, domain="ai.onnx.ml", default_int64=UNKNOWN, **table)


def look_up_loosely(graph: Graph, text: str, exact: str, codes: dict[str, int]) -> str:
    """Where the `exact` code is unknown, that of the one level which differs only in its writing.

    ONNX cannot change a string's case. So for each binary digit of a code, regular expressions
    tell whether the string is any of the levels that have that digit.
    """
    keys = {level: values.level_key(level) for level in codes}
    counts = Counter(keys.values())
    patterns = {
        codes[level] - UNKNOWN: "|".join(dict.fromkeys(map(_pattern, (level, key))))
        for level, key in keys.items()
        if counts[key] == 1
    }
    if "" in codes:
        patterns[codes[""] - UNKNOWN] = "|".join(map(re.escape, numbers.MISSING))
    unknown = graph("Equal", exact, UNKNOWN)
    with graph.body() as search:
        found = exact
        for digit in (1 << i for i in range(max(patterns, default=0).bit_length())):
            having = [pattern for number, pattern in patterns.items() if number & digit]
            for some in _alternations(having):
                matches = graph("And", unknown, _matches(graph, text, some))
                found = graph("Add", found, graph("Where", matches, digit, 0))
        graph.output(found, np.int64)
    with graph.body() as known:
        graph.output(exact, np.int64)
    return graph("If", graph.any(unknown), then_branch=search, else_branch=known)


def date_fields(graph: Graph, text: str) -> list[str]:
    """Of ISO dates: year, month, day, hour, minute, second; hours and minutes east, and west."""

    def cut(text: str, delimiter: str, count: int, absent: str) -> list[str]:
        completed = graph("StringConcat", text, graph.text(delimiter + absent))
        parts, _ = graph.several(2, "StringSplit", completed, delimiter=delimiter)
        return [graph("Gather", parts, i, axis=1) for i in range(count)]

    text = graph("Concat", text, graph.text([NO_DATE]), axis=0)  # as no rows have no parts
    first_day = graph("StringConcat", text, graph.text("-01"))
    text = graph("Where", _matches(graph, text, r"\d{4}-\d\d"), first_day, text)
    missing = _matches(graph, text, "|".join(map(re.escape, numbers.MISSING + numbers.NO_NUMBER)))
    other = graph("Where", missing, graph.text(NO_DATE), graph.text(BAD_DATE))
    text = graph("Where", graph("RegexFullMatch", text, pattern=_DATE), text, other)
    (text,) = cut(text, "Z", 1, "")
    text, east = cut(text, "+", 2, "0")
    year, month, rest, west = cut(text, "-", 4, "0")
    rest, after_t = cut(rest, "T", 2, "0")
    day, after_space = cut(rest, " ", 2, "0")
    clock = graph("Where", graph("Equal", after_t, graph.text("0")), after_space, after_t)
    fields = year, month, day, *cut(clock, ":", 3, "0:0")
    zones = *cut(east, ":", 2, "0"), *cut(west, ":", 2, "0")
    return [graph("Slice", graph.cast(x, np.float64), [0], [-1]) for x in (*fields, *zones)]


def _alternations(patterns: list[str]) -> Iterator[str]:
    """Together they match what the patterns do. One long one would exhaust RE2's memory."""
    parts = np.cumsum([len(pattern) for pattern in patterns]) // _PATTERN_LENGTH
    return ("|".join(compress(patterns, parts == part)) for part in np.unique(parts))


def _matches(graph: Graph, text: str, pattern: str) -> str:
    return graph("RegexFullMatch", text, pattern=rf"(?i)[\s\pZ]*(?:{pattern})[\s\pZ]*")


def _pattern(level: str) -> str:
    """Matches what has the same `level_key`: any spacing, a last full stop, and idle zeros."""
    if number := _DECIMAL.fullmatch(level):
        sign, whole, fraction = number.groups()
        digits = (sign or r"\+?") + "0*" + (whole.lstrip("0") or ("" if fraction else "0"))
        return digits + (rf"\.{fraction}0*" if fraction else r"(?:\.0*)?")
    return r"[\s\xa0]+".join(map(re.escape, level.split())) + r"\.?"


def _in_usual_cases(words: Iterable[str]) -> list[str]:
    return [case(word) for word in words for case in (str.lower, str.upper, str.title)]
