"""The run, the backbone and the table that a command starts from."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ldr.cli.settings import NewRows, UsesRun
from ldr.data.chunks import Chunks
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
    if "_target_" not in spec:
        raise LDRError(f"Name the module's class with {setting}._target_=package.Class.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return build(spec, setting, nn.Module, "an nn.Module")


def build(spec: dict[str, Any], setting: str, kind: type, called: str | None = None) -> Any:
    """The object of this `kind` that a `_target_` in the user's own settings names."""
    from hydra.utils import instantiate

    if (here := str(Path.cwd())) not in sys.path:  # last, so that it shadows nothing
        sys.path.append(here)
    with building(f"{setting}, {spec['_target_']}"):
        built = instantiate(spec, _convert_="all")
    if not isinstance(built, kind):
        called = called or f"a {kind.__name__}"
        raise LDRError(f"{setting} must be {called}; got {type(built).__name__}.")
    return built


@contextmanager
def building(what: str) -> Iterator[None]:
    """Whatever a constructor raises is a mistake in its arguments."""
    try:
        yield
    except Exception as error:
        raise LDRError(f"Cannot build {what}: {error.__cause__ or error}") from error


def model(config: UsesRun) -> FittedModel:
    """The run that a command names."""
    if not isinstance(config.backbone, dict | None):
        raise LDRError("Name the module's class with backbone._target_=package.Class.")
    return load(config.run, backbone(config.backbone, "backbone"), config.solver)


def table(model: FittedModel, data: NewRows) -> tuple[Table, Schema]:
    """And the schema that reads it, since `data` may name the columns otherwise than the run."""
    found = _finding_header(model, data).read(data.path, data.decimal, data.skip_rows)
    return found, model.schema.for_table(found, **values(data, Layout))


def chunks(model: FittedModel, data: NewRows) -> tuple[Chunks, Schema]:
    """As `table`, for a file that may not fit in memory."""
    found = Chunks(_finding_header(model, data), data.path, data.decimal, data.skip_rows)
    return found, model.schema.for_table(found.sample, **values(data, Layout))


def _finding_header(model: FittedModel, data: NewRows) -> Schema:
    """The schema that finds a file's header by the column of tasks that `data` names."""
    check(data, "data.")
    header = replace(model.schema.layout, task=data.task or model.schema.layout.task)
    return model.schema.with_layout(header)
