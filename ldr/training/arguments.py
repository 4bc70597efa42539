"""The checks on `LDRModule`'s arguments, and those of them that a model records."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ldr.errors import LDRError, check_at_least, check_choice, check_seed
from ldr.inference.heads import POSTERIORS, SOLVERS
from ldr.model.architecture import SHARINGS
from ldr.model.built_in import BUILT_IN
from ldr.model.prior import COVARIANCES, HYPERPRIORS

_METHOD = (
    *("covariance", "hyperprior", "megabytes", "posterior", "solver_steps", "hyperposterior"),
    *("learning_rate", "draws", "chains", "sharing", "deviation"),
)


def method(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As plain values, whatever kind of number was passed."""
    return {name: np.asarray(settings[name]).item() for name in _METHOD}


def check(settings: Mapping[str, Any]) -> None:
    choices = {
        "covariance": COVARIANCES,
        "hyperprior": HYPERPRIORS,
        "posterior": tuple(POSTERIORS),
        "solver": SOLVERS,
        "hyperposterior": ("sampled", "point"),
        "sharing": SHARINGS,
    }
    for name, allowed in choices.items():
        check_choice(name, settings[name], allowed)
    if settings["backbone"] not in (None, "tanh", *BUILT_IN):
        raise LDRError(
            f"backbone must be tanh, conv, mlp or an nn.Module; got {settings['backbone']!r}."
        )
    for name in ("hidden", "solver_steps", "draws", "chains"):
        check_at_least(name, settings[name], 1)
    for name in ("features", "direct_inputs", "learning_rate", "deviation", "megabytes"):
        check_at_least(name, settings[name], 0)
    check_seed(settings["seed"])
    if settings["deviation"] is not None and settings["sharing"] != "soft":
        raise LDRError("deviation applies to sharing=soft only.")
    if settings["hyperprior"] == "flat" and settings["hyperposterior"] == "sampled":
        raise LDRError(
            "A flat hyperprior leaves no proper posterior to sample. Use hyperposterior=point."
        )
