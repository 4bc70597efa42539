"""A linear model's coefficients and variance components, in the columns' own units."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from ldr.data.encoding.array import ArrayInput
from ldr.data.encoding.category import Category, Rank
from ldr.data.encoding.numeric import Numeric
from ldr.data.schema import Feature, Schema
from ldr.data.table import Table
from ldr.fitted.explanation import estimates
from ldr.fitted.explanation.columns import MISSING, encodings, is_vector
from ldr.fitted.explanation.estimates import Array, Estimate
from ldr.fitted.explanation.tasks import group_scales, noise
from ldr.fitted.explanation.typical import TypicalTask
from ldr.nn.network import Network

_INTERCEPT = "(Intercept)"


class MixedModel(NamedTuple):
    """The tables of a mixed model's summary. A category's first level is its reference."""

    coefficients: pd.DataFrame
    """By `term`: the `estimate`, its `std_error`, and a 90% `lower` and `upper`."""
    components: pd.DataFrame
    """By `group` and `term`: the `variance`, the `sd` with its `lower` and `upper`, and the
    `correlation` with the same group's intercept."""
    covariance: pd.DataFrame
    """The covariance between tasks of the terms that differ between them."""


def is_linear(network: Network) -> bool:
    """Whether it has neither an LDR nor grids."""
    return not (network.features or network.effects.grids or network.effects.inner)


def mixed_model(typical: TypicalTask) -> MixedModel:
    """Of a model that `is_linear`."""
    model, weights = typical.model, typical.model.predictor.weights
    names, inputs = _terms(model.schema)
    ones = np.arange(len(names)) == 0
    rows = typical.scale * torch.from_numpy(np.c_[inputs[:, model.network.direct_places], ones])
    draws, means = model.heads.draws, weights["head.mean"]
    mean = rows @ means.view(draws, -1, rows.shape[1]).mT @ typical.contrasts.T
    mean[:, 0] += typical.centre
    unsampled = 0.0 if typical.sampled else typical.unsampled_variance(rows.expand(draws, -1, -1))
    found = Estimate.of(mean, unsampled)
    error = (mean.var(0, correction=int(draws > 1)) + unsampled).sqrt().numpy()
    columns = {"estimate": None, "std_error": error.ravel()} | found.columns("estimate")
    coefficients = estimates.table(typical.classes, {"term": names}, columns)

    own = np.ones(rows.shape[1], bool)
    own[list(model.network.fixed)] = False
    varying = np.flatnonzero((rows.numpy()[:, own] != 0).any(1))
    terms, roots = (
        [names[i] for i in varying],
        typical.gain * rows[varying] @ weights["head.factor"],
    )
    covariance = (roots @ roots.mT).mean(0).numpy()
    correlation = covariance[0] / np.sqrt(covariance[0, 0] * covariance.diagonal())
    groups, residual = group_scales(typical), noise(typical)
    others = [x.unsqueeze(1) for x in (*groups.values(), *residual.values())]
    sizes = typical.size(torch.cat([roots.norm(dim=-1), *others], 1))
    components = {
        "group": ["task"] * len(terms) + [*groups] + ["Residual"] * len(residual),
        "term": terms + [_INTERCEPT] * len(groups) + [""] * len(residual),
        "variance": sizes.value**2,
        **sizes.columns("sd"),
        "correlation": np.r_[np.nan, correlation[1:], np.full(len(others), np.nan)],
    }
    return MixedModel(
        coefficients, pd.DataFrame(components), pd.DataFrame(covariance, terms, terms)
    )


def _terms(schema: Schema) -> tuple[list[str], Array]:
    """Their names, and [terms, inputs]: the inputs at the intercept, and what each term adds."""
    width = len(schema.owners)
    names, rows = [_INTERCEPT], [np.zeros(width)]
    for name, parts in encodings(schema).items():
        places = np.concatenate([start + np.arange(feature.width) for feature, start in parts])
        (_, origin), *terms = _of_column(name, [feature for feature, _ in parts])
        rows[0][places] = origin
        for term, change in terms:
            names.append(term)
            rows.append(np.zeros(width))
            rows[-1][places] = change
    return names, np.stack(rows)


def _of_column(name: str, features: list[Feature]) -> Iterator[tuple[str, Array]]:
    """The column's inputs at the intercept, and then its terms."""
    first, each = features[0], np.eye(features[0].width)
    if any(isinstance(feature, Category | Rank) for feature in features):
        yield from _of_levels(name, features)
    elif isinstance(first, Numeric):
        yield "", -first.centre / first.scale * each[0] - 0.5 * first.missing * each[-1]
        yield name, each[0] / first.scale
        if first.knots:
            yield f"{name}, as a normal score", each[1]
        if first.missing:
            yield f"{name}: {MISSING}", 0.5 * each[-1]
    elif isinstance(first, ArrayInput) and is_vector(first):
        scale = np.array(first.scale or [1.0] * first.width)
        yield "", -np.array(first.centre or [0.0] * first.width) / scale
        yield from ((f"{name}[{i}]", change) for i, change in enumerate(each / scale))
    else:  # an embedding's or an image's numbers have no meaning one by one
        yield "", np.zeros(first.width)


def _of_levels(name: str, features: list[Feature]) -> Iterator[tuple[str, Array]]:
    """Its encodings overlap, so only the differences between its levels can be estimated."""
    levels = next(x.levels for x in features if isinstance(x, Category | Rank))
    if any(isinstance(x, Numeric) and x.missing for x in features):
        levels = [*levels, ""]
    levels = sorted(levels, key=lambda level: level == "")
    table = Table(pd.DataFrame({name: levels}), "the levels")
    parts = [np.zeros((len(levels), feature.width), np.float32) for feature in features]
    for feature, out in zip(features, parts, strict=True):
        feature.encode(table, name, out)
    reference, *others = np.hstack(parts).astype(float)
    yield "", reference
    for level, own in zip(levels[1:], others, strict=True):
        yield f"{name}: {level or MISSING}", own - reference
