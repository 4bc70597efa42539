"""A report and the files beside it, as `evaluate`, `validate` and `explain` write them."""

import json
from pathlib import Path
from typing import Any

from ldr.cli import terminal
from ldr.cli.folders import METRICS, begins_with, check_replaceable, holds_run
from ldr.errors import counted, listing
from ldr.evaluation import report
from ldr.evaluation.comparison import Comparison
from ldr.files import write_text
from ldr.wording import short

REPORT, BY_TASK = "report.html", "tasks.csv"
OF_SCORES = {
    REPORT: report.START,
    METRICS: '{\n  "log_loss"',
    BY_TASK: "task,rows,training_rows,known_task,",
}


def check(out: Path, starts: dict[str, str], overwrite: bool, table: str | None) -> None:
    """Refuse to replace other files. How each output `starts` tells it from a user's own."""
    for name, start in starts.items():
        ours = begins_with(out / name, start) and not (name == METRICS and holds_run(out))
        check_replaceable(out / name, ours or overwrite, table)


def of_scores(metrics: dict[str, Any], comparison: Comparison, html: str) -> dict[str, str]:
    """The texts of `OF_SCORES`."""
    by_task = terminal.as_csv(comparison.by_task)
    return {REPORT: html, METRICS: json.dumps(metrics, indent=2) + "\n", BY_TASK: by_task}


def write(out: Path, texts: dict[str, str]) -> None:
    """Write the files by their names, and say so."""
    for name, text in texts.items():
        write_text(out / name, text)
    *others, last = (name for name in texts if name != REPORT)
    terminal.item("Wrote", f"{out / REPORT}, and beside it")
    terminal.paragraph("", f"{', '.join(others)} and {last}")


def summarise(comparison: Comparison) -> None:
    """Print how the model did beside the baselines."""
    others = [(name.replace("_", " "), m) for name, m in comparison.methods.items() if m.excess]
    if others:
        losses = ", ".join(f"{name} {short(method.log_loss.value, 4)}" for name, method in others)
        terminal.item("Baselines", f"log loss: {losses}")
        terminal.paragraph("Verdict", f"{comparison.verdict} {comparison.on_sharing or ''}")
    if comparison.caveat:
        terminal.item("" if others else "Baselines", comparison.caveat)
    if "worse" in (by_task := comparison.by_task) and by_task["worse"].any():
        worse = by_task[by_task["worse"]].sort_values("gain")["task"]
        better = f"a linear model of the task alone does better on {counted(len(worse), 'task')}"
        terminal.item("Alone", f"{better}: {listing(worse)}")
