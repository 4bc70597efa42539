"""The levels of a trained model's groupings: adding new ones, and what was learned of each."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from ldr.data.groups import Grouping
from ldr.errors import counted, listing
from ldr.fitted.backfitting import LevelPrior, backfit
from ldr.fitted.format import Model
from ldr.fitted.state import ModelState
from ldr.fitted.submission import Submission
from ldr.inference.gaussians import Heads
from ldr.nn.effects import SCALES, STD, VALUES, VARIANCES
from ldr.ragged.tasks import Indices

log = logging.getLogger(__name__)

_TELLING_ROWS = 8
_Z = 1.6449  # of a 90% interval


def with_new_levels(model: Model, given: Submission) -> Model:
    """The model, with effects for the levels that only these rows have. All others stay."""
    before, schema = model.network.effects, replace(model.schema, groups=given.groups)
    effects = replace(before, levels=schema.level_counts)
    if effects == before:
        return model
    if len(given.tasks.inputs) < _TELLING_ROWS:
        _warn_of_few_rows(model, given)
    new = torch.ones(sum(effects.sizes), dtype=torch.bool)
    for span, size in zip(effects.spans, before.sizes, strict=True):
        new[span][:size] = False
    weights = dict(model.weights)
    for name in (VALUES, STD, VARIANCES):
        old = weights[name]
        weights[name] = old.new_zeros(len(old), len(new), *old.shape[2:])
        weights[name][:, ~new] = old

    numbers = np.where(given.having("updated"), given.numbers, -1)

    def earlier(group: Indices) -> Heads:
        return model.heads.select(numbers[group])

    network, tasks = replace(model.network, effects=effects), given.tasks
    priors = earlier if (numbers >= 0).any() else None
    found = backfit(network, weights, tasks, LevelPrior(new), priors)
    saved = dict(model.laplace_prior())
    for name, block in found.saved(effects).items():  # so that a later run keeps them too
        saved[name] = torch.cat([saved[name], block[:, saved[name].shape[1] :]], 1)
    return replace(
        model, schema=schema, network=network, weights=found.weights, laplace_prior=saved.copy
    )


def _warn_of_few_rows(model: ModelState, given: Submission) -> None:
    rows = counted(len(given.tasks.inputs), "row")
    for before, after in zip(model.schema.groups, given.groups, strict=True):
        if new := after.levels[len(before.levels) :]:
            log.warning(
                f"In {after.name!r}, the effect of {listing(new)} is learned from {rows} alone, "
                "and later calls of adapt will not change it. Give a new level's rows together, or "
                "train again."
            )


def level_effects(model: ModelState) -> pd.DataFrame:
    """As `FittedModel.group_effects` describes it."""
    likelihood, parts = model.schema.likelihood, []
    for group, span in zip(model.schema.groups, model.network.effects.group_spans, strict=False):
        effect, std = (
            likelihood.logit_scale * model.weights[name][:, span].double().mean(0).flatten().numpy()
            for name in (VALUES, STD)
        )
        columns = {"effect": effect, "std": std, "lower": effect - _Z * std}
        parts.append(pd.DataFrame(columns | {"upper": effect + _Z * std}, _index(model, group)))
    none = pd.DataFrame(columns=["effect", "std", "lower", "upper"])
    return pd.concat(parts).sort_index() if parts else none


def _index(model: ModelState, group: Grouping) -> pd.MultiIndex:
    axes, likelihood = {"group": [group.name], "level": group.levels}, model.schema.likelihood
    if likelihood.outputs > 1:
        axes["class"] = list(likelihood.named("prediction", np.arange(likelihood.outputs)))
    return pd.MultiIndex.from_product(list(axes.values()), names=list(axes))


def scales(model: ModelState) -> pd.Series:
    """As `FittedModel.group_scales` describes them."""
    names, found = [group.name for group in model.schema.groups], np.zeros(0)
    if names:
        own = model.weights[SCALES][:, len(model.network.effects.grids) :][:, : len(names)]
        found = np.median(own.double().numpy(), axis=0)
    index = pd.Index(names, name="group")
    return pd.Series(model.schema.likelihood.logit_scale * found, index, name="scale")
