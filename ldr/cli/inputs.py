"""The run and the table that `predict` and `evaluate` start from."""

from dataclasses import replace

from ldr.cli.settings import NewRows
from ldr.data.table import Table
from ldr.fitted.model import FittedModel, load


def model_and_table(run: str, data: NewRows) -> tuple[FittedModel, Table]:
    """Columns are named as in the run, unless `data` names them otherwise."""
    model = load(run)
    roles = model.schema.roles
    names = {key: getattr(data, key, None) for key in ("task", "label", "split")}
    renamed = {key: name for key, name in names.items() if name}
    schema = replace(model.schema, roles=replace(roles, **renamed))
    table = schema.read(data.path, data.decimal)
    if "split" not in renamed and roles.split and table.find(roles.split) is None:
        # New rows need not come with a split.
        schema = replace(schema, roles=replace(schema.roles, split=None))
    return replace(model, schema=schema), table
