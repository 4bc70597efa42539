"""From a forecast and prices to what to buy, in numbers and in words."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ldr.errors import LDRError
from ldr.evaluation.intervals import Interval
from ldr.planning.forecast import MULTIPLES, Forecast

_SPLITS = 41
_SLIGHT = 0.002


@dataclass(frozen=True)
class Prices:
    task: float | None = None
    """Of one more task, with as many rows as today's have. By default that of those rows."""
    row: float = 1.0
    budget: float | None = None
    """By default what doubling every task's rows would cost."""

    def __post_init__(self) -> None:
        for name, price in vars(self).items():
            if price is not None and not 0 < price < math.inf:
                raise LDRError(f"cost.{name} must be above zero; got {price!r}.")

    def filled(self, forecast: Forecast) -> tuple[float, float, float]:
        usual = self.row * forecast.rows
        return self.task or usual, self.row, self.budget or usual * forecast.tasks


class Purchase(NamedTuple):
    more_tasks: int
    more_rows: float
    """For every task on average, the new ones included."""
    cost: float
    change: Interval


def best_purchase(forecast: Forecast, prices: Prices) -> Purchase:
    """It leaves some of a budget that would reach past the forecast."""
    (task, row, budget), now, furthest = prices.filled(forecast), forecast.tasks, MULTIPLES[-1] - 1

    def purchase(tasks: int) -> Purchase:
        left = max(budget - tasks * task, 0)
        rows = min(left / (row * (now + tasks)), furthest * forecast.rows)
        change = forecast.change(1 + tasks / now, 1 + rows / forecast.rows)
        return Purchase(tasks, rows, tasks * task + rows * row * (now + tasks), change)

    counts = np.linspace(0, min(budget // task, furthest * now), _SPLITS).round()
    return min(map(purchase, np.unique(counts).astype(int).tolist()), key=lambda p: p.change.value)


def task_worth(forecast: Forecast) -> float:
    """How many more rows of today's tasks do as much good as one more task."""
    by_tasks, by_rows = forecast.change(1.1, 1).value, forecast.change(1, 1.1).value
    return forecast.rows * by_tasks / by_rows if by_rows else 0.0


def recommendation(forecast: Forecast, purchase: Purchase) -> str:
    tasks, rows = purchase.more_tasks, purchase.more_rows * (forecast.tasks + purchase.more_tasks)
    each = f"{round(rows):,} more rows, about {amount(purchase.more_rows)} for each task"
    if tasks and round(rows):
        what = f"Collect both: {tasks:,} more tasks like today's, and {each}."
    elif tasks:
        what = f"Collect more tasks: {tasks:,} more, each with about {amount(forecast.rows)} rows."
    elif round(rows):
        what = f"Collect more rows for the tasks that you have: {each}."
    else:
        return "The budget buys neither a task nor a row."
    effect = f"For a cost of {amount(purchase.cost)}, log loss should change by "
    slight = " That is slight: new features may do more." * (purchase.change.value > -_SLIGHT)
    return f"{what} {effect}{nats(purchase.change)}.{slight}"


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def nats(change: Interval) -> str:
    return "{:+.4f} nats a row (90% interval {:+.4f} to {:+.4f})".format(*change)
