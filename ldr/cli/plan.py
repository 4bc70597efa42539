"""`ldr plan`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ldr.cli import folders, inputs, refits, sources, terminal
from ldr.cli.settings import Plan, TrainingRows
from ldr.errors import LDRError, check_seed
from ldr.files import expand, remove, replacing, write_text
from ldr.fitted.model import FittedModel
from ldr.planning import advice, check, figure, rows
from ldr.planning.correction import Corrected, corrected
from ldr.planning.forecast import MULTIPLES, Forecast, forecast, too_thin
from ldr.progress import Progress
from ldr.ragged.tasks import Tasks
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
        return terminal.paragraph("Advice", words)

    data = config.data
    real = _read(model, data) if data.path else _learned_from(model, expand(config.run), data)
    unchecked = check.obstacle(model, real) if config.refits else "refits is false"
    with terminal.progress_bars() as bar:
        found = forecast(model, real, config.seed, bar("Forecasting"), not unchecked)
        if not unchecked:
            found, unchecked = _checked(found, model, real, config, bar("Refitting"))
    plan = _plan(found, config.cost) | {"check": _check(found, unchecked)}
    _write(out, plan)
    with replacing(out / _FIGURE) as draft:
        figure.draw(found).savefig(draft, format="png", dpi=130)
    _summarise(found, plan)
    if model.schema.layout.shares_rows:
        terminal.paragraph("", "Each filled cell of a label column counts as a row here.")
    terminal.item("Wrote", f"{out / _PLAN} and {out / _FIGURE}")


def _read(model: FittedModel, data: TrainingRows) -> Tasks:
    table, reading = inputs.table(model, data)
    return rows.known_tasks(replace(model, schema=reading), table)


def _learned_from(model: FittedModel, run: Path, data: TrainingRows) -> Tasks:
    """The rows of the run's tables. Some may have gone, if the rest have enough."""
    found, failures = None, []
    for source in sources.of_run(run):
        if not (path := source.find()):
            failures.append(sources.lost(run, source))
            continue
        try:
            more = _read(model, sources.rows_at(source, path, data))
        except LDRError as error:
            failures.append(str(error))
            continue
        found = more if found is None else rows.topped_up(model, found, more)
        if rows.share(model, found) >= rows.NEARLY_ALL:
            break
    if found is None or (failures and rows.share(model, found) < rows.ENOUGH):
        raise LDRError(failures[0] if failures else sources.lost(run))
    return found


def _checked(
    found: Forecast, model: FittedModel, real: Tasks, config: Plan, progress: Progress
) -> tuple[Forecast, str | None]:
    """The forecast as refits correct it; or as it was, and the reason."""
    refit = refits.like(model, expand(config.run), config.seed)
    try:
        measured = check.measure(model, real, found, refit, config.seed, progress)
    except LDRError as error:
        return found, f"a refit failed ({str(error).rstrip('.')})"
    return corrected(found, measured), None


def _check(found: Forecast, unchecked: str | None) -> dict[str, Any]:
    if not isinstance(found, Corrected):
        return {"checked": False, "reason": unchecked, "record": advice.UNCHECKED_RECORD}
    tasks, more_rows = (
        {"predicted": step.predicted, "measured": step.measured, "standard_error": step.error}
        for step in (found.check.tasks, found.check.rows)
    )
    steps = {"rows_aside": found.check.rows_aside, "tasks": tasks, "rows": more_rows}
    return {"checked": True, **steps, "record": advice.RECORD}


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
    terminal.paragraph(
        "Learned", f"effective parameters: a = {spanned('a')} per task, b = {spanned('b')} shared"
    )
    for times in MULTIPLES[1:3]:
        terminal.item(f"{times}x tasks", advice.nats(found.change(times, 1)))
        terminal.item(f"{times}x rows", advice.nats(found.change(1, times)))
    gap = f"log loss starts {plan['new_task_gap']:.2g} above a trained task's"
    terminal.paragraph(
        "New task",
        f"{gap}; {spanned('labels_for_a_new_task')} labelled rows remove 90% of that gap",
    )
    worth = advice.amount(plan["rows_worth_one_task"])
    terminal.paragraph(
        "Worth", f"one more task helps the existing tasks as much as {worth} more rows"
    )
    _summarise_check(plan["check"])
    terminal.paragraph("Advice", plan["recommendation"])


def _summarise_check(found: dict[str, Any]) -> None:
    if found["checked"]:
        aside = f"scored on {found['rows_aside']:,} training rows that were set aside"
        terminal.paragraph("Check", f"{check.FITS} refits, {aside}, have corrected the forecast")
        line = "predicted {predicted:+.4f}, measured {measured:+.4f} (s.e. {standard_error:.4f})"
        for what in ("tasks", "rows"):
            terminal.paragraph("", f"from half the {what} to all: {line.format(**found[what])}")
    else:
        terminal.paragraph("Check", f"The forecast is unchecked, because {found['reason']}.")
    terminal.paragraph("Record", found["record"])
