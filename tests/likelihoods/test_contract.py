"""What must hold of every likelihood in the registry, so that a new one is tested by its line."""

import json

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch.autograd import gradcheck

from ldr.inference.heads import Design, HeadInference
from ldr.likelihoods import LIKELIHOODS, likelihood_class, likelihood_from_json
from ldr.likelihoods.mixture import NormalMixture
from ldr.nn.gradient import evidence_gradient
from ldr.nn.prior import ModelPrior
from tests.inference.kernels.problems import assert_same, posed, problem_of
from tests.support import medians, network, on_torch, ragged, simulated, some_extras

EVERY = [likelihood_class(name)() for name in LIKELIHOODS]
# Those whose formulas are the whole density at one logit. The other two have files of their own.
PLAIN = [each for each in EVERY if each.outputs == 1 and not each.task_noise]
POSTERIORS = pytest.mark.parametrize("posterior", ["laplace", "variational"])


def over(likelihoods):
    return pytest.mark.parametrize("likelihood", likelihoods, ids=lambda each: each.name)


def log_prob(likelihood, z, labels, extras):
    ones = torch.ones_like(labels)
    targets, constant = likelihood.targets(labels, ones, medians(likelihood), extras)
    return (targets.weight * likelihood.log_prob(z, targets) + constant).view_as(z)


@over(EVERY)
def test_it_is_saved_and_read_under_its_name(likelihood):
    assert likelihood_class(likelihood.name) is type(likelihood)
    assert likelihood_from_json(**json.loads(json.dumps(likelihood.to_json()))) == likelihood


@over(EVERY)
def test_each_formula_is_the_derivative_of_the_one_before(likelihood):
    labels = simulated(likelihood, torch.linspace(3, -3, 12, dtype=torch.float64))[None]
    given = labels, torch.ones_like(labels), medians(likelihood), some_extras(likelihood, labels)
    targets, _ = likelihood.targets(*given)
    z = (2 * torch.randn(likelihood.outputs, 12, dtype=torch.float64)).requires_grad_()
    formulas = [likelihood.log_prob, likelihood.residual, likelihood.curvature]
    claimed = [
        likelihood.residual,
        lambda *x: -likelihood.curvature(*x),
        likelihood.curvature_slope,
    ]
    for formula, derivative in zip(formulas, claimed, strict=True):
        assert gradcheck(lambda z, f=formula: f(z, targets) + 0 * z, z)
        for head in range(likelihood.outputs):
            values = formula(z, targets).view_as(z) + 0 * z
            own = values if formula == likelihood.log_prob else values[head]
            slope = torch.autograd.grad(own.sum(), z)[0][head]
            torch.testing.assert_close(derivative(z, targets).view_as(z)[head], slope)
    assert (likelihood.curvature(z, targets) >= 0).all()


@over(EVERY)
@POSTERIORS
def test_the_evidence_passes_gradcheck_in_the_features_and_every_shared_weight(
    likelihood, posterior
):
    features, labels, mask, extras, weights = problem_of(likelihood, 2, 5, 2)
    inference = HeadInference(likelihood, posterior, solver_steps=40)

    def evidence(features, *values):
        own = dict(zip(weights, values, strict=True))
        return inference.evidence(own, Design.of(features, own), labels, mask, extras)[0].sum()

    # A softmax is averaged over twelve points, for which Stein's lemma holds only roughly.
    tolerance = 0.1 if likelihood.outputs > 1 else 2e-4
    inputs = [x.requires_grad_() for x in (features, *weights.values())]
    assert gradcheck(evidence, inputs, atol=tolerance, rtol=1e-3)


@over(PLAIN)
def test_its_samples_have_its_density_and_its_information(likelihood, rng):
    z, weights = torch.full((40_000,), 0.7, dtype=torch.float64), medians(likelihood)
    labels = simulated(likelihood, z)
    assert likelihood.supports(likelihood.observed(labels)).all()

    def change(step):
        return log_prob(likelihood, z + step, labels, {}) - log_prob(likelihood, z, labels, {})

    # A ratio of two normalised densities has the mean one, and the score's variance is Fisher's.
    assert change(0.2).exp().mean().item() == pytest.approx(1, abs=0.01)
    information = likelihood.information(z[None], weights).mean().item()
    assert ((change(0.01) - change(-0.01)) / 0.02).var().item() == pytest.approx(
        information, rel=0.05
    )


@over(PLAIN)
@pytest.mark.parametrize(("mean", "std"), [(-2, 0.01), (0.5, 1), (4, 0.3), (1, 2.5)])
def test_the_predictive_density_is_the_integral_over_the_logit(likelihood, mean, std):
    labels = simulated(likelihood, mean + std * torch.tensor([-2, 0, 2], dtype=torch.float64))
    extras = some_extras(likelihood, labels)
    z = torch.linspace(mean - 9 * std, mean + 9 * std, 20_001, dtype=torch.float64)
    rows = (x.expand(len(z), -1) for x in (labels, *extras.values()))
    many, *others = rows
    each = log_prob(
        likelihood, z[:, None].repeat(1, 3), many, dict(zip(extras, others, strict=True))
    )
    exact = np.log(
        integrate.simpson(each.exp().numpy().T * stats.norm.pdf(z, mean, std), x=z.numpy())
    )
    logits = NormalMixture(*(torch.full_like(labels, x)[None] for x in (mean, std**2)))
    found = likelihood.log_density(logits, medians(likelihood), labels, extras)
    np.testing.assert_allclose(found[0], exact, atol=1e-3)


@over(EVERY)
@POSTERIORS
@pytest.mark.parametrize("shape", [(40, 12, 5), (20, 3, 9), (2, 300, 4)])
def test_the_kernels_solve_it_as_torch_does(likelihood, posterior, shape):
    problem, inference = posed(likelihood, *shape), HeadInference(likelihood, posterior)
    compiled = inference.solver_on(torch.device("cpu"))
    assert_same(compiled(problem, 3), inference.reference(problem, 3), problem, 1e-6)
    found, expected = compiled(problem, None), inference.reference(problem, None)
    torch.testing.assert_close(found.evidence, expected.evidence, atol=2e-3, rtol=1e-5)
    assert found.residual.max() < 1e-3


@over([each for each in EVERY if each.outputs == 1])
@POSTERIORS
def test_the_fused_gradient_is_autograds_in_every_block(likelihood, posterior):
    lengths = [1, 2, 30, 17, 9]
    heads = network(4, 5, 3, 4, likelihood.name, posterior=posterior)
    prior = ModelPrior(heads, (0, 1, 2, 3), len(lengths))
    batch, _ = ragged(lengths, 4, likelihood.name, extras=True).batch(np.arange(len(lengths)))
    batch, position = batch._replace(weight=0.5 + torch.rand(5)), 0.5 * torch.randn(2, prior.size)
    assert heads.fuses(batch)
    gradient, found = evidence_gradient(prior, position, batch)
    autograds, expected = evidence_gradient(on_torch(prior), position, batch)
    torch.testing.assert_close(found.evidence, expected.evidence, atol=1e-3, rtol=1e-5)
    for block, theirs in prior.split(autograds).items():
        assert (prior.split(gradient)[block] - theirs).norm() <= 2e-3 * theirs.norm() + 1e-4, block


@over(EVERY)
def test_a_weight_of_two_is_the_row_twice(likelihood):
    features, labels, _, extras, weights = problem_of(likelihood, 6, 8, 3)
    inference, again = HeadInference(likelihood), [*range(8), 0, 1, 2]

    def fit(rows, mask):
        design, own = (
            Design.of(features[:, :, rows], weights),
            {k: x[:, rows] for k, x in extras.items()},
        )
        return inference.fit(
            weights, design, labels[:, rows], mask.double().expand(6, -1), None, own
        )

    weighted, repeated = fit(again[:8], 1 + (torch.arange(8) < 3)), fit(again, torch.ones(11))
    torch.testing.assert_close(weighted.evidence, repeated.evidence, atol=1e-3, rtol=0)
    torch.testing.assert_close(weighted.heads, repeated.heads, atol=1e-2, rtol=1e-2)
