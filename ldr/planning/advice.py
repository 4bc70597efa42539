"""From a forecast and prices to what to buy, in numbers and in words."""

import math
from dataclasses import astuple
from typing import NamedTuple

import numpy as np

from ldr.errors import counted
from ldr.evaluation.intervals import Interval
from ldr.planning.forecast import MULTIPLES, Forecast
from ldr.settings import Prices

_SPLITS = 41
_SLIGHT = 0.002

# The back-test of docs/planning.md, which scripts/benchmark_plan.py repeats.
RECORD = "In back-tests on 10 tables, the 90% intervals missed 3 of 19 outcomes."
UNCHECKED_RECORD = "In back-tests on 10 tables, unchecked 90% intervals missed 4 of 19 outcomes."


class Purchase(NamedTuple):
    """A way to spend a budget, and the change in log loss that it should bring."""

    more_tasks: int
    more_rows: float
    """For every task on average, the new ones included."""
    cost: float
    change: Interval


def filled(prices: Prices, forecast: Forecast) -> Prices:
    """With the defaults worked out from today's sizes."""
    usual = prices.row * forecast.rows
    return Prices(prices.task or usual, prices.row, prices.budget or usual * forecast.tasks)


def best_purchase(forecast: Forecast, prices: Prices) -> Purchase:
    """It leaves some of a budget that would reach past the forecast."""
    task, row, budget = astuple(filled(prices, forecast))
    now, furthest = forecast.tasks, MULTIPLES[-1] - 1

    def purchase(tasks: int) -> Purchase:
        left = max(budget - tasks * task, 0)
        rows = min(left / (row * (now + tasks)), furthest * forecast.rows)
        change = forecast.change(1 + tasks / now, 1 + rows / forecast.rows)
        return Purchase(tasks, rows, tasks * task + rows * row * (now + tasks), change)

    counts = np.linspace(
        0, min(math.floor(round(budget / task, 9)), furthest * now), _SPLITS
    ).round()
    return min(map(purchase, np.unique(counts).astype(int).tolist()), key=lambda p: p.change.value)


def task_worth(forecast: Forecast) -> float:
    """How many more rows of today's tasks do as much good as one more task."""
    by_tasks, by_rows = forecast.change(1.1, 1).value, forecast.change(1, 1.1).value
    return forecast.rows * by_tasks / by_rows if by_rows else 0.0


def recommendation(forecast: Forecast, purchase: Purchase) -> str:
    """The purchase in a few sentences."""
    tasks = purchase.more_tasks
    rows = round(purchase.more_rows * (forecast.tasks + tasks))
    new = f"{counted(tasks, 'more task')} like today's"
    percent = amount(100 * purchase.more_rows / forecast.rows)
    growth = f"{counted(rows, 'more row')}, so that each task grows by {percent}%"
    if not (tasks or rows):
        return "The budget buys neither a task nor a row."
    if not rows:
        what = f"Collect {new}, of about {amount(forecast.rows)} rows each."
    elif not tasks:
        what = f"Collect more rows for the tasks that you have: {growth}."
    else:
        what = f"Collect both: {new}, and {growth}."
    cost, change = amount(purchase.cost), nats(purchase.change)
    words = [what, f"For a cost of {cost}, log loss should change by {change}."]
    if purchase.change.value > -_SLIGHT:
        words.append("That is slight: new features may do more.")
    if purchase.more_rows >= (MULTIPLES[-1] - 1) * forecast.rows:
        words.append(f"The forecast reaches no further than {MULTIPLES[-1]} times today's sizes.")
    return " ".join(words)


def amount(value: float) -> str:
    """Whole from ten up, and otherwise to two digits."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def nats(change: Interval) -> str:
    """A change in log loss, in words."""
    return "{:+.4f} nats a row (90% interval {:+.4f} to {:+.4f})".format(*change)
