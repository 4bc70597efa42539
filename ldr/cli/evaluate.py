"""`ldr evaluate`."""

import json
from dataclasses import replace

from ldr.cli import terminal
from ldr.cli.folders import METRICS, begins_with, check_replaceable, holds_run, output_path
from ldr.cli.inputs import model_and_table
from ldr.cli.settings import Evaluate
from ldr.evaluation.scores import evaluate
from ldr.files import write_text

_BY_TASK = "tasks.csv"
# How each output begins, which tells it from a user's file of the same name.
_OUTPUTS = {METRICS: '{\n  "log_loss"', _BY_TASK: "task,rows,training_rows,known_task,"}


def run(config: Evaluate) -> None:
    out = output_path(config.out, "evaluate")
    for name, start in _OUTPUTS.items():
        ours = begins_with(out / name, start) and not holds_run(out)
        check_replaceable(out / name, ours or config.overwrite, config.data.path)
    # The split is still read when every row is scored, to tell whether any were trained on.
    every_row = config.data.split == ""
    names = replace(config.data, split=config.data.split or None)
    model, table, reading = model_and_table(config, names)
    with terminal.progress_bars() as bar:
        overall, by_task = evaluate(
            replace(model, schema=reading), table, every_row, bar("Scoring")
        )
    write_text(out / _BY_TASK, terminal.as_csv(by_task))
    write_text(out / METRICS, json.dumps(overall, indent=2) + "\n")
    terminal.scores(overall)
    terminal.item("Wrote", f"{out / METRICS} and {out / _BY_TASK}")
