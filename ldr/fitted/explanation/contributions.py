"""One row's logit, as a sum of what its features, its task and its groups contribute."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ldr.data.table import Table
from ldr.fitted.explanation import estimates
from ldr.fitted.explanation.columns import Column, columns_of, shown
from ldr.fitted.explanation.estimates import Estimate
from ldr.fitted.explanation.features import affordable_rows
from ldr.fitted.explanation.tasks import departures, summary
from ldr.fitted.explanation.typical import Logits, TypicalTask
from ldr.likelihoods.extras import group_key
from ldr.nn.effects import SCALES, STD
from ldr.ragged.batch import Batch

_MOST_ORDERS, _SHARE_OF_THE_WORK = 64, 8


def contributions(typical: TypicalTask, row: Table, task: str, number: int) -> pd.DataFrame:
    """As `Explanation.contributions` describes them, for a table of one row."""
    schema, classes = typical.model.schema, typical.classes
    inputs, columns = schema.inputs(row), list(columns_of(schema, row))

    def part(kind: str, names: list[str], values: list[str], found: Estimate) -> pd.DataFrame:
        keys = {"kind": kind, "name": names, "value": values}
        return estimates.table(classes, keys, found.columns("effect"))

    start = typical.logits(torch.zeros_like(inputs))
    start = start._replace(mean=start.mean + typical.centre)
    parts = [part("start", ["an average row in a typical task"], [""], typical.estimate(start))]
    if columns:
        values = [shown(column.values[0]) if column.values else "" for column in columns]
        shares = typical.estimate(_shapley(typical, columns, inputs[0]))
        features = part("feature", [column.name for column in columns], values, shares)
        parts.append(features.sort_values("effect", key=abs, ascending=False, kind="stable"))
    own = summary(departures(typical, inputs, np.array([number])))
    parts.append(part("task", ["task" if number >= 0 else "a task that is new"], [task], own))
    for place, group in enumerate(schema.groups):
        level = row.text(row.require(group.name, "Check data.groups.")).iloc[0]
        found = _of_level(typical, inputs, place, int(group.numbers(row)[0]))
        parts.append(part("group", [group.name], [level], found))
    return pd.concat(parts, ignore_index=True)


def _shapley(typical: TypicalTask, columns: list[Column], row: Float[Tensor, " d"]) -> Logits:
    """What each column adds as they take their values in turn, on average over their orders.

    An input of zero is its training mean. Each order is also taken backwards, which makes the
    average exact for interactions of two columns.
    """
    count, rng = len(columns), np.random.default_rng(0)
    affordable = affordable_rows(typical) // (_SHARE_OF_THE_WORK * 2 * count)
    forwards = [rng.permutation(count) for _ in range(np.clip(affordable, 1, _MOST_ORDERS))]
    orders = forwards + [count - 1 - turns for turns in forwards] if count > 1 else forwards[:1]
    owners = np.zeros(len(row), np.int64)
    for place, column in enumerate(columns):
        owners[column.inputs] = place

    def added(turns: np.ndarray) -> Logits:
        path = row * torch.from_numpy(turns[owners] < np.arange(count + 1)[:, None])
        return typical.logits(path).map(lambda x: x.diff(dim=1)[:, turns])

    total = added(orders[0])
    for turns in orders[1:]:
        total = Logits(*map(torch.add, total, added(turns)))
    return total.map(lambda x: x / len(orders))


def _of_level(typical: TypicalTask, inputs: Tensor, group: int, level: int) -> Estimate:
    """With any grids within that level. A level that is unknown has its prior."""
    effects, weights = typical.model.network.effects, typical.model.predictor.weights
    index = torch.zeros(1, 1, dtype=torch.long)
    bare = Batch.unlabelled(inputs.double(), index, index[0])
    within = bare._replace(extras={group_key(group): index + level})
    shift = (effects.shift(weights, within) - effects.shift(weights, bare)).mean(0).T
    if level < 0:
        prior = weights[SCALES][:, len(effects.grids) + group].square().mean()
        variance = prior.expand_as(shift)
    else:
        variance = weights[STD][:1, effects.group_spans[group].start + level].square()
    contrasts = typical.scale * typical.contrasts
    return Estimate.of((shift @ contrasts.T)[None], variance @ contrasts.square().T)
