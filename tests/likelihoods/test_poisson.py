"""Counts, against SciPy. `tests/inference/test_lme4.py` compares the evidence with R's."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, stats

import ldr
from ldr.data.io.reader import read_table
from ldr.evaluation.scores import evaluate
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.poisson import Poisson
from ldr.likelihoods.predictive import Predictive
from ldr.nn import BayesianHead
from tests.support import fit, prepared


@pytest.mark.parametrize("mean", [-4.0, 0.0, 2.5, 9.0])
@pytest.mark.parametrize("std", [1e-3, 0.3, 1.5])
def test_the_predictive_is_the_poisson_log_normal(mean, std):
    moments = torch.tensor([[[mean]], [[std**2]]], dtype=torch.float64)
    found = Predictive(Poisson(), NormalMixture(*moments), {})
    rate = stats.lognorm(std, scale=np.exp(mean))
    assert found.mean.item() == pytest.approx(rate.mean())
    assert found.std.item() ** 2 == pytest.approx(rate.mean() + rate.var())
    rates = rate.ppf((np.arange(50_000) + 0.5) / 50_000)
    for end, level in zip(found.interval(), (0.05, 0.95), strict=True):
        below, upto = (stats.poisson.cdf(end.item() - k, rates).mean() for k in (1, 0))
        assert end % 1 == 0 and below - 1e-4 < level < upto + 1e-4


@pytest.mark.parametrize("solver", ["auto", "torch"])
@pytest.mark.parametrize("posterior", ["laplace", "variational"])
def test_heads_reach_counts_far_above_the_prior(solver, posterior):
    head, counts = BayesianHead(0, "poisson", posterior=posterior, solver=solver), [30, 1e4, 1e6]
    rows = torch.zeros(3, 0), torch.arange(3), torch.tensor(counts)
    modes = [optimize.brentq(lambda z, y=y: y - np.exp(z) - z, 0, 20) for y in counts]
    found = head.condition(*rows)
    np.testing.assert_allclose(found.mean[:, 0], modes, atol=0.03)
    assert head.loss(*rows).item() == pytest.approx(-found.evidence.mean().item(), rel=0.01)


@pytest.mark.parametrize("overdispersed", [False, True])
def test_scoring_warns_of_counts_that_vary_too_much(overdispersed, rng, caplog):
    x, split = rng.standard_normal(400), np.repeat(["train", "test"], 200)
    rates = np.exp(3 + 0.5 * x) * (rng.exponential(size=400) if overdispersed else 1)
    rows = pd.DataFrame({"task": np.arange(400) % 5, "x": x, "split": split})
    rows["label"] = rng.poisson(rates)
    model = fit(rows, data={"likelihood": "poisson"}, features=0, hidden=None).fitted
    evaluate(model, read_table(rows))
    assert ("vary more than a Poisson's" in caplog.text) == overdispersed


@pytest.mark.parametrize("bad", ["-1", "2.5", "many", "1e18"])
def test_a_label_that_is_no_count_is_refused_by_its_row(bad):
    rows = pd.DataFrame({"task": "a", "x": range(5), "label": [0, 3, bad, 1, 7]})
    rows.to_csv("rows.csv", index=False)
    with pytest.raises(ldr.LDRError, match=rf"row 3.*{bad}.* is not a"):
        prepared("rows.csv", likelihood="poisson")
