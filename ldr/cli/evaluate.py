"""`ldr evaluate`."""

import json

from ldr.cli import terminal
from ldr.cli.folders import METRICS, holds_run, output_path
from ldr.cli.inputs import model_and_table
from ldr.cli.settings import Evaluate
from ldr.errors import LDRError
from ldr.evaluation.scores import evaluate
from ldr.files import write_text

_BY_TASK = "tasks.csv"


def run(config: Evaluate) -> None:
    out = output_path(config.out, "evaluate")
    taken = [name for name in (METRICS, _BY_TASK) if (out / name).exists()]
    if taken and not config.overwrite and (holds_run(out) or len(taken) == 1):
        raise LDRError(
            f"{out} has a {taken[0]} that `ldr evaluate` did not write. "
            "Choose another out, or add overwrite=true to replace it."
        )
    model, table = model_and_table(config.run, config.data)
    with terminal.progress_bars() as bar:
        overall, by_task = evaluate(model, table, bar("Scoring"))
    # This table is for people, whose spreadsheets would run such an id as a formula.
    formulas = by_task["task"].str.match(r"[=+@-]") & ~by_task["task"].str.fullmatch(r"[+-][\d.]+")
    by_task["task"] = by_task["task"].mask(formulas, "'" + by_task["task"])
    write_text(out / _BY_TASK, by_task.to_csv(index=False, lineterminator="\n"))
    write_text(out / METRICS, json.dumps(overall, indent=2) + "\n")
    terminal.scores(overall)
    terminal.item("Wrote", f"{out / METRICS} and {out / _BY_TASK}")
