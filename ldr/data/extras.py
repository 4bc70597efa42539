"""Reading a table's columns of weights, trials, exposures and events."""

import numpy as np
import torch
from torch import Tensor

from ldr.data.table import Table
from ldr.likelihoods.extras import RULES

_EVENTS = {"0": 0.0, "false": 0.0, "no": 0.0, "n": 0.0, "1": 1.0, "true": 1.0, "yes": 1.0, "y": 1.0}


def read_extra(table: Table, role: str, name: str, if_none: float | None = None) -> Tensor:
    """The column that plays this role. A bad cell is refused by its row.

    Given `if_none`, that stands in for an empty cell or a zero.
    """
    column, rule = table.require(name, f"Name the column with data.{role}."), RULES[role]
    if role == "event":
        codes, words = table.factorised(column)
        values = np.array([_EVENTS.get(word, np.nan) for word in words])[codes]
    else:
        values = table.finite_numbers(column, f"is not {rule.wording}.")
    extra = torch.tensor(values)
    excused = (extra.isnan() | (extra == 0)) & (if_none is not None)
    if (bad := ~(rule.allows(extra) | excused)).any():
        table.refuse(column, bad.numpy(), f"is not {rule.wording}.")
    return extra if if_none is None else extra.masked_fill(excused, if_none)
