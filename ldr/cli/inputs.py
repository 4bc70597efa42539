"""The run and the table that `predict` and `evaluate` start from."""

from dataclasses import replace

from ldr.cli.settings import NewRows
from ldr.data.reader import read_table
from ldr.data.table import Table
from ldr.fitted.model import FittedModel, load


def model_and_table(run: str, data: NewRows) -> tuple[FittedModel, Table]:
    """Columns are named as in the run, unless `data` names them otherwise."""
    model = load(run)
    renamed = {
        k: v for k in ("task", "label", "split") if (v := getattr(data, k, None)) is not None
    }
    roles = replace(model.schema.roles, **renamed)
    table = read_table(data.path, roles.task, data.decimal)
    if "split" not in renamed and roles.split and table.find(roles.split) is None:
        roles = replace(roles, split=None)  # new rows need not come with a split
    return replace(model, schema=replace(model.schema, roles=roles)), table
