"""Grids and the effects of their cells and of groups' levels, on tensors."""

import numpy as np
import pytest
import torch

from ldr.nn.effects import Effects
from ldr.nn.gradient import evidence_gradient
from ldr.nn.grids import Axis, Grids
from ldr.training.jitter import Jitter
from ldr.training.step import log_posterior
from tests.support import assert_gradient_matches_differences, on_torch, small_learner

LENGTHS = [1, 2, 5, 9, 30]
EVERY_TASK = np.arange(len(LENGTHS))


def test_a_rows_cell_is_its_bins_in_mixed_radix():
    x, level = torch.randn(200), torch.randint(4, (200,))
    inputs = torch.column_stack([x, torch.eye(4)[level, 1:] - 0.25])
    grids = Grids(((Axis((0,), (-1.0, 0.5)), Axis((1, 2, 3), (0.0,) * 3)), (Axis((0,), (0.0,)),)))
    expected = np.c_[np.digitize(x, [-1, 0.5]) + 3 * level.numpy(), x > 0]
    assert grids.sizes == (12, 2)
    np.testing.assert_array_equal(grids.cells(inputs), expected)
    np.testing.assert_array_equal(grids.cells(inputs.double()), expected)
    effects = Effects(grids, (3,), grids, (0, 0))
    assert Effects.from_json(effects.to_json()) == effects


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian", "poisson"])
def test_the_gradient_matches_finite_differences(likelihood):
    learner, state, tasks = small_learner(LENGTHS, "laplace", likelihood, steps=12, effects=True)
    assert_gradient_matches_differences(learner, state, tasks.batch(EVERY_TASK)[0])


@pytest.mark.parametrize("likelihood", ["bernoulli", "student", "ordinal"])
def test_the_kernels_agree_with_torch(likelihood):
    learner, state, tasks = small_learner(
        LENGTHS, "variational", likelihood, chains=3, effects=True
    )
    prior, (batch, _) = learner.prior, tasks.batch(EVERY_TASK)
    batch = batch._replace(weight=0.5 + torch.rand(len(LENGTHS)))
    assert prior.network.fuses(batch)
    found, expected = (
        evidence_gradient(x, state.position, batch) for x in (prior, on_torch(prior))
    )
    torch.testing.assert_close(found[1].evidence, expected[1].evidence, atol=1e-4, rtol=1e-5)
    for block, theirs in prior.split(expected[0]).items():
        assert (prior.split(found[0])[block] - theirs).norm() <= 1e-3 * theirs.norm() + 1e-5, block

    weights = {name: x.double() for name, x in prior.weights(state.position).items()}
    batch = batch.to("cpu", torch.float64)
    found, expected = (
        network.predict(weights, batch, network.fit(weights, batch).heads).logits
        for network in (prior.network, on_torch(prior).network)
    )
    torch.testing.assert_close(found.mean, expected.mean, atol=2e-3, rtol=0)
    torch.testing.assert_close(found.variance, expected.variance, atol=2e-3, rtol=1e-3)


def test_a_point_estimates_gradient_is_that_of_its_elbo():
    learner, state, tasks = small_learner(
        LENGTHS, likelihood="gaussian", chains=2, effects=True, point=True
    )
    learner.prior.double()
    position, batch = state.position.double(), tasks.batch(EVERY_TASK)[0].to("cpu", torch.float64)

    def elbo(position):
        jitter = Jitter(learner.prior, position, seed=0, batch=3)
        value, gradient, _ = log_posterior(learner, jitter.position, batch)
        return jitter.elbo(value).sum().item(), jitter.elbo_gradient(gradient)

    direction = torch.randn_like(position)
    up, down = (elbo(position + h * direction)[0] for h in (1e-6, -1e-6))
    assert (elbo(position)[1] * direction).sum().item() == pytest.approx((up - down) / 2e-6, 1e-5)
