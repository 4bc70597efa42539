"""Small, seeded versions of `ldr bounds`, against exact values."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, special

import ldr
from ldr import theory
from ldr.theory import Estimate


def close(estimate, exact, slack=0.02):
    assert np.all(np.abs(estimate.value - exact) <= np.maximum(3 * estimate.stderr, slack)), (
        estimate
    )


class OwnCoin(theory.Family):
    """The least that a user has to write."""

    def sample_prior(self, count, generator):
        return torch.rand(count, 1, generator=generator)

    def log_likelihood(self, theta, x, y):
        return torch.where(y[:, None] == 1, theta, 1 - theta).log()


class OwnThreshold(theory.Threshold):
    def exact_hellinger(self, truth, theta):
        return None


class PlainGaussian(theory.Gaussian):
    def log_prior(self, theta):
        return None


@pytest.mark.parametrize(
    ("family", "n", "lower", "information", "upper"),
    [
        (
            theory.Coin(),
            [10, 100, 1000],
            [0.6527, 1.702, 2.8429],
            [0.854, 1.9003, 3.037],
            [1.2479, 2.3818, 3.5343],
        ),
        (OwnCoin(), [10, 100], [0.6527, 1.702], [0.854, 1.9003], [1.2479, 2.3818]),
        (
            theory.Threshold(),
            [10, 100, 1000],
            [1.7259, 3.9237, 6.2158],
            [2.0199, 4.1973, 6.4865],
            None,
        ),
    ],
    ids=["coin", "own coin", "threshold"],
)
def test_the_exact_values(family, n, lower, information, upper):
    close(theory.lower_bound(family, n, 200, 256), lower)
    close(theory.mutual_information(family, n, 100), information)
    if upper:
        close(theory.upper_bound(family, n, 200, 256), upper)


def test_the_bound_for_noiseless_rules_is_the_least_over_the_noise():
    def bound(noise, n=10):
        t = n * math.log((1 - noise) / noise)
        inner = integrate.quad(
            lambda a: math.log((2 - math.exp(-t * a) - math.exp(t * (a - 1))) / t), 0, 1
        )
        return -n * math.log(1 - noise) - inner[0]

    exact = min(map(bound, np.geomspace(1e-4, 0.4, 200)))
    close(theory.upper_bound(theory.Threshold(), 10, 200), exact)
    close(theory.upper_bound(OwnThreshold(), 10, 30, 64), exact, slack=0.1)  # on sampled inputs


def test_information_far_past_the_log_of_the_particles_is_right_or_left_blank(caplog):
    exact = 1.5 * np.log1p([1, 300])
    close(theory.mutual_information(theory.Gaussian(), [1, 300], 60, 128), exact)
    assert not caplog.text
    plain = theory.mutual_information(PlainGaussian(), [1, 300], 60, 512)
    assert plain.exhausted.tolist() == [False, True] and np.isnan(plain.value[1])
    assert "ran out of samples" in caplog.text
    assert theory.upper_bound(PlainGaussian(), 300, 20).exhausted


@pytest.mark.parametrize(
    "family", [theory.Logistic(2), theory.Perceptron(), theory.TanhNetwork(1)], ids=type
)
def test_the_bounds_hold(family):
    estimators = theory.lower_bound, theory.mutual_information, theory.upper_bound
    lower, information, upper = (f(family, 8, 40, 64) for f in estimators)
    assert lower.value < information.value < upper.value < math.inf


def test_the_perceptrons_information_is_at_most_the_log_of_covers_count():
    cells = 2 * special.comb(19, np.arange(3)).sum()
    information = theory.mutual_information(theory.Perceptron(), 20, 100, 128)
    assert math.log(cells) - 1.2 < information.value < math.log(cells)


@pytest.mark.parametrize(
    ("family", "d"),
    [
        (theory.Gaussian(4), 2),
        (theory.Logistic(1), 0.5),
        (theory.Threshold(), 1),
        (theory.Perceptron(), 2),
    ],
    ids=["gaussian", "logistic", "threshold", "perceptron"],
)
def test_ball_volumes_give_the_dimension(family, d):
    assert theory.local_dimension(family, repeats=30, particles=96).value == pytest.approx(
        d, rel=0.1
    )


def test_j_is_the_gaussians_closed_form_and_peaks_at_one():
    powers, n = np.array([0.5, 0.7, 1, 1.4, 2]), 5
    exact = 0.5 * (np.log1p(powers * n) + powers * (n + 1) / (1 + powers * n) - powers)
    j = theory.j_curve(theory.Gaussian(1), n, powers, 1500, 128)
    close(j, exact)
    assert powers[j.value.argmax()] == 1


def test_entropic_errors_are_the_thresholds_harmonic_terms_and_sum_to_the_information():
    errors = theory.entropic_error(theory.Threshold(), 10, 400, 128)
    close(Estimate(errors.samples[:, [0, 9]]), [1 / 2, 1 / 11], slack=0)
    close(Estimate(errors.samples.sum(1)), 2.0199)
    close(
        Estimate(theory.entropic_error(theory.Gaussian(1), 7, 300, 128).samples.sum(1)),
        math.log(8) / 2,
    )


@pytest.mark.parametrize("apart", [0.01, 0.2, 0.6])
def test_the_distances_between_two_gaussian_priors_are_equations_38_and_39(apart):
    family, origin, other = theory.Gaussian(2, noise=0.2), [0.0, 0.0], [0.6 * apart, 0.8 * apart]
    hellinger, kl = 2 * (1 - math.exp(-(apart**2) / (8 * 0.04))), apart**2 / (2 * 0.04)
    close(theory.hellinger(family, origin, other), hellinger / 2, slack=0)
    close(theory.kl(family, origin, other), kl, slack=0)
    pair = torch.tensor(origin), torch.tensor(other)
    assert [2 * family.exact_hellinger(*pair), family.exact_kl(*pair)] == pytest.approx(
        [hellinger, kl], rel=1e-4
    )


def test_distances_and_fisher_information_of_binary_rules():
    assert theory.kl(theory.Coin(), [0.5], [0.2]).value == pytest.approx(math.log(1.25))
    close(theory.hellinger(theory.Perceptron(2), [1, 0], [1, 1]), 0.25, slack=0)
    assert theory.kl(theory.Threshold(), [0.2], [0.3]).value == math.inf
    assert theory.fisher_information(theory.Coin(), [0.2]).value.item() == pytest.approx(6.25)
    close(theory.fisher_information(theory.Logistic(2), [0, 0]), np.eye(2) / 4, slack=0)
    close(theory.fisher_information(theory.Gaussian(2, 0.5), [1, 2]), 4 * np.eye(2), slack=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.mutual_information(theory.Coin(), [10, 5]), "increasing whole numbers"),
        (lambda: theory.lower_bound(theory.Coin(), 5, repeats=1), "repeats must be at least 2"),
        (lambda: theory.kl(theory.Coin(), [0.1, 0.2], [0.3]), "has 1 parameters; got 2"),
        (lambda: theory.fisher_information(theory.Threshold(), [0.5]), "no Fisher information"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ldr.LDRError, match=message):
        call()


def test_one_example_may_say_more_than_the_particles_could_hold():
    close(theory.mutual_information(theory.Gaussian(2, 0.01), 2, 60, 128), math.log1p(2e4))


class NoisyThreshold(OwnThreshold):
    deterministic = False

    def log_likelihood(self, theta, x, y):
        return (0.1 + 0.8 * super().log_likelihood(theta, x, y).exp()).log()


class Uniform(OwnCoin):
    def log_likelihood(self, theta, x, y):
        return ((y[:, None] <= theta) / theta).log()

    def sample_labels(self, theta, x, generator):
        return theta * torch.rand(x.shape[:2], generator=generator)


def test_a_distance_that_the_inputs_cannot_resolve_is_left_blank():
    assert theory.upper_bound(NoisyThreshold(), [10, 3000], 8, 32).exhausted.tolist() == [
        False,
        True,
    ]
    assert theory.kl(theory.Threshold(), [0.5], [0.500001], samples=100).exhausted


def test_a_family_must_be_what_it_says_and_supports_may_differ():
    family = Uniform()
    with pytest.raises(ldr.LDRError, match="binary = False"):
        theory.mutual_information(family, 3)
    family.binary = False
    assert theory.kl(family, [1], [1.1]).value == pytest.approx(math.log(1.1), rel=1e-4)
    assert theory.hellinger(family, [1], [1.1]).value == pytest.approx(1 - 1.1**-0.5, rel=1e-4)
