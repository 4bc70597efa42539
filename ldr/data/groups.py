"""Further groupings of the rows, which may be nested in the tasks, hold them, or cross them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import pandas as pd

from ldr.data.examples import Examples, warn_of_lookalikes
from ldr.data.names import Names
from ldr.data.table import Table
from ldr.errors import LDRError, counted
from ldr.ragged.tasks import Indices

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Grouping:
    """A column of ids. As with tasks, they are text as typed, and a level's number is its place."""

    name: str
    levels: list[str]

    def numbers(self, table: Table) -> Indices:
        """Of each row's level, or -1 if that is unknown."""
        codes, ids = self._ids(table)
        return self._known.places(ids)[codes]

    def including(self, table: Table) -> "Grouping":
        """With the table's other levels at the end."""
        new = [level for level in self._ids(table)[1] if self._known.place(level) < 0]
        warn_of_lookalikes(table.location(self.name), new, "levels")
        return replace(self, levels=[*self.levels, *new]) if new else self

    @cached_property
    def _known(self) -> Names:
        return Names.of(self.levels)

    def _ids(self, table: Table) -> tuple[Indices, list[str]]:
        remedy = "The model was trained with it in data.groups. Where it is unknown, give a new id."
        return table.factorised_text(table.require(self.name, remedy))


def fit_groups(examples: Examples, names: Sequence[str], reserved: list[str]) -> list[Grouping]:
    """Those that `data.groups` names, with the levels of these training rows."""
    table, groups = examples.table, []
    for name in table.matching(names, "Check data.groups."):
        column = table.require(name, "Check data.groups.")
        if column in reserved:
            raise LDRError(
                f"data.groups lists {column!r}, which is the column of tasks or has another role. "
                "List only the further groupings."
            )
        groups.append(Grouping(column, []).including(table))
    numbers = {group.name: group.numbers(table)[examples.rows] for group in groups}
    tasks = pd.factorize(examples.tasks)[0]
    for group in groups:
        _check(table, group, numbers[group.name], tasks)
    for first, second in combinations(numbers, 2):
        if _are_one_grouping(numbers[first], numbers[second]):
            raise LDRError(
                f"{table.source}: {first!r} and {second!r} group the training rows alike, so their "
                "effects cannot be told apart. Leave one out of data.groups."
            )
    return groups


def _check(table: Table, group: Grouping, numbers: Indices, tasks: Indices) -> None:
    if len(group.levels) < 2:
        raise LDRError(
            f"{table.location(group.name)} has {counted(len(group.levels), 'level')} in the "
            "training rows, and a grouping needs two. Leave it out of data.groups."
        )
    if _are_one_grouping(numbers, tasks):
        raise LDRError(
            f"{table.location(group.name)} repeats the tasks: each has a level of its own, whose "
            "effect its head has already. List it in data.ignore, and not in data.groups."
        )
    if "" in group.levels:
        empty = int((numbers == group.levels.index("")).sum())
        log.warning(
            f"{table.location(group.name)} is empty in {counted(empty, 'training row')}, which "
            "share one level."
        )


def _are_one_grouping(first: Indices, second: Indices) -> bool:
    """Whether they differ only in their names for the levels."""
    pairs = first * (second.max() + 1) + second
    return len({len(pd.unique(x)) for x in (first, second, pairs)}) == 1
