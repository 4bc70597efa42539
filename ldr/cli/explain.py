"""`ldr explain`."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from ldr.cli import inputs, reports, sources, terminal
from ldr.cli.folders import begins_with, output_path
from ldr.cli.settings import Explain, TrainingRows
from ldr.data.table import Table
from ldr.errors import LDRError, listing
from ldr.files import expand, remove
from ldr.fitted.explanation import Explanation, report

# How each output begins. The last two are a linear model's.
_OUTPUTS = {
    reports.REPORT: report.START,
    "features.csv": "feature,importance,effect,lower,upper,between_task_sd",
    reports.BY_TASK: "task,effect,lower,upper,rank,rank_lower,rank_upper",
    "curves.csv": "feature,value,share,effect,",
    "correlated.csv": "feature,r_squared,closest,",
    "variance.csv": "source,sd,lower,upper,variance",
    "contributions.csv": "kind,name,value,effect,",
    "coefficients.csv": "term,estimate,std_error,",
    "components.csv": "group,term,variance,sd,",
}
_TOLD_FEATURES = 5


def run(config: Explain) -> None:
    """Explain a run, and write the report and its tables."""
    out, model = output_path(config.out, "explain"), inputs.model(config)
    data = config.data if config.data.path else _learned_from(expand(config.run), config.data)
    reports.check(out, _OUTPUTS, config.overwrite, data.path)
    table, reading = inputs.table(model, data)
    row = None if config.row is None else _position(table, config.row)
    with terminal.progress_bars() as bar:
        found = Explanation(replace(model, schema=reading), table, config.seed, bar("Explaining"))
        tables = {"contributions": found.contributions(row, config.task)}
        names = "features", "tasks", "curves", "correlated", "variance"
        tables = {name: getattr(found, name) for name in names} | tables
    if mixed := found.mixed_model:
        tables |= {"coefficients": mixed.coefficients, "components": mixed.components}
    texts = {f"{name}.csv": terminal.as_csv(frame) for name, frame in tables.items()}
    texts[reports.REPORT] = found.report(row, config.task)
    _summarise(found)
    for name in _OUTPUTS.keys() - texts.keys():  # which another model's explanation left
        if begins_with(out / name, _OUTPUTS[name]):
            remove(out / name)
    reports.write(out, texts)


def _position(table: Table, row: int) -> int:
    """Of the row with this number, by which messages name it too."""
    numbers = table.frame.index
    if row not in numbers:
        raise LDRError(f"{table.source} has no row {row:,}. Its last is {numbers[-1]:,}.")
    return int(numbers.get_indexer(pd.Index([row]))[0])


def _learned_from(run: Path, data: TrainingRows) -> TrainingRows:
    """The first of the run's tables that is still there."""
    listed = sources.of_run(run)
    for source in listed:
        if path := source.find():
            return sources.rows_at(source, path, data)
    raise LDRError(sources.lost(run, *listed[:1]))


def _summarise(found: Explanation) -> None:
    effects, schema, name = report.Effects.of(found), found.model.schema, found.typical.classes[0]
    raises = f"above {1 if effects.ratios else 0} goes with a rise in {schema.likelihood.rising}"
    article = "an" if effects.title.startswith("o") else "a"
    terminal.item("Outcome", schema.layout.outcome)
    terminal.paragraph("Effects", f"{article} {effects.title} {raises}")
    if name:
        terminal.item("Class", f"{name!r}; the report has the others")
    features = report.by_class(found.features, name).head(_TOLD_FEATURES).to_dict("records")
    for number, row in enumerate(features):
        words = listing([row["feature"]])
        if row["contrast"]:
            span = effects.span(row["lower"], row["upper"])
            words += f", {row['contrast']}: {effects.title} {effects.centre(row)} ({span})"
        terminal.item("" if number else "Features", words)
    if len(found.correlated):
        terminal.item(
            "Overlap",
            f"the other features nearly determine {listing(found.correlated['feature'], 5)}",
        )
    if not found.typical.standardised:
        terminal.paragraph("Tasks", report.on_tasks(report.by_class(found.tasks, name)))
    terminal.paragraph("Note", report.ASSOCIATIONS)
