"""The special functions that the graph computes for itself, against SciPy's."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy import special as reference
from scipy.optimize import brentq

from ldr.export import special

LEVELS = np.r_[1e-9, np.linspace(0.001, 0.999, 50), 1 - 1e-9]


def call(function, *arguments):
    return function(
        *(torch.tensor(x, dtype=torch.float64) for x in np.broadcast_arrays(*arguments))
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (special.lgamma, reference.gammaln),
        (special.digamma, reference.digamma),
        (special.trigamma, partial(reference.polygamma, 1)),
    ],
)
def test_the_gamma_functions(ours, theirs):
    x = np.logspace(-2, 12, 200)
    np.testing.assert_allclose(call(ours, x), theirs(x), 1e-12, 1e-12)


def test_erf():
    x = np.r_[-np.inf, np.linspace(-12, 12, 1001), np.inf]
    np.testing.assert_allclose(call(special.erf, x), reference.erf(x), 0, 1e-12)


def test_expm1_and_log1p_keep_their_digits():
    x = np.r_[-np.logspace(-20, -0.1), np.logspace(-20, 2)]
    np.testing.assert_allclose(call(special.expm1, x), np.expm1(x), 1e-14)
    np.testing.assert_allclose(call(special.log1p, x), np.log1p(x), 1e-14)


@pytest.mark.parametrize("a", [1, 2, 30, 1e6])
def test_the_incomplete_functions(a):
    x = np.r_[0, reference.gammaincinv(a, LEVELS), 1e15]
    np.testing.assert_allclose(call(special.gammaincc, a, x), reference.gammaincc(a, x), 0, 1e-7)
    for b, tolerance in {0.1: 1e-5, 1: 1e-7, 3: 1e-7, 1e5: 1e-7}.items():
        x = np.r_[0, reference.betaincinv(b, a, LEVELS), 1]
        found = call(special.betainc, b, a, x)
        np.testing.assert_allclose(found, reference.betainc(b, a, x), 0, tolerance)


def test_the_quantiles_of_mixtures_whose_components_lie_far_apart():
    rng = np.random.default_rng(0)
    mean, std = rng.normal(size=(7, 30)) * np.logspace(-3, 3, 30), rng.lognormal(0, 2, (7, 30))
    levels = 0.001, 0.5, 0.95
    found = special.RecordedMixture(torch.tensor(mean), torch.tensor(std**2)).quantiles(levels)

    def excess(x, level, row):
        return reference.ndtr((x - mean[:, row]) / std[:, row]).mean() - level

    expected = [[brentq(excess, -1e5, 1e5, (level, row)) for row in range(30)] for level in levels]
    np.testing.assert_allclose(found, expected, 1e-8, 1e-8)
