"""`ldr predict`."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import pandas as pd
import pyarrow.parquet

from ldr.cli import inputs, terminal
from ldr.cli.folders import check_replaceable, output_path
from ldr.cli.settings import Predict
from ldr.data.values import spelt
from ldr.files import replacing

_COLUMNS = ["task", "prediction", "std", "lower", "upper", "known_task"]


def run(config: Predict) -> None:
    """Write a run's predictions for a table."""
    out = output_path(config.out, "predict")
    if out.is_dir() or not out.suffix:
        out /= "predictions.csv"
    if out.exists():
        check_replaceable(out, config.overwrite or _holds_predictions(out), config.data.path)
    model = inputs.model(config)
    table, reading = inputs.table(model, config.data)
    model = replace(model, schema=reading)
    with terminal.progress_bars() as bar:
        predictions = model.predict_table(table, config.tasks, bar("Predicting"))
    with replacing(out) as draft:
        if _is_parquet(out):
            if "task" in predictions and predictions["task"].dtype == object:  # of mixed types
                predictions["task"] = spelt(predictions["task"])
            predictions.to_parquet(draft, index=False)
        else:
            packing: Literal["gzip"] | None = "gzip" if out.suffix == ".gz" else None
            marks = {"sep": _separator(out), "quoting": terminal.quoting(predictions)}
            predictions.to_csv(draft, index=False, compression=packing, **marks)

    terminal.item("Wrote", f"{len(predictions):,} predictions to {out}")
    if reading.layout.exclusive:
        terminal.item("", "The column task holds the most probable class.")
    else:
        terminal.item("", f"Each is {model.schema.likelihood.prediction}.")
    if new := int((~predictions.filter(regex="^known_task")).any(axis=1).sum()):
        terminal.item("", f"{new:,} are for new tasks, so the prior answered (see known_task).")
    for group in model.schema.groups:
        unknown = int((~predictions[f"known_level_{group.name}"]).sum())
        terminal.unknown_levels(group.name, unknown)
    every_task = reading.layout.shares_rows or reading.layout.exclusive
    heads = len(config.tasks or model.tasks) if every_task else 1
    compiled = model.predictor.network_for(heads * len(table)).inference.compiles
    terminal.solver(["compiled CPU kernels" if compiled else "torch"])


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _separator(path: Path) -> str:
    return "\t" if ".tsv" in path.suffixes else ","


def _holds_predictions(path: Path) -> bool:
    """Or nothing at all."""
    try:
        if path.stat().st_size == 0:
            return path.is_file()
        if _is_parquet(path):
            return _are_ours(pyarrow.parquet.read_schema(path).names)
        return _are_ours(list(pd.read_csv(path, sep=_separator(path), nrows=0).columns))
    except (OSError, ValueError):
        return False


def _are_ours(columns: list[str]) -> bool:
    columns = columns[1:] if columns[:1] == ["file"] else columns
    columns = [name for name in columns if not name.startswith(("probability_", "known_level_"))]
    tasks = [name.removeprefix("prediction_") for name in columns[:: len(_COLUMNS) - 1]]
    wide = [f"{name}_{task}" for task in tasks for name in _COLUMNS[1:]]
    return bool(columns) and columns in (_COLUMNS, wide)
