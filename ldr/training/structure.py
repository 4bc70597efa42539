"""The sizes that a module takes from its data, in a form that a checkpoint can hold."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ldr.fitted.adaptation import check_adaptable
from ldr.model.architecture import Architecture
from ldr.model.prior import Prior
from ldr.training import continuation, defaults
from ldr.training.datamodule import TaskDataModule

Structure = dict[str, Any]


def architecture(
    data: TaskDataModule, settings: Mapping[str, Any], custom: nn.Module | None
) -> Architecture:
    if data.init is not None:
        return continuation.architecture(data.init, settings)
    chosen = ("hidden", "features", "direct_inputs", "sharing", "seed")
    backbone = settings["backbone"] if custom is None else custom
    found = defaults.architecture(
        data.corpus, backbone=backbone, **{k: settings[k] for k in chosen}
    )
    if len(data.corpus.holdout):
        check_adaptable(found, "holdout_tasks")
    return found


def describe(architecture: Architecture, data: TaskDataModule, chains: int | None) -> Structure:
    corpus = data.corpus
    return {
        "architecture": architecture.to_json(),
        "trained": list(architecture.backbone.centres()) if architecture.backbone else [],
        "columns": list(corpus.schema.columns),
        "tasks": len(corpus.train),
        "chains": chains or defaults.chains(corpus),
        "intercept": data.intercept,
        "coding": corpus.schema.fingerprint(),
    }


def prior(structure: Structure, architecture: Architecture, settings: Mapping[str, Any]) -> Prior:
    return Prior(
        architecture,
        tuple(structure["columns"]),
        structure["tasks"],
        settings["covariance"],
        settings["hyperprior"],
        settings["deviation"],
        structure["intercept"],
    )
