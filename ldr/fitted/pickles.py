"""Pickles of a model. They hold the versioned format, so that moving a class breaks none."""

import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any

import pandas as pd
from safetensors.torch import load, save
from torch import Tensor, nn

from ldr.data.encoding.array import ArrayInput
from ldr.data.encoding.category import Category
from ldr.data.encoding.numeric import Numeric
from ldr.data.layouts import layout_of
from ldr.data.schema import Schema
from ldr.fitted.format import from_plain, to_plain
from ldr.fitted.ledger import Ledger
from ldr.fitted.negatives import SyntheticNegatives
from ldr.fitted.state import ModelState
from ldr.inference.heads import HeadInference
from ldr.likelihoods.bernoulli import Bernoulli
from ldr.likelihoods.gaussian import Gaussian
from ldr.nn.encoders.built_in import ConvNet, WideNet
from ldr.nn.network import Network
from ldr.nn.store import HeadSizes, HeadStore


def stand_in(modules: dict[str, dict[str, type]]) -> None:
    """Let old pickles find these classes under their names in modules that have lost them."""
    for name, classes in modules.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(classes)


class _ReleasedFile(SimpleNamespace):
    """A file of a model that the first release loaded and then pickled."""

    def __call__(self) -> dict[str, Tensor]:
        return self.tensors


# The first release pickled a model's own objects.
stand_in(
    {
        "ldr.data.array_input": {"ArrayInput": ArrayInput},
        "ldr.data.features": {"Numeric": Numeric, "Category": Category},
        "ldr.data.labels": {"BinaryLabel": Bernoulli, "NumericLabel": Gaussian},
        "ldr.data.roles": {"Roles": SimpleNamespace},
        "ldr.fitted.format": {"_MappedFile": _ReleasedFile},
        "ldr.fitted.rivals": {"Rivals": SyntheticNegatives},
        "ldr.fitted.store": {"HeadStore": SimpleNamespace},
        "ldr.model.architecture": {"Architecture": SimpleNamespace},
        "ldr.model.backbone": {"Backbone": nn.Module},
        "ldr.model.built_in": {"ConvNet": ConvNet, "WideNet": WideNet},
    }
)


def to_payload(model: ModelState) -> dict[str, Any]:
    """The model's files as text and bytes, and the user's module if the LDR is one."""
    saved, network = to_plain(model), model.network
    saved["files"] = {name: save(tensors) for name, tensors in saved["files"].items()}
    return saved | {"backbone": network.encoder.user_module(), "solver": network.inference.solver}


def from_payload(kind: type[Any], payload: dict[str, Any], report: Any) -> Any:
    """The inverse of `to_payload`."""
    saved = payload | {"files": {name: load(data) for name, data in payload["files"].items()}}
    model = from_plain(kind, saved, payload["backbone"], payload["solver"])
    return replace(model, reporter=_reporter(report))


def _reporter(report: pd.DataFrame | None) -> Callable[[], pd.DataFrame] | None:
    return None if report is None else report.copy


def schema_from_first_release(old: Any) -> Schema:
    """Today's schema, from one that holds the first release's fields."""
    return Schema(layout_of(**vars(old.roles)), old.features, old.label, old.decimal)


def from_first_release(fields: dict[str, Any]) -> dict[str, Any]:
    """Today's fields of a model, from those that the first release pickled."""
    old = SimpleNamespace(**fields)
    schema = schema_from_first_release(old.schema)
    sizes = vars(old.inference.architecture)
    backbone = sizes["backbone"]
    network = Network.from_json(
        sizes | {"backbone": backbone and vars(backbone)},
        HeadInference(schema.likelihood, old.inference.posterior),
        old.settings["deviation"],
        backbone.module if backbone and backbone.kind == "custom" else None,
    )
    if backbone:
        network.encoder.restore(backbone.module.state_dict(), old.weights)
    heads = HeadStore(
        HeadSizes.of(network), old.heads.draws, old.heads.chunk_tasks, list(old.heads.chunks)
    )
    kept = {name: fields[name] for name in ("weights", "settings")}
    renamed = {
        "ledger": Ledger.of(old.tasks.index.tolist(), old.tasks, old.submissions),
        "input_norm_quantile": old.reach,
        "negatives": old.rivals,
        "reporter": _reporter(old.report),
        "laplace_prior": old.memory,
    }
    return {"schema": schema, "network": network, "heads": heads, **kept, **renamed}
