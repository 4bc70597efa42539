"""How a table's rows become tensors."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ldr.data import limits
from ldr.data.array_input import ArrayInput
from ldr.data.features import Category, Numeric, fit_codes, fit_feature
from ldr.data.labels import BinaryLabel, Label, NumericLabel
from ldr.data.reader import Source, read_table
from ldr.data.roles import Examples, Roles
from ldr.data.storage import allocate
from ldr.data.table import Table
from ldr.data.tasks import Indices, Tasks
from ldr.errors import LDRError, listing

log = logging.getLogger(__name__)

Feature = Numeric | Category | ArrayInput

_KINDS = {
    "numeric": Numeric,
    "category": Category,
    "array": ArrayInput,
    "binary": BinaryLabel,
    "real": NumericLabel,
}


@dataclass(frozen=True)
class Schema:
    roles: Roles
    features: list[Feature]
    label: Label
    decimal: str
    """The training table's decimal mark, for later tables that do not show theirs."""

    @property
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
    def array(self) -> ArrayInput | None:
        """The inputs' coding, if they are one array."""
        only = self.features[0] if len(self.features) == 1 else None
        return only if isinstance(only, ArrayInput) else None

    def read(self, source: Source, decimal: str | None = None) -> Table:
        # Only a long table is sure to have its task column.
        known = self.features and self.roles.layout != "long"
        header = self.features[0].name if known else self.roles.task
        shape = tuple(self.array.shape) if self.array else ()
        return read_table(source, header, decimal, self.decimal, shape)

    def for_table(self, table: Table, **names: Any) -> "Schema":
        """With the roles' columns named as a later table names them. `None` changes nothing."""
        names = {role: name for role, name in names.items() if name is not None}
        roles = self.roles
        applicable = {"long": ("task", "label"), "wide": ("labels",), "classes": ("classes",)}
        if wrong := [role for role in names if role not in ("split", *applicable[roles.layout])]:
            right = " and ".join(f"data.{role}" for role in applicable[roles.layout])
            raise LDRError(f"This model's tasks come from {right}, so data.{wrong[0]} is no use.")
        if "labels" in names:
            given = [names["labels"]] if isinstance(names["labels"], str) else names["labels"]
            spelling = {table.find(task): task for task in roles.labels or ()}
            found = table.unpacked(given).matching(given, "Check data.labels.")
            names["labels"] = [spelling.get(name, name) for name in found]
        if roles.split and table.find(roles.split) is None:  # new rows need not have a split
            names.setdefault("split", None)
        return self.with_roles(replace(roles, **names))

    def with_roles(self, roles: Roles) -> "Schema":
        return replace(self, roles=roles)

    def inputs(self, table: Table, warn: bool = True) -> Tensor:
        inputs = allocate(len(table), sum(feature.width for feature in self.features))
        start = 0
        for feature in self.features:
            column = self._locate(feature, table)
            unknown = feature.encode(table, column, inputs[:, start : start + feature.width])
            start += feature.width
            if unknown and warn:
                log.warning(
                    f"{table.source}, column {column!r}: {unknown:,} of {len(table):,} rows have "
                    "a level that the model does not know. They get the average level."
                )
        return torch.from_numpy(inputs)

    def tasks(self, examples: Examples, numbers: Indices, count: int, warn: bool = True) -> Tasks:
        """Code the examples, and group them by the numbers of their tasks."""
        labels = self.label.encode(examples.labels, examples.label_column)
        rows = examples.rows if self.roles.layout == "wide" else None
        inputs = self.inputs(examples.table, warn)
        return Tasks.group(inputs, torch.from_numpy(labels).float(), numbers, count, rows)

    def samples(self, tasks: Tasks) -> Tasks:
        """What the heads are fitted to: for a class, its own rows against those of the others."""
        return tasks.against_rest() if self.roles.layout == "classes" else tasks

    def _locate(self, feature: Feature, table: Table) -> str:
        if not isinstance(feature, ArrayInput):
            return table.require(feature.name, "The model was trained with it as a feature.")
        if feature.name in table.arrays:
            return feature.name
        if self.array and len(table.arrays) == 1:
            return next(iter(table.arrays))
        raise LDRError(
            f"{table.source} has no array {feature.name!r} with rows of shape {feature.shape}, "
            f"which the model was trained on. It has {listing(table.names, 20)}."
        )

    def fingerprint(self) -> str:
        """Of the coding alone, whatever the roles' columns are called."""
        return hashlib.sha256(repr((self.features, self.label)).encode()).hexdigest()

    def to_json(self) -> dict[str, Any]:
        kinds = {cls: kind for kind, cls in _KINDS.items()}

        def tagged(coding: Feature | Label) -> dict[str, Any]:
            return {"kind": kinds[type(coding)], **asdict(coding)}

        features = [tagged(feature) for feature in self.features]
        return {
            "roles": asdict(self.roles),
            "features": features,
            "label": tagged(self.label),
            "decimal": self.decimal,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Schema":
        def build(tagged: dict[str, Any]) -> Any:
            return _KINDS[tagged["kind"]](**{k: v for k, v in tagged.items() if k != "kind"})

        features = [build(feature) for feature in data["features"]]
        return cls(Roles(**data["roles"]), features, build(data["label"]), data["decimal"])


def fit_features(
    table: Table,
    roles: Roles,
    features: Sequence[str] | None,
    ignore: Sequence[str],
    categorical: Sequence[str],
    scale_arrays: bool,
    image_size: int | None,
) -> tuple[list[Feature], dict[str, str]]:
    """Code the feature columns; and say, by name, why any were left out."""

    def named(setting: str, names: Sequence[str]) -> list[str]:
        return table.matching(names, f"Check data.{setting}.")

    def fit(name: str) -> Feature | str:
        if name in table.arrays:
            return ArrayInput.fit(table, name, scale_arrays, image_size)
        return fit_feature(table, name, name in levels)

    reserved = roles.reserved(table)
    usual = list(table.arrays) if table.images else table.names
    wanted = usual if features is None else named("features", features)
    if features is not None and (clash := [name for name in wanted if name in reserved]):
        raise LDRError(f"data.features lists {listing(clash)}: the task, label or split column.")
    skipped, levels = {*reserved, *named("ignore", ignore)}, named("categorical", categorical)
    fitted = {name: fit(name) for name in wanted if name not in skipped}
    kept = [feature for feature in fitted.values() if not isinstance(feature, str)]
    kept += [codes for f in kept if isinstance(f, Numeric) for codes in fit_codes(table, f.name)]
    _check_levels(table, [feature for feature in kept if isinstance(feature, Category)])
    # Heads see a prefix of the inputs, so wide categories and arrays go last.
    kept.sort(key=lambda feature: 0 if isinstance(feature, Numeric) else feature.width)
    return kept, {name: reason for name, reason in fitted.items() if isinstance(reason, str)}


def _check_levels(table: Table, categories: list[Category]) -> None:
    texts = sorted((c for c in categories if not c.coded), key=lambda c: -c.width)
    if (levels := sum(category.width for category in texts)) > limits.LEVELS:
        raise LDRError(
            f"{table.source}: the categorical columns have {levels:,} levels in all, and the limit "
            f"is {limits.LEVELS:,}. List some in data.ignore, such as {texts[0].name!r}."
        )
