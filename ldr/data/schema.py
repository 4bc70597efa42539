"""What each column of a table means, and how its rows become tensors."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ldr.data.features import Category, Feature, Numeric, fit_codes, fit_feature
from ldr.data.labels import BinaryLabel, Label, NumericLabel, has_label
from ldr.data.reader import Source, read_table
from ldr.data.table import Table
from ldr.errors import LDRError, listing

log = logging.getLogger(__name__)

_SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_KINDS = {"numeric": Numeric, "category": Category, "binary": BinaryLabel, "real": NumericLabel}


@dataclass(frozen=True)
class Roles:
    """The names of the columns that are not features."""

    task: str = "task"
    label: str = "label"
    split: str | None = None
    """`None` means the column `split` if there is one, and an empty name means no split."""

    def task_column(self, table: Table) -> str:
        return table.require(self.task, "Name the column of task ids with data.task.")

    def label_column(self, table: Table) -> str:
        return table.require(self.label, "Name the column to predict with data.label.")

    def split_column(self, table: Table) -> str | None:
        if self.split is None:
            return table.find("split")
        if not self.split:
            return None
        return table.require(self.split, "Name the train/val/test column with data.split.")

    def task_ids(self, table: Table) -> pd.Series:
        """Ids are text as typed: 007 is not 7, and NA can be a site."""
        column = self.task_column(table)
        ids = table.text(column)
        if (empty := ids == "").any():
            table.refuse(column, empty, "is no task id. Every row needs one.")
        return ids

    def labelled_splits(self, table: Table) -> dict[str, Table]:
        """The labelled rows of each split that has any; under `all` when there is no split."""
        labelled = has_label(table, self.label_column(table))
        totals = table.text(self.task_column(table)).str.fullmatch("(grand )?total:?", case=False)
        if totals.sum() == 1 and totals.iloc[-1]:
            log.warning(f"{table.source}: the last row looks like a total, and is skipped.")
            labelled = labelled & ~totals.to_numpy(bool)
        table = table.where(labelled)
        column = self.split_column(table)
        if column is None:
            return {"all": table} if len(table) else {}
        splits = table.text(column).str.lower().map(_SPLITS)
        if (unknown := splits.isna()).any():
            table.refuse(column, unknown, "is not a split. Use train, val or test.")
        names = [name for name in ("train", "val", "test") if (splits == name).any()]
        return {name: table.where(splits == name) for name in names}


@dataclass(frozen=True)
class Schema:
    roles: Roles
    features: list[Feature]
    label: Label
    decimal: str
    """The training table's decimal mark, for later tables that do not show theirs."""

    @property
    def columns(self) -> tuple[int, ...]:
        """The feature behind each input."""
        return tuple(i for i, feature in enumerate(self.features) for _ in range(feature.width))

    def read(self, source: Source, decimal: str | None = None) -> Table:
        return read_table(source, self.roles.task, decimal, self.decimal)

    def inputs(self, table: Table, warn: bool = True) -> Tensor:
        inputs = np.empty((len(table), len(self.columns)), np.float32)
        start = 0
        for feature in self.features:
            column = table.require(feature.name, "The model was trained with it as a feature.")
            unknown = feature.encode(table, column, inputs[:, start : start + feature.width])
            start += feature.width
            if unknown and warn:
                log.warning(
                    f"{table.source}, column {column!r}: {unknown:,} of {len(table):,} rows have "
                    "a level that the model does not know. They get the average level."
                )
        return torch.from_numpy(inputs)

    def labels(self, table: Table) -> Tensor:
        return torch.from_numpy(self.label.encode(table, self.roles.label_column(table))).float()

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
) -> tuple[list[Feature], dict[str, str]]:
    """Code the feature columns; and say, by name, why any were left out."""

    def named(setting: str, names: Sequence[str]) -> list[str]:
        names = [names] if isinstance(names, str) else names
        return [table.require(name, f"Check data.{setting}.") for name in names]

    reserved = [roles.task_column(table), roles.label_column(table), roles.split_column(table)]
    if len(set(reserved)) < 3:
        raise LDRError("data.task, data.label and data.split must name different columns.")
    wanted = list(table.frame.columns) if features is None else named("features", features)
    if features is not None and (clash := [name for name in wanted if name in reserved]):
        raise LDRError(f"data.features lists {listing(clash)}: the task, label or split column.")
    skipped, levels = {*reserved, *named("ignore", ignore)}, named("categorical", categorical)
    fitted = {
        name: fit_feature(table, name, name in levels) for name in wanted if name not in skipped
    }
    kept = [feature for feature in fitted.values() if not isinstance(feature, str)]
    kept += [codes for f in kept if isinstance(f, Numeric) for codes in fit_codes(table, f.name)]
    # Heads see a prefix of the inputs, so the categories with many levels go last.
    kept.sort(key=lambda feature: feature.width if isinstance(feature, Category) else 0)
    return kept, {name: reason for name, reason in fitted.items() if isinstance(reason, str)}
