"""`ldr predict`, which reads, predicts and writes a chunk of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from ldr import logs
from ldr.cli import inputs, prediction_file, terminal
from ldr.cli.folders import check_replaceable, output_path
from ldr.cli.settings import Predict
from ldr.data.chunks import Chunks
from ldr.data.encoding.unusual import Tally
from ldr.errors import check_level
from ldr.fitted.model import FittedModel
from ldr.progress import Progress

_CHUNK_NUMBERS = 1 << 22
"""The inputs and the answers of one chunk, together."""


@dataclass
class _Totals:
    rows: int = 0
    of_new_tasks: int = 0
    of_new_levels: dict[str, int] = field(default_factory=dict)
    solvers: set[str] = field(default_factory=set)


def run(config: Predict) -> None:
    """Write a run's predictions for a table."""
    check_level(config.level)
    out = output_path(config.out, "predict")
    if out.is_dir() or not out.suffix:
        out /= "predictions.csv"
    if out.exists():
        ours = config.overwrite or prediction_file.holds_predictions(out)
        check_replaceable(out, ours, config.data.path)
    model, tally, totals = inputs.model(config).to(config.device), Tally(), _Totals()
    with logs.each_once(), terminal.progress_bars() as bar:
        chunks, reading = inputs.chunks(model, config.data)
        model = replace(model, schema=reading)
        predictions = _predictions(model, chunks, config, bar("Predicting"), tally, totals)
        prediction_file.write(out, predictions)
    tally.warn(chunks.sample.source)
    _summarise(model, totals, out)


def _predictions(
    model: FittedModel,
    chunks: Chunks,
    config: Predict,
    progress: Progress,
    tally: Tally,
    totals: _Totals,
) -> Iterator[pd.DataFrame]:
    """Of each chunk in turn, which is added to the `tally` and the `totals`."""
    schema = model.schema
    every_task = schema.layout.shares_rows or schema.layout.exclusive
    heads = len(config.tasks or model.tasks) if every_task else 1
    answers = heads * (1 if schema.layout.exclusive else len(schema.likelihood.columns))
    row_numbers = answers + len(schema.owners)

    def advance(done: int, total: int) -> None:
        progress(totals.rows + len(chunk) * done // total, chunks.rows)

    for chunk in chunks.tables(schema, max(_CHUNK_NUMBERS // row_numbers, 1)):
        with chunks.counting(chunk):
            predictions = model.predict_table(chunk, config.tasks, advance, config.level, tally)
        totals.rows += len(chunk)
        totals.of_new_tasks += int((~predictions.filter(regex="^known_task")).any(axis=1).sum())
        for name in (group.name for group in schema.groups):
            unknown = int((~predictions[f"known_level_{name}"]).sum())
            totals.of_new_levels[name] = totals.of_new_levels.get(name, 0) + unknown
        compiled = model.predictor.network_for(heads * len(chunk)).inference.compiles
        totals.solvers.add("compiled CPU kernels" if compiled else "torch")
        yield predictions


def _summarise(model: FittedModel, totals: _Totals, out: Path) -> None:
    terminal.item("Wrote", f"{totals.rows:,} predictions to {out}")
    if model.schema.layout.exclusive:
        terminal.item("", "The column task holds the most probable class.")
    else:
        terminal.item("", f"Each is {model.schema.likelihood.prediction}.")
    if new := totals.of_new_tasks:
        terminal.item("", f"{new:,} are for new tasks, and use the learned prior (see known_task).")
    for name, rows in totals.of_new_levels.items():
        terminal.unknown_levels(name, rows)
    terminal.solver(totals.solvers)
