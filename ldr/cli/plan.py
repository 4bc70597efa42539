"""`ldr plan`."""

import json
import os
import textwrap
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from ldr.cli import folders, inputs, terminal
from ldr.cli.settings import Plan, TrainingRows
from ldr.errors import LDRError, check_seed
from ldr.files import expand, remove, replacing, write_text
from ldr.planning import advice, figure
from ldr.planning.forecast import MULTIPLES, Forecast, forecast, too_thin
from ldr.settings import Prices

_PLAN, _FIGURE = "plan.json", "plan.png"


def run(config: Plan) -> None:
    """Forecast what more data would bring, and write the plan."""
    check_seed(config.seed)
    out = folders.output_path(config.out, "plan")
    ours = folders.begins_with(out / _PLAN, '{\n  "recommendation"')
    for name in (_PLAN, _FIGURE):
        folders.check_replaceable(out / name, ours or config.overwrite, config.data.path or None)
    model = inputs.model(config)
    if reason := too_thin(model):
        words = f"The data is too thin for a forecast: {reason}. Collect more, and ask again."
        _write(out, {"recommendation": words, "too_thin": True})
        remove(out / _FIGURE)
        return _say("Advice", words)

    data = config.data if config.data.path else _training_data(expand(config.run), config.data)
    table, reading = inputs.table(model, data)
    with terminal.progress_bars() as bar:
        found = forecast(replace(model, schema=reading), table, config.seed, bar("Forecasting"))
    plan = _plan(found, config.cost)
    _write(out, plan)
    with replacing(out / _FIGURE) as draft:
        figure.draw(found).savefig(draft, format="png", dpi=130)
    _summarise(found, plan)
    if reading.layout.shares_rows:
        _say("", "Each filled cell of a label column counts as a row here.")
    terminal.item("Wrote", f"{out / _PLAN} and {out / _FIGURE}")


def _training_data(run: Path, data: TrainingRows) -> TrainingRows:
    """The rows that the run says it learned from."""
    try:
        config = yaml.safe_load((run / folders.CONFIG).read_bytes())
        saved = config["data"]
        if "path" in saved:  # a relative one may be from another working folder
            path = expand(saved["path"])
            places = [run.resolve() / os.path.relpath(path, config["out"]), path]
        else:
            places = [run / folders.BUILT_IN_DATA[saved["name"]]]
    except (OSError, KeyError, TypeError, ValueError, yaml.YAMLError):
        raise LDRError(f"{run} does not say where its rows are. Give data.path=FILE.") from None
    # A workbook's sheet is named as if it were in a folder.
    found = [
        place for place in map(Path.resolve, places) if place.exists() or place.parent.is_file()
    ]
    if not found:
        raise LDRError(
            f"The run learned from {places[-1]}, which is not found from here. Give data.path=FILE."
        )
    # `adapt` may have been given other names than the model's, which are `train`'s.
    earlier = saved if "run" in config else {}
    names: dict[str, Any] = {k: earlier.get(k) for k, name in asdict(data).items() if name is None}
    return replace(data, **names, path=str(found[0]))


def _plan(found: Forecast, prices: Prices) -> dict[str, Any]:
    purchase, (a, b) = advice.best_purchase(found, prices), found.dimensions()
    return {
        "recommendation": advice.recommendation(found, purchase),
        "too_thin": False,
        "tasks": found.tasks,
        "rows_a_task": found.rows,
        "a": a._asdict(),
        "b": b._asdict(),
        "labels_for_a_new_task": found.labels_needed()._asdict(),
        "new_task_gap": found.new_task_gap,
        "rows_worth_one_task": advice.task_worth(found),
        "cost": asdict(advice.filled(prices, found)),
        "purchase": purchase._asdict() | {"change": purchase.change._asdict()},
        "changes": [
            {"times_tasks": tasks, "times_rows": rows, **found.change(tasks, rows)._asdict()}
            for tasks in MULTIPLES
            for rows in MULTIPLES
        ],
    }


def _write(out: Path, plan: dict[str, Any]) -> None:
    write_text(out / _PLAN, json.dumps(plan, indent=2) + "\n")


def _summarise(found: Forecast, plan: dict[str, Any]) -> None:
    def spanned(key: str) -> str:
        return "{} ({} to {})".format(*map(advice.amount, plan[key].values()))

    terminal.item("Today", f"{found.tasks:,} tasks of {advice.amount(found.rows)} rows on average")
    _say("Learned", f"a = {spanned('a')} weights for each task, and b = {spanned('b')} shared")
    for times in MULTIPLES[1:3]:
        terminal.item(f"{times}x tasks", advice.nats(found.change(times, 1)))
        terminal.item(f"{times}x rows", advice.nats(found.change(1, times)))
    behind = f"starts {plan['new_task_gap']:.2g} nats a row behind a trained one"
    _say(
        "New task",
        f"{behind}, and closes 90% of that with {spanned('labels_for_a_new_task')} labels",
    )
    worth = advice.amount(plan["rows_worth_one_task"])
    _say("Worth", f"to today's tasks, one more task is worth {worth} more rows of their own")
    _say("Advice", plan["recommendation"])


def _say(title: str, text: str) -> None:
    for number, line in enumerate(textwrap.wrap(text, 88)):
        terminal.item("" if number else title, line)
