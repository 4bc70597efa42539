"""Bayesian learning to learn: one model for many small related tasks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ldr.errors import LDRError

if TYPE_CHECKING:
    from ldr import nn, theory
    from ldr.fitted.model import FittedModel, load
    from ldr.training.cross_validation import validate
    from ldr.training.datamodule import TaskDataModule
    from ldr.training.estimators import LDRClassifier, LDRRegressor
    from ldr.training.module import LDRModule

__version__ = "0.1.0"
# Every later release keeps these. docs/api.md lists their supported members.
__all__ = [
    "FittedModel",
    "LDRClassifier",
    "LDRError",
    "LDRModule",
    "LDRRegressor",
    "TaskDataModule",
    "load",
    "nn",
    "theory",
    "validate",
]

# Imported on first use: Lightning takes seconds, and neither `--help` nor `load` needs it.
_HOMES = {
    "FittedModel": "ldr.fitted.model",
    "load": "ldr.fitted.model",
    "LDRClassifier": "ldr.training.estimators",
    "LDRRegressor": "ldr.training.estimators",
    "LDRModule": "ldr.training.module",
    "TaskDataModule": "ldr.training.datamodule",
    "validate": "ldr.training.cross_validation",
}


def _unpickle(payload: dict[str, Any], report: Any) -> "FittedModel":
    """Every pickle of a model names this function, so it must stay here."""
    from ldr.fitted import model, pickles

    return pickles.from_payload(model.FittedModel, payload, report)


def __getattr__(name: str) -> Any:
    if name in ("nn", "theory"):
        return import_module(f"ldr.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ldr' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    """Tab completion offers the public names before they have been imported."""
    return sorted({*globals(), *__all__})
