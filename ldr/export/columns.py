"""The graph's inputs, and the way from their raw values to the encoded inputs of the network.

Text is turned into numbers for all rows at once. Those numbers and the numeric inputs then stand
side by side as `cells`, from which the rest is computed with tensors, a block of rows at a time.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ldr.data.encoding import times
from ldr.data.encoding.array import ArrayInput
from ldr.data.encoding.category import Category, Rank
from ldr.data.encoding.numeric import Numeric
from ldr.data.names import Names
from ldr.data.schema import Schema
from ldr.export import encoding, text
from ldr.export.graph import Graph
from ldr.export.recorder import require
from ldr.likelihoods.extras import RULES, Extras, group_key

Reader = Callable[[Tensor], Tensor]
"""Computes something for each row from a block of cells."""

ROWS = "rows"
_NO_ID = -2


class Columns:
    """Declares an input for each column that a schema needs, under a name that is not `taken`."""

    def __init__(self, graph: Graph, schema: Schema, taken: Collection[str]) -> None:
        self.graph, self.schema, self._taken = graph, schema, set(taken)
        self.described: dict[str, dict[str, Any]] = {}
        """By column, what the file's metadata says of its input."""
        self.example: list[float] = []
        """A valid row of cells."""
        self.known: dict[str, str] = {}
        """By the name of an output, the flags of the rows whose id was found."""
        self._parts: list[str] = []
        self._places: dict[str, int] = {}

    def cells(self) -> str:
        """[rows, cells], once everything has been declared."""
        return self.graph("Concat", *self._parts, axis=1)

    def task(self, known: pd.Index) -> Reader:
        """Each row's task number, or -1."""
        layout, matrix = self.schema.layout, self.schema.matrix
        if matrix and matrix.task is None:
            number = Names.of(known).place("0")
            return lambda cells: torch.full((len(cells),), number)
        column = matrix.header.strip() if matrix else layout.task
        empty = {} if layout.missing_task == "skip" else {"": _NO_ID}
        read = self._ids(column, "task id", known, "known_task", empty)
        message = f"{column} is empty in some row. For a new task, give any new id."
        return lambda cells: require(read(cells) != _NO_ID, message, read(cells))

    def inputs(self) -> Reader:
        """[rows, inputs] in float32, as `Schema.inputs` gives them."""
        features = self.schema.features
        numeric = [f for f in features if isinstance(f, Numeric)]
        others = [f for f in features if not isinstance(f, Numeric)]
        by_feature = {id(f): self._feature(f) for f in features}
        # The columns of numbers are encoded together, and so come first until they are put back.
        starts = dict(
            zip(map(id, features), np.cumsum([0, *(f.width for f in features)]), strict=False)
        )
        places = [starts[id(f)] + i for f in (*numeric, *others) for i in range(f.width)]

        def read(cells: Tensor) -> Tensor:
            parts = [cells[:, :0].float()]
            if numeric:
                given = torch.cat([by_feature[id(f)](cells) for f in numeric], 1)
                parts.append(encoding.of_numbers(numeric, given))
            parts += [by_feature[id(f)](cells) for f in others]
            return torch.cat(parts, 1).index_select(1, torch.tensor(places).argsort())

        return read

    def extras(self) -> Callable[[Tensor], Extras]:
        """Any exposure or trials, and the level in each further grouping."""
        layout = self.schema.layout
        readers = {
            group_key(i): self._ids(x.name, "group id", x.levels, f"known_level_{x.name}", {})
            for i, x in enumerate(self.schema.groups)
        }
        if layout.exposure:
            readers["exposure"] = self._extra("exposure", layout.exposure)
        elif layout.trials:
            readers["trials"] = self._extra("trials", layout.trials, if_none=math.inf)
        return lambda cells: {name: read(cells) for name, read in readers.items()}

    def _feature(self, feature: Any) -> Reader:
        """A `Numeric`'s values, or any other feature's encoding."""
        match feature:
            case Numeric(date_format=None | times.DURATION):
                return self._number(feature.name, "days" if feature.date_format else "number")
            case Numeric():
                return self._date(feature.name)
            case Category(coded=True):
                number = self._number(feature.name, "number")
                return lambda cells: encoding.of_codes(feature, number(cells))
            case ArrayInput():
                return self._array(feature)
        return self._level(feature)

    def _number(self, column: str, role: str) -> Reader:
        return self._cell(self._input(column, role, np.float64), 1.0)

    def _date(self, column: str) -> Reader:
        fields = text.date_fields(self.graph, self._text(column, "date"))
        example = (1970, 1, 1, *[0] * (len(fields) - 3))
        readers = [self._cell(x, value) for x, value in zip(fields, example, strict=True)]
        return lambda cells: encoding.days(column, *(read(cells) for read in readers))

    def _level(self, feature: Category | Rank) -> Reader:
        given = self._text(feature.name, "category")
        self.described[feature.name].setdefault("levels", feature.levels)
        table, codes = encoding.by_spelling(feature, text.spellings(feature.levels))
        exact = text.look_up(self.graph, given, text.with_gaps(codes))
        levels = {level: codes[level] for level in feature.levels}
        found = text.look_up_loosely(self.graph, given, exact, levels)
        read = self._cell(self.graph.cast(found, np.float64), text.UNKNOWN)
        return lambda cells: table.index_select(0, read(cells)[:, 0].long() - text.UNKNOWN)

    def _array(self, feature: ArrayInput) -> Reader:
        given = self._input(feature.name, "array", np.float64, feature.shape)
        read = self._cell(given, 0.0, feature.width)
        return lambda cells: encoding.of_array(feature, read(cells))

    def _ids(self, column: str, role: str, known: Any, flag: str, others: dict[str, int]) -> Reader:
        names = Names.of(known)
        codes = {spelling: names.place(spelling) for spelling in text.spellings(names.tolist())}
        codes = text.with_gaps(codes) | others
        found = text.look_up(self.graph, self._text(column, role), codes)
        self.known[flag] = self.graph("GreaterOrEqual", found, 0)
        read = self._cell(self.graph.cast(found, np.float64), text.UNKNOWN)
        return lambda cells: read(cells)[:, 0].long()

    def _extra(self, role: str, column: str, if_none: float | None = None) -> Reader:
        """As `read_extra` reads it."""
        number, rule = self._number(column, role), RULES[role]
        message = f"{column} is not {rule.wording} in some row."

        def read(cells: Tensor) -> Tensor:
            given = number(cells)[:, 0]
            if if_none is None:
                return require(rule.allows(given), message, given)
            excused = given.isnan() | (given == 0)
            return require(rule.allows(given) | excused, message, given).where(~excused, if_none)

        return read

    def _text(self, column: str, role: str) -> str:
        return text.trimmed(self.graph, self._input(column, role, object))

    def _input(self, column: str, role: str, dtype: type, shape: Sequence[int] = ()) -> str:
        if column not in self.described:
            name = column
            while name in self._taken:
                name += "_input"
            self._taken.add(name)
            self.graph.input(dtype, [ROWS, *shape], name)
            kind = "string" if dtype is object else "float64"
            entry = {"name": name, "column": column, "role": role, "type": kind}
            self.described[column] = entry | {"shape": [ROWS, *shape]}
        return self.described[column]["name"]

    def _cell(self, value: str, example: float, width: int = 1) -> Reader:
        """Adds a value in float64 to the cells. Its reader gives [rows, width]."""
        if value not in self._places:
            self._places[value] = len(self.example)
            self._parts.append(self.graph("Reshape", value, [-1, width]))
            self.example += [example] * width
        start = self._places[value]
        return lambda cells: cells[:, start : start + width]
