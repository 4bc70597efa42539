"""The run, the backbone and the table that a command starts from."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ldr.cli.settings import NewRows, UsesRun
from ldr.data.layouts import Layout
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.fitted.model import FittedModel, load
from ldr.settings import check, values


def backbone(spec: Any, setting: str, seed: int = 0) -> Any:
    """Build the module that the user's own settings name. A run's files never reach this."""
    if not isinstance(spec, dict):
        return spec
    from hydra.utils import instantiate

    if "_target_" not in spec:
        raise LDRError(f"Name the module's class with {setting}._target_=package.Class.")
    if (here := str(Path.cwd())) not in sys.path:  # last, so that it shadows nothing
        sys.path.append(here)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = instantiate(spec, _convert_="all")
    except Exception as error:
        cause = error.__cause__ or error
        raise LDRError(f"Cannot build {setting}, {spec['_target_']}: {cause}") from error
    if not isinstance(module, nn.Module):
        raise LDRError(f"{setting} must be an nn.Module; got {type(module).__name__}.")
    return module


def model(config: UsesRun) -> FittedModel:
    """The run that a command names."""
    if not isinstance(config.backbone, dict | None):
        raise LDRError("Name the module's class with backbone._target_=package.Class.")
    return load(config.run, backbone(config.backbone, "backbone"), config.solver)


def table(model: FittedModel, data: NewRows) -> tuple[Table, Schema]:
    """And the schema that reads it, since `data` may name the columns otherwise than the run."""
    check(data, "data.")
    header = replace(model.schema.layout, task=data.task or model.schema.layout.task)
    found = model.schema.with_layout(header).read(data.path, data.decimal, data.skip_rows)
    return found, model.schema.for_table(found, **values(data, Layout))
