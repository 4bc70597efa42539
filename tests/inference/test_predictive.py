import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

from ldr.inference.predictive import Mixture, interval, log_density, moments

MEANS, STDS = [-1.0, 2.0, 0.5], [0.3, 6.0, 1.0]


@pytest.fixture(params=[False, True], ids=["torch", "compiled"])
def mixture(request):
    def make(likelihood, means=MEANS, stds=STDS):
        mean, std = (torch.tensor(x, dtype=torch.float64)[:, None] for x in (means, stds))
        return Mixture(likelihood, mean, std**2, compiled=request.param)

    return make


def expectation(f):
    def weighted(z):
        return f(z) * stats.norm.pdf(z, MEANS, STDS).mean()

    return integrate.quad(weighted, -60, 60, points=MEANS, limit=200)[0]


@pytest.mark.parametrize(
    ("likelihood", "link", "inverse"),
    [("bernoulli", special.expit, special.logit), ("gaussian", float, float)],
)
def test_moments_and_interval_match_adaptive_quadrature(likelihood, link, inverse, mixture):
    mean, std = moments(mixture(likelihood))
    exact = expectation(link)
    assert mean.item() == pytest.approx(exact, abs=1e-6)
    assert std.item() ** 2 == pytest.approx(expectation(lambda z: (link(z) - exact) ** 2), abs=1e-5)
    ends = [inverse(end.item()) for end in interval(mixture(likelihood))]
    levels = [stats.norm.cdf(end, MEANS, STDS).mean() for end in ends]
    assert levels == pytest.approx([0.05, 0.95], abs=1e-6)


def test_log_density(mixture):
    zero = torch.zeros(1, dtype=torch.float64)
    exact = np.log(1 - expectation(special.expit))
    assert log_density(mixture("bernoulli"), zero).item() == pytest.approx(exact, abs=1e-5)
    exact = np.log(stats.norm.pdf(0, MEANS, STDS).mean())
    assert log_density(mixture("gaussian"), zero).item() == pytest.approx(exact)


def test_a_confident_mistake_has_its_true_finite_loss(mixture):
    wrong = log_density(mixture("bernoulli", [900.0], [1.0]), torch.zeros(1, dtype=torch.float64))
    assert wrong.item() == pytest.approx(-900 + 0.5)  # the mean of a log-normal


def test_point_masses_have_an_interval_between_them(mixture):
    lower, upper = interval(mixture("bernoulli", [-1.0, 1.0], [0.0, 0.0]))
    assert (lower.item(), upper.item()) == pytest.approx(special.expit([-1, 1]))


@pytest.mark.parametrize("draws", [1, 7, 24])
@pytest.mark.parametrize("spread", [0.0, 1e-4, 1.0, 30.0])
@pytest.mark.parametrize("std", [0.0, 1e-4, 0.5, 3.0, 20.0])
def test_the_kernels_equal_the_reference_on_narrow_wide_and_scattered_draws(draws, spread, std):
    centres, *noise = torch.randn(3, draws, 1501, dtype=torch.float64)
    mean, variance = 5 * centres[0] + spread * noise[0], (std * (0.3 * noise[1]).exp()) ** 2
    labels = torch.rand(1501, dtype=torch.float64).round()

    def answers(compiled):
        binary, numeric = (Mixture(k, mean, variance, compiled) for k in ("bernoulli", "gaussian"))
        return *moments(binary), log_density(binary, labels), *interval(numeric)

    torch.testing.assert_close(answers(True), answers(False), atol=1e-7, rtol=1e-7)
