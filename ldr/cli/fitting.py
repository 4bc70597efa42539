"""The config groups of `train` and `validate`, as the library's keywords."""

from dataclasses import asdict
from typing import Any

from ldr.cli.settings import TableData, Train, Validate
from ldr.data.digits import digits
from ldr.data.teacher import Teacher
from ldr.settings import BatchSettings, values

SOURCES = {"teacher": "the teacher environment", "digits": "scikit-learn's digits"}
"""What a summary calls the built-in data."""


def module_settings(config: Train | Validate) -> dict[str, Any]:
    """Those of `LDRModule`. Any `backbone` has yet to be built."""
    settings = _settings(config.model) | {"solver": config.solver, "seed": config.seed}
    for group in ("posterior", "hyperposterior", "sharing"):
        option = getattr(config, group)
        settings |= {group: option.name, **_settings(option)}
    return settings


def data_settings(config: Train | Validate) -> tuple[Any, dict[str, Any], Any]:
    """The table and the settings of `TaskDataModule`; and the rows, if they are in no file yet."""
    own = _settings(config.data)
    shared = {key: own.pop(key) for key in values(config.data, BatchSettings)}
    shared |= {"likelihood": config.likelihood, "seed": config.seed}
    shared["encoder"] = config.model.encoder
    if isinstance(config.data, TableData):
        return own.pop("path"), own | shared, None
    if config.data.name == "digits":
        return (images := digits()), {"classes": "digit", **shared}, images
    table, truth = Teacher(**own).sample(config.seed)
    return table, shared, table.assign(true_probability=truth)


def _settings(option: Any) -> dict[str, Any]:
    return {key: value for key, value in asdict(option).items() if key != "name"}
