"""`ldr evaluate`."""

import json
import math
from dataclasses import replace
from typing import Any

from ldr.cli import inputs, terminal
from ldr.cli.folders import METRICS, begins_with, check_replaceable, holds_run, output_path
from ldr.cli.settings import Evaluate
from ldr.errors import check_seed, listing
from ldr.evaluation import report
from ldr.evaluation.comparison import Comparison, alone, compare
from ldr.evaluation.intervals import Interval
from ldr.evaluation.scores import evaluate, in_units_of
from ldr.files import write_text

_BY_TASK, _REPORT = "tasks.csv", "report.html"
# How each output begins, which tells it from a user's file of the same name.
_OUTPUTS = {
    METRICS: '{\n  "log_loss"',
    _BY_TASK: "task,rows,training_rows,known_task,",
    _REPORT: report.START,
}


def run(config: Evaluate) -> None:
    """Score a run beside the baselines, and write the report."""
    check_seed(config.seed)
    out = output_path(config.out, "evaluate")
    for name, start in _OUTPUTS.items():
        ours = begins_with(out / name, start) and not holds_run(out)
        check_replaceable(out / name, ours or config.overwrite, config.data.path)
    # The split is still read when every row is scored, to tell whether any were trained on.
    every_row = config.data.split == ""
    model = inputs.model(config)
    table, reading = inputs.table(model, replace(config.data, split=config.data.split or None))
    model = in_units_of(replace(model, schema=reading), table)
    with terminal.progress_bars() as bar:
        scores = evaluate(model, table, every_row, bar("Scoring"))
        terminal.scores(scores.overall)
        if config.baselines:
            comparison = compare(model, table, scores, config.seed, bar("Baselines"))
        else:
            comparison = alone(model, scores, "baselines=false left the baselines out.")
    write_text(out / _BY_TASK, terminal.as_csv(comparison.by_task))
    write_text(out / METRICS, json.dumps(scores.overall | _plain(comparison), indent=2) + "\n")
    write_text(out / _REPORT, report.render(model, table, scores, comparison, config.run))
    _summarise(comparison)
    terminal.item("Wrote", f"{out / _REPORT}, with {METRICS} and {_BY_TASK} beside it")


def _plain(comparison: Comparison) -> dict[str, Any]:
    def plain(found: Interval) -> dict[str, float | None]:
        return {end: x if math.isfinite(x) else None for end, x in found._asdict().items()}

    methods = {
        name: {k: plain(x) if isinstance(x, Interval) else x for k, x in method._asdict().items()}
        for name, method in comparison.methods.items()
    }
    return {"verdict": comparison.verdict, "caveat": comparison.caveat, "methods": methods}


def _summarise(comparison: Comparison) -> None:
    others = [(name.replace("_", " "), m) for name, m in comparison.methods.items() if m.excess]
    if others:
        losses = ", ".join(f"{name} {method.log_loss.value:.4g}" for name, method in others)
        terminal.item("Baselines", f"log loss: {losses}")
        terminal.item("Verdict", comparison.verdict)
    if comparison.caveat:
        terminal.item("" if others else "Baselines", comparison.caveat)
    if "worse" in (by_task := comparison.by_task) and by_task["worse"].any():
        worse = by_task[by_task["worse"]].sort_values("gain")["task"]
        terminal.item(
            "Worse", f"{len(worse):,} would gain from a linear model of their own: {listing(worse)}"
        )
