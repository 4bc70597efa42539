"""How a table's rows become tensors."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ldr.data.encoding.array import ArrayInput
from ldr.data.encoding.category import Category, Rank
from ldr.data.encoding.numeric import Numeric, NumericColumns
from ldr.data.encoding.packed import PackedInput
from ldr.data.encoding.pretrained import Pretrained
from ldr.data.encoding.text import Text
from ldr.data.encoding.unusual import Tally
from ldr.data.examples import Examples
from ldr.data.folds import HeldRows
from ldr.data.groups import Grouping
from ldr.data.io.arrow import is_frame
from ldr.data.io.loaders import is_samples, read_samples
from ldr.data.io.reader import Source, read_table
from ldr.data.layouts import Layout, layout_of
from ldr.data.layouts.base import LEVEL, Query
from ldr.data.matrix import Matrix
from ldr.data.names import Names
from ldr.data.short import ShortTable
from ldr.data.storage import allocate
from ldr.data.table import Table, column_key
from ldr.errors import LDRError, listing
from ldr.likelihoods import likelihood_from_json
from ldr.likelihoods.base import Likelihood
from ldr.likelihoods.extras import Extras, group_key
from ldr.likelihoods.labels import Labels
from ldr.ragged.packing import Packing
from ldr.ragged.tasks import Indices, Tasks

log = logging.getLogger(__name__)

Feature = Numeric | Category | Rank | ArrayInput | Text

_KINDS = {
    "numeric": Numeric,
    "category": Category,
    "rank": Rank,
    "array": ArrayInput,
    "packed": PackedInput,
    "text": Text,
}
_LATER = (
    "have times that lie far outside those of training, so the model extends a trend to them. To "
    "leave the trend out, list the column in data.ignore as well as in data.time."
)


@dataclass(frozen=True)
class Schema:
    """What was learned of a table's columns in training, and so how later tables are read."""

    layout: Layout
    features: list[Feature]
    likelihood: Likelihood
    decimal: str
    """The training table's decimal mark, for later tables that do not show theirs."""
    matrix: Matrix | None = None
    """If an estimator made the table, the X that it was made from."""
    groups: Sequence[Grouping] = ()
    slopes: list[str] | None = None
    """The features whose slopes differ between tasks, unless all do."""
    time: str | None = None
    """The column that orders the rows."""
    held_rows: HeldRows | None = None

    @cached_property
    def owners(self) -> tuple[int, ...]:
        """The feature behind each input."""
        return tuple(i for i, feature in enumerate(self.features) for _ in range(feature.width))

    @property
    def columns(self) -> tuple[int, ...]:
        """The column behind each input, where each element of an array counts as a column."""
        firsts = [
            i == 0 or isinstance(f, ArrayInput) for f in self.features for i in range(f.width)
        ]
        return tuple((np.cumsum(firsts, dtype=int) - 1).tolist())

    @property
    def level_counts(self) -> tuple[int, ...]:
        """How many levels each further grouping has."""
        return tuple(len(group.levels) for group in self.groups)

    @property
    def array(self) -> ArrayInput | None:
        """The inputs' encoding, if they are one array."""
        only = self.features[0] if len(self.features) == 1 else None
        return only if isinstance(only, ArrayInput) else None

    @property
    def encoder(self) -> Pretrained | None:
        """What embeds the columns of text, if there are any."""
        return next((f.encoder for f in self.features if isinstance(f, Text)), None)

    def with_encoder(self, encoder: Pretrained) -> "Schema":
        """The same encoding, with its encoder's files found in another place."""
        moved = [replace(f, encoder=encoder) if isinstance(f, Text) else f for f in self.features]
        return replace(self, features=moved)

    def read(
        self, source: Source, decimal: str | None = None, skip_rows: int | None = None
    ) -> Table:
        """A later table, which need have no labels."""
        if is_samples(source):
            return self._named(read_samples({"train": source}, read_once=True))  # type: ignore[dict-item]
        if skip_rows is None and is_frame(source):  # whose answers must line up with its rows
            skip_rows = 0
        header = self.layout.header_to_predict([feature.name for feature in self.features])
        if self.matrix:
            source, header = self.matrix.named(source), self.matrix.header
        shape = tuple(self.array.shape) if self.array else ()
        read = partial(read_table, source, header, decimal, self.decimal, shape, skip_rows)
        if self.matrix:
            return self.matrix.with_tasks(read())
        if decimal or skip_rows or self.array:
            return read()
        return ShortTable.of(source, header, self.decimal, read)

    def examples(self, table: Table) -> Examples:
        """The labelled cells. If it is the run's own table, any held-out rows are `test` again."""
        examples = self.layout.examples(table)
        if self.held_rows and self.held_rows.suits(examples):
            return self.held_rows.applied(examples, self.layout)
        return examples

    def for_table(self, table: Table, **names: Any) -> "Schema":
        """With the layout `renamed` for a later table."""
        return self.with_layout(self.layout.renamed(table, **names))

    def with_layout(self, layout: Layout) -> "Schema":
        """The same encoding, for a table in that layout."""
        if lost := sorted(self.layout.extra_columns.keys() - {"weight", *layout.extra_columns}):
            raise LDRError(
                f"The model was trained with data.{lost[0]}, and these rows need it too."
            )
        return self if layout == self.layout else replace(self, layout=layout)

    def inputs(self, table: Table, warn: bool = True, tally: Tally | None = None) -> Tensor:
        """[rows, inputs]. It may `warn` of unusual values, or else leave them to a `tally`."""
        if isinstance(packed := self.array, PackedInput):  # whose width may vary
            return torch.from_numpy(packed.rows(table, self.locate(packed, table)))
        inputs, unusual = allocate(len(table), len(self.owners)), tally or Tally()
        unusual.rows += len(table)
        # A few rows' numbers go together, unless there is something to say about a column.
        few = table.plain_numbers(self._numerics.names, truths=True)
        done = few is not None and not np.count_nonzero(self._numerics.encode(few, inputs))
        for start, feature in self._others if done else self._placed:
            column = self.locate(feature, table)
            if found := feature.encode(table, column, inputs[:, start : start + feature.width]):
                found = found._replace(problem=_LATER) if self._is_time(feature) else found
                unusual.add(start, column, found)
        if warn and not tally:
            unusual.warn(table.source)
        return torch.from_numpy(inputs)

    def tasks(self, examples: Examples, numbers: Indices, count: int, warn: bool = True) -> Tasks:
        """Encode the examples, and group them by the numbers of their tasks."""
        labels, extras = self.labels(examples)
        rows = examples.rows if self.layout.shares_rows else None
        return Tasks.group(self.inputs(examples.table, warn), labels, numbers, count, rows, extras)

    def labels(self, examples: Examples) -> tuple[Tensor, Extras]:
        """Encoded, with what the likelihood needs beside them."""
        given = labels_of(examples, self.layout)
        extras = {**given.extras, **self.likelihood.task_extras(examples.tasks)}
        levels = {key: x[examples.rows] for key, x in self.levels(examples.table).items()}
        return self.likelihood.encode(replace(given, extras=extras)).float(), extras | levels

    def levels(self, table: Table) -> Extras:
        """Each row's level in each further grouping."""
        numbers = (torch.from_numpy(group.numbers(table)) for group in self.groups)
        return {group_key(i): own for i, own in enumerate(numbers)}

    def with_levels_of(self, table: Table) -> "Schema":
        """With the groupings' levels that only these rows have."""
        groups = [group.including(table) for group in self.groups]
        return replace(self, groups=groups) if groups else self

    def including(self, examples: Examples, anew: pd.Index) -> "Schema":
        """With the labels of the tasks `anew` encoded to suit their rows among these."""
        likelihood = self.likelihood.including(labels_of(examples, self.layout), anew)
        return self if likelihood is self.likelihood else replace(self, likelihood=likelihood)

    def query(
        self,
        table: Table,
        known: Names,
        tasks: Any = None,
        level: float = LEVEL,
        tally: Tally | None = None,
    ) -> Query:
        """A table's rows, made ready for a model of the `known` tasks to predict."""
        extras = {**self.layout.extras_to_predict(table), **self.levels(table)}
        inputs = self.inputs(table, tally=tally)
        return Query(table, inputs, self.likelihood, extras, known, tasks, level)

    def warn_of_lost_weights(self, reading: Layout, table: Table) -> None:
        """Where rows are learned from without the weights that the earlier ones had."""
        if self.layout.weight and reading.weight is None:
            log.warning(
                f"{table.source} has no column {self.layout.weight!r}, so each row weighs 1."
            )

    def _named(self, loaded: Table) -> Table:
        """The table of some loaders, with its columns named as the layout has them."""
        names = {"task": self.layout.task, "label": self.layout.classes or self.layout.label}
        return replace(loaded, frame=loaded.frame[list(names)].rename(columns=names))

    def _is_time(self, feature: Feature) -> bool:
        return isinstance(feature, Numeric) and column_key(feature.name) == column_key(
            self.time or ""
        )

    @cached_property
    def _placed(self) -> list[tuple[int, Feature]]:
        """Each feature, after the place of its first input."""
        starts = accumulate((feature.width for feature in self.features), initial=0)
        return list(zip(starts, self.features, strict=False))

    @cached_property
    def _others(self) -> list[tuple[int, Feature]]:
        return [(start, feature) for start, feature in self._placed if not _is_number(feature)]

    @cached_property
    def _numerics(self) -> NumericColumns:
        numerics = {start: feature for start, feature in self._placed if _is_number(feature)}
        return NumericColumns([*numerics.values()], [*numerics])

    @cached_property
    def _names(self) -> set[str]:
        return {feature.name for feature in self.features}

    def locate(self, feature: Feature, table: Table) -> str:
        """The feature's column or array, as this table names it."""
        if not isinstance(feature, ArrayInput):
            remedy = "The model was trained with it as a feature."
            return table.require(feature.name, remedy, self._names)
        if feature.name in table.arrays:
            return feature.name
        if self.array and len(table.arrays) == 1:
            return next(iter(table.arrays))
        raise LDRError(
            f"{table.source} has no array {feature.name!r} with rows of shape {feature.shape}, "
            f"which the model was trained on. It has {listing(table.names, 20)}."
        )

    def fingerprint(self) -> str:
        """Of the encoding alone, whatever the layout's columns are called."""
        text = f"({self.features!r}, {self.likelihood.fingerprint()})"
        text += repr(list(self.groups)) if self.groups else ""
        return hashlib.sha256(text.encode()).hexdigest()

    def to_json(self) -> dict[str, Any]:
        """The `schema` of a saved model."""
        kinds = {cls: kind for kind, cls in _KINDS.items()}
        return {
            "roles": asdict(self.layout),
            "features": [{"kind": kinds[type(f)], **asdict(f)} for f in self.features],
            "label": self.likelihood.to_json(),
            "decimal": self.decimal,
            "matrix": self.matrix and asdict(self.matrix),
            "groups": [{"name": group.name, "levels": group.levels} for group in self.groups],
            "slopes": self.slopes,
            "time": self.time,
            "held_rows": self.held_rows and asdict(self.held_rows),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Schema":
        """The inverse of `to_json`."""

        def feature(kind: str, **fields: Any) -> Feature:
            if "encoder" in fields:
                fields["encoder"] = Pretrained(**fields["encoder"])
            if "packing" in fields:
                fields["packing"] = Packing(**fields["packing"])
            return _KINDS[kind](**fields)

        features = [feature(**entry) for entry in saved["features"]]
        likelihood = likelihood_from_json(**saved["label"])
        matrix = Matrix(**saved["matrix"]) if saved.get("matrix") else None
        groups = [Grouping(**entry) for entry in saved.get("groups", ())]
        layout = layout_of(**saved["roles"])
        held_rows = HeldRows(**saved["held_rows"]) if saved.get("held_rows") else None
        columns = groups, saved.get("slopes"), saved.get("time"), held_rows
        return cls(layout, features, likelihood, saved["decimal"], matrix, *columns)


def _is_number(feature: Feature) -> TypeGuard[Numeric]:
    return isinstance(feature, Numeric) and not feature.date_format


def labels_of(examples: Examples, layout: Layout) -> Labels:
    """As a likelihood takes them."""
    extras = {role: x[examples.rows] for role, x in layout.extras(examples.table).items()}
    return Labels(examples.labels, examples.tasks, extras, wide=layout.shares_rows)
