"""Which likelihood the labels get, and what `auto` says where another may suit them better."""

import logging
from typing import NamedTuple

import numpy as np

from ldr.errors import LDRError, listing
from ldr.likelihoods import AUTO, LIKELIHOODS, likelihood_class
from ldr.likelihoods.base import Likelihood
from ldr.likelihoods.labels import Labels
from ldr.likelihoods.levels import Levels
from ldr.likelihoods.units import Spreads

log = logging.getLogger(__name__)

_IMPLIED = {"trials": "binomial", "exposure": "negative_binomial", "event": "weibull"}
_MOST_CLASSES = 100
_MOST_RATINGS, _FEWEST_ROWS = 11, 20
_WILD, _WILD_SHARE = 20.0, 0.02  # robust standard deviations, and how many labels may be so far
_SKEW = 2.0  # the upper tail's length over the lower one's
_LOGNORMAL = "likelihood=lognormal, with data.event if some are censored"


class Choice(NamedTuple):
    """A likelihood with its encoding, and the reason if `auto` chose it."""

    likelihood: Likelihood
    reason: str | None


def choose(setting: str, labels: Labels) -> Choice:
    """The likelihood that the setting names or implies, fitted to the training labels."""
    name, reason = _implied(labels, AUTO[setting]) if setting in AUTO else (setting, None)
    kind = likelihood_class(name)
    check_settings(kind, [*labels.extras], labels.positive, labels.levels is not None)
    likelihood = kind.fit(labels)
    if reason:
        log.info(f"{labels.location}: likelihood={name}, as {reason}.")
    if reason and (doubt := _doubt(likelihood, labels, plain=name == AUTO[setting])):
        log.warning(doubt)
    return Choice(likelihood, reason)


def check_settings(
    kind: type[Likelihood], extras: list[str], positive: str | None, levels: bool
) -> None:
    """Refuse the keys of `data` that this likelihood would ignore."""
    for key in extras:
        if key not in ("weight", kind.takes):
            takers = " or ".join(x for x in LIKELIHOODS if likelihood_class(x).takes == key)
            raise LDRError(f"data.{key} is for likelihood={takers}, and not for {kind.name}.")
    if positive is not None and not kind.binary:
        raise LDRError(f"data.positive needs two-valued labels, not likelihood={kind.name}.")
    if levels and not issubclass(kind, Levels):
        raise LDRError(f"data.levels is for likelihood=ordinal or categorical, not {kind.name}.")


def _implied(labels: Labels, for_numbers: str) -> tuple[str, str]:
    """The likelihood's name, and why."""
    table, column = labels.table, labels.column
    for key, name in _IMPLIED.items():
        if key in labels.extras:
            return name, f"data.{key} is given"
    if labels.levels is not None:
        return "ordinal", "data.levels is given"
    if labels.positive is None and len(labels.order or ()) > 2:
        return "ordinal", "the labels are an ordered Categorical"
    values = table.distinct(column)
    if labels.positive is not None or len(values) <= 2:
        return "bernoulli", "the labels have two values"
    if labels.are_categories and len(values) <= _MOST_CLASSES:
        return "categorical", "the labels are a Categorical"
    if labels.words.mean() <= 0.5:  # a word among numbers is refused by its row
        return for_numbers, "the labels are numbers"
    if len(values) > _MOST_CLASSES or 2 * len(values) > max(len(table), _FEWEST_ROWS):
        raise LDRError(
            f"{labels.location} has {len(values):,} different words in {len(table):,} rows, such "
            f"as {listing(values, 4)}. If those are classes, set likelihood=categorical. "
            "Otherwise name the column to predict with data.label."
        )
    return "categorical", "the labels are words"


def _doubt(likelihood: Likelihood, labels: Labels, plain: bool) -> str | None:
    """What is suspect about the choice. Labels are `plain` if taken for measurements."""
    if len(labels.table) < _FEWEST_ROWS or not (plain or likelihood.outputs > 1):
        return None
    numbers, table = likelihood.numbers(labels), labels.table
    if (stray := _stray(numbers)).any():
        advice = (
            "If it is a mistake, correct it or empty the cell, and they get likelihood=bernoulli. "
            "If not, name the likelihood, such as poisson or categorical."
        )
        return table.about(labels.column, stray, f"is rare among two-valued labels. {advice}")
    if not plain:
        return None
    # Tasks with their own units say nothing of the shape of the rest.
    scales = np.asarray(likelihood.task_extras(labels.tasks).get("scale", likelihood.logit_scale))
    usual = numbers[np.broadcast_to(scales == likelihood.logit_scale, numbers.shape)]
    skewed = not labels.wide and len(usual) >= _FEWEST_ROWS and _is_skewed(usual)
    if not skewed and (wild := _wild(numbers, labels)).any():
        advice = (
            "Correct it if it is a mistake, or empty the cell if it stands for a missing label."
        )
        return table.about(labels.column, wild, f"is far from the other labels. {advice}")
    looks = _looks(numbers, skewed)
    return looks and f"{labels.location} is modelled as plain numbers, but {looks}."


def _stray(numbers: np.ndarray) -> np.ndarray:
    """Marks the few labels, if any, that keep the rest from having just two values."""
    values, counts = np.unique(numbers, return_counts=True)
    # Between values that are equally rare, the one nearer to the rest belongs.
    usual = values[np.lexsort((np.abs(values - np.median(numbers)), -counts))[:2]]
    stray = ~np.isin(numbers, usual)
    return stray & (stray.sum() <= max(_WILD_SHARE * len(numbers), 1))


def _looks(numbers: np.ndarray, skewed: bool) -> str | None:
    whole, low, high = not (numbers % 1).any(), numbers.min(), numbers.max()
    if (count := len(np.unique(numbers))) <= _MOST_RATINGS:
        counts = ", or counts (likelihood=poisson or negative_binomial)" * bool(whole and low >= 0)
        return (
            f"its {count} values, {low:g} to {high:g}, look like ratings (use likelihood=ordinal), "
            f"class codes (likelihood=categorical){counts}"
        )
    if whole and (low == 0 or (low > 0 and skewed)):
        amounts = f". For amounts or times, use {_LOGNORMAL}" * bool(low > 0)
        return (
            "looks like counts. Use likelihood=negative_binomial or poisson, with data.exposure if "
            f"there is one. For successes out of a number of trials, set data.trials{amounts}"
        )
    if skewed and low > 0:
        return f"looks like a skewed amount. Use {_LOGNORMAL}"
    if skewed:
        return "looks like a skewed amount. likelihood=lognormal suits those, if none is zero"
    return None


def _is_skewed(numbers: np.ndarray) -> bool:
    low, middle, high = np.quantile(numbers, [0.05, 0.5, 0.95])
    lopsided = high - middle > _SKEW * (middle - low)
    return bool(lopsided and numbers.min() >= 0 and len(np.unique(numbers)) > _MOST_RATINGS)


def _wild(numbers: np.ndarray, labels: Labels) -> np.ndarray:
    """Marks the labels that lie far from their task's others, if there are only a few."""
    spreads = Spreads.of(numbers, labels.tasks)
    distances = np.abs(numbers - spreads.centres[spreads.owners])
    telling = spreads.varying > 2  # or a wild label could be all that its task's scale is made of
    common = spreads.within(numbers)
    scales = np.where(telling, spreads.scales.clip(min=0 if labels.wide else common), common)
    wild = distances > _WILD * scales[spreads.owners]
    return wild & (wild.sum() <= max(_WILD_SHARE * len(numbers), 3))
