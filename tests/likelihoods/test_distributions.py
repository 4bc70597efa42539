"""The other predictive distributions against SciPy's, averaged over a fine grid of logits."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

from ldr.evaluation import intervals
from ldr.likelihoods import likelihood_class, metrics
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.predictive import Predictive

SCORES = stats.norm.ppf((np.arange(40_000) + 0.5) / 40_000)
LOGITS = pytest.mark.parametrize(
    ("mean", "std"), [(-3, 0.3), (0, 1e-3), (0.5, 1), (6, 0.05), (3, 0.7)]
)


def predictive(name, mean, std, extras=(), **parameters):
    def tensors(numbers):
        return {key: torch.tensor([x], dtype=torch.float64) for key, x in dict(numbers).items()}

    logits = NormalMixture(*torch.tensor(np.array([[[mean]], [[np.square(std)]]], float)))
    return Predictive(likelihood_class(name)(), logits, tensors(parameters), extras=tensors(extras))


def assert_same(found, each, unit=1, slack=1e-3):
    """`each` has a distribution for every logit. The prediction counts in this `unit`."""
    discrete, variance = hasattr(each.dist, "pmf"), each.var().mean() + each.mean().var()
    assert found.std.item() * unit == pytest.approx(variance**0.5, rel=0.02)
    for end, level in zip(found.interval(), (0.05, 0.95), strict=True):
        end = round(end.item() * unit) if discrete else end.item()
        assert each.cdf(end - discrete).mean() - slack < level < each.cdf(end).mean() + slack
        density = (each.pmf if discrete else each.pdf)(end).mean()
        assert found.log_prob(torch.tensor([end])).item() == pytest.approx(
            np.log(density), abs=2e-3
        )


@LOGITS
@pytest.mark.parametrize("size", [0.4, 7.0, 5000.0])
def test_negative_binomial(mean, std, size):
    found = predictive("negative_binomial", mean, std, {"exposure": 3}, size=size)
    rate = 3 * np.exp(mean + std * SCORES)
    assert found.mean.item() == pytest.approx(rate.mean(), rel=1e-3)
    assert_same(found, stats.nbinom(size, size / (size + rate)))


@LOGITS
@pytest.mark.parametrize("trials", [1, 12, 5000])
def test_binomial(mean, std, trials):
    found, chance = (
        predictive("binomial", mean, std, {"trials": trials}),
        special.expit(mean + std * SCORES),
    )
    assert found.mean.item() == pytest.approx(chance.mean(), rel=1e-3)
    assert_same(found, stats.binom(trials, chance), trials)


@LOGITS
@pytest.mark.parametrize("name", ["lognormal", "weibull"])
@pytest.mark.parametrize("noise", [0.1, 0.8])
def test_times(name, mean, std, noise):
    found, scale = predictive(name, mean, std, noise=noise), np.exp(mean + std * SCORES)
    each = (
        stats.lognorm(noise, 0, scale)
        if name == "lognormal"
        else stats.weibull_min(1 / noise, 0, scale)
    )
    assert_same(found, each, slack=2e-3)
    assert each.cdf(found.mean.item()).mean() == pytest.approx(0.5, abs=2e-3)
    late = found.interval()[1]
    censored = found.log_prob(late, event=torch.zeros(1)).item()
    assert censored == pytest.approx(np.log(each.sf(late.item()).mean()), abs=0.02)


@LOGITS
def test_ordinal(mean, std):
    found = predictive("ordinal", mean, std, gaps=[2.0])
    cuts = found.likelihood.cuts(found.weights)[0].numpy()
    assert np.diff(cuts) == pytest.approx(2)
    cdf = special.expit(cuts[:, None] - mean - std * SCORES).mean(1)
    chances = np.diff([0, *cdf, 1])
    np.testing.assert_allclose(found.probabilities[0], chances, atol=1e-5)
    assert found.mean == chances.argmax()
    assert [*found.interval()] == np.searchsorted(cdf, [0.05, 0.95]).tolist()


@pytest.mark.parametrize("std", [0, 0.5, 2])
def test_categorical(std, rng):
    mean, std = rng.standard_normal(3), std * np.array([1, 0.3, 1.2])
    found = predictive("categorical", mean, std)
    chances = special.softmax(mean + std * rng.standard_normal((200_000, 3)), 1)
    np.testing.assert_allclose(found.probabilities[0], chances.mean(0), atol=0.01)
    logs = [found.log_prob(torch.tensor([k])).item() for k in range(3)]
    np.testing.assert_allclose(logs, found.probabilities[0].log())
    best = chances[:, int(found.mean)]
    np.testing.assert_allclose(
        torch.cat(found.interval()), np.quantile(best, [0.05, 0.95]), atol=0.03
    )
    assert found.std.item() == pytest.approx(best.std(), abs=0.01)


def censored(rng, count):
    scale, end = np.exp(rng.standard_normal(count)), rng.exponential(2, count)
    time = rng.exponential(scale)
    label = np.minimum(time, end)
    rows = {"label": label, "event": time <= end, "prediction": scale, "row": range(count)}
    return pd.DataFrame(rows | {"cdf": stats.expon.cdf(label, scale=scale)})


def test_the_concordance_counts_pairs_whose_order_is_known(rng):
    rows = censored(rng, 80).round({"label": 1, "prediction": 0})
    pairs = rows.merge(rows, "cross")
    tied = (pairs["label_x"] == pairs["label_y"]) & ~pairs["event_y"]
    pairs = pairs[pairs["event_x"] & ((pairs["label_x"] < pairs["label_y"]) | tied)]
    expected = (1 + np.sign(pairs["prediction_y"] - pairs["prediction_x"]).mean()) / 2
    assert intervals.concordance(rows).value == pytest.approx(expected)
    value, lower, upper = np.transpose(
        [intervals.concordance(censored(rng, 150)) for _ in range(100)]
    )
    assert (upper - lower).mean() == pytest.approx(2 * 1.645 * value.std(), rel=0.25)


def test_the_truth_covers_as_it_should_under_censoring(rng):
    rows = censored(rng, 20_000)
    assert [metrics.coverage(rows, x) for x in (0.3, 0.9)] == pytest.approx([0.3, 0.9], abs=0.01)
