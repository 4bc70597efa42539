import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

from ldr.inference.kernels.cpu.predictive import CompiledMixture
from ldr.likelihoods import likelihood_class
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.predictive import Predictive

MEANS, STDS = [-1.0, 2.0, 0.5], [0.3, 6.0, 1.0]


def predictive_of(likelihood, logits):
    noiseless = {"noise": torch.zeros_like(logits.mean[:, 0])}
    return Predictive(likelihood_class(likelihood)(), logits, noiseless)


@pytest.fixture(params=[NormalMixture, CompiledMixture])
def mixture(request):
    def make(likelihood, means=MEANS, stds=STDS):
        mean, std = (torch.tensor(x, dtype=torch.float64)[:, None] for x in (means, stds))
        return predictive_of(likelihood, request.param(mean, std**2))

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
    mean, std = mixture(likelihood).mean, mixture(likelihood).std
    exact = expectation(link)
    assert mean.item() == pytest.approx(exact, abs=1e-6)
    assert std.item() ** 2 == pytest.approx(expectation(lambda z: (link(z) - exact) ** 2), abs=1e-5)
    ends = [inverse(end.item()) for end in mixture(likelihood).interval()]
    levels = [stats.norm.cdf(end, MEANS, STDS).mean() for end in ends]
    assert levels == pytest.approx([0.05, 0.95], abs=1e-6)


def test_log_density(mixture):
    zero = torch.zeros(1, dtype=torch.float64)
    exact = np.log(1 - expectation(special.expit))
    assert mixture("bernoulli").log_prob(zero).item() == pytest.approx(exact, abs=1e-5)
    exact = np.log(stats.norm.pdf(0, MEANS, STDS).mean())
    assert mixture("gaussian").log_prob(zero).item() == pytest.approx(exact)


def test_a_confident_mistake_has_its_true_finite_loss(mixture):
    wrong = mixture("bernoulli", [900.0], [1.0]).log_prob(torch.zeros(1, dtype=torch.float64))
    assert wrong.item() == pytest.approx(-900 + 0.5)  # the mean of a log-normal


def test_point_masses_have_an_interval_between_them(mixture):
    lower, upper = mixture("bernoulli", [-1.0, 1.0], [0.0, 0.0]).interval()
    assert (lower.item(), upper.item()) == pytest.approx(special.expit([-1, 1]))


@pytest.mark.parametrize("draws", [1, 7, 24])
@pytest.mark.parametrize("spread", [0.0, 1e-4, 1.0, 30.0])
@pytest.mark.parametrize("std", [0.0, 1e-4, 0.5, 3.0, 20.0])
def test_the_kernels_equal_the_reference_on_narrow_wide_and_scattered_draws(draws, spread, std):
    centres, *noise = torch.randn(3, draws, 1501, dtype=torch.float64)
    mean, variance = 5 * centres[0] + spread * noise[0], (std * (0.3 * noise[1]).exp()) ** 2
    labels = torch.rand(1501, dtype=torch.float64).round()

    def answers(kind):
        binary, numeric = (
            predictive_of(k, kind(mean, variance)) for k in ("bernoulli", "gaussian")
        )
        return binary.mean, binary.std, binary.log_prob(labels), *numeric.interval()

    expected = answers(NormalMixture)
    torch.testing.assert_close(answers(CompiledMixture), expected, atol=1e-7, rtol=1e-7)
