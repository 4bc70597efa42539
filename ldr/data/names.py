"""Finding ids and levels among known ones, at a cost that does not grow with their number."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ldr.data.values import TEXT, factorised, id_key
from ldr.ragged.tasks import Indices

Key = Callable[[str], str]

_SEVERAL = -1


@dataclass(frozen=True, eq=False)
class _Run:
    """Consecutive names. Their tables are made at the first search that needs them."""

    names: list[str]
    start: int
    key: Key

    @cached_property
    def by_name(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names, self.start)}

    @cached_property
    def by_key(self) -> dict[str, int]:
        places: dict[str, int] = {}
        for place, key in enumerate(map(self.key, self.names), self.start):
            places[key] = _SEVERAL if key in places else place
        return places


@dataclass(frozen=True, eq=False, repr=False)
class Names:
    """Distinct names, each with its place. They lie in runs, which longer lists share."""

    runs: tuple[_Run, ...]

    @classmethod
    def of(cls, names: "Iterable[str] | Names", key: Key = id_key) -> "Names":
        """A name that is not among these finds the one that has the same `key`, if only one has."""
        if isinstance(names, Names):
            return names
        return cls((_Run(_listed(names), 0, key),))

    def __len__(self) -> int:
        return self.runs[-1].start + len(self.runs[-1].names)

    def __getitem__(self, place: int) -> str:
        run = next(run for run in reversed(self.runs) if run.start <= place)
        return run.names[place - run.start]

    def tolist(self) -> list[str]:
        """In the order of their places."""
        return [name for run in self.runs for name in run.names]

    @cached_property
    def index(self) -> pd.Index:
        """The same for pandas."""
        return pd.Index(self.tolist())

    def followed_by(self, new: list[str]) -> "Names":
        """Runs merge as the digits of a binary counter carry, so there are never many."""
        if not new:
            return self
        runs = list(self.runs)
        last = _Run(new, len(self), runs[0].key)
        while runs and len(runs[-1].names) <= len(last.names):
            before = runs.pop()
            last = _Run(before.names + last.names, before.start, before.key)
        return Names((*runs, last))

    def place(self, name: str) -> int:
        """Or -1."""
        for run in self.runs:
            if name in run.by_name:
                return run.by_name[name]
        key = self.runs[0].key(name)
        found = [run.by_key[key] for run in self.runs if key in run.by_key]
        return found[0] if len(found) == 1 else -1

    def places(self, given: Iterable[str]) -> Indices:
        """The `place` of each."""
        codes, names = factorised(given)
        return np.array([self.place(name) for name in names], np.int64)[codes]

    def spelling(self, name: str) -> str:
        """The known one, if there is one."""
        return name if (place := self.place(name)) < 0 else self[place]

    def respelt(self, ids: pd.Index) -> pd.Index:
        """The `spelling` of each."""
        if not len(self):
            return ids
        codes, names = factorised(ids)
        spellings = [self.spelling(name) for name in names]
        return ids if spellings == names else pd.Index(spellings, dtype=TEXT)[codes]


def lookalikes(names: Iterable[str], key: Key) -> list[str]:
    """The first few of these distinct names that share a key, if any do."""
    keys = {name: key(name) for name in _listed(names)}
    shared = next((own for own, count in Counter(keys.values()).items() if count > 1), None)
    return [name for name, own in keys.items() if own == shared]


def _listed(names: Iterable[str]) -> list[str]:
    """pandas is slow to hand out its text one cell at a time."""
    return names.to_numpy(object).tolist() if isinstance(names, pd.Index) else [*names]
