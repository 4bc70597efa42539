"""The hand-written passes of the prior, the network and the sampler, against torch and autograd."""

import numpy as np
import pytest
import torch

from ldr.inference import dynamics
from ldr.inference.kernels import cpu
from ldr.inference.kernels.cpu import threads
from ldr.nn.gradient import evidence_gradient
from ldr.nn.prior import ModelPrior
from tests.inference.kernels.problems import METHODS
from tests.support import network, on_torch, ragged

# The sizes of the network, and the lengths of the tasks.
MODELS = {
    "default": ((7, 9, 5, 7), [1, 2, 30, 17, 9]),
    "baxter, many chunks": ((30, 70, 3, 0), [40] * 150),
    "some direct inputs, dual": ((12, 4, 8, 10), [1, 3, 5] * 7),
    "linear, long": ((3, 0, 0, 3), [700, 900]),
    "no inputs": ((0, 0, 0, 0), [4, 6, 1]),
}
EVERY_MODEL = pytest.mark.parametrize("name", MODELS)
EVERY_METHOD = pytest.mark.parametrize("method", METHODS, ids=" ".join)
COVARIANCES = pytest.mark.parametrize("covariance", ["diagonal", "full"])


def model(name, method, covariance="diagonal", chains=3):
    (sizes, lengths), (posterior, likelihood) = MODELS[name], method
    heads = network(*sizes, likelihood, posterior=posterior)
    columns = tuple(i // 2 for i in range(sizes[0]))
    prior = ModelPrior(heads, columns, len(lengths), covariance, intercept=-0.4)
    batch, _ = ragged(lengths, sizes[0], likelihood).batch(np.arange(len(lengths)))
    batch = batch._replace(weight=0.5 + torch.rand(len(lengths)))
    assert heads.fuses(batch)
    return prior, heads, 0.5 * torch.randn(chains, prior.size), batch


@EVERY_MODEL
@EVERY_METHOD
@COVARIANCES
def test_the_gradient_is_autograds_in_every_block(name, method, covariance):
    prior, _, position, batch = model(name, method, covariance)
    gradient, found = evidence_gradient(prior, position, batch)
    autograds, expected = evidence_gradient(on_torch(prior), position, batch)
    torch.testing.assert_close(found.evidence, expected.evidence, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(
        found.residual, expected.residual.to(found.residual), atol=1e-4, rtol=0.01
    )
    for block, theirs in prior.split(autograds).items():
        error = (prior.split(gradient)[block] - theirs).norm()
        assert error <= 1e-3 * theirs.norm() + 1e-5, block


@EVERY_MODEL
@EVERY_METHOD
@COVARIANCES
def test_saved_heads_and_their_predictions(name, method, covariance):
    prior, heads, position, batch = model(name, method, covariance)
    weights = {key: weight.double() for key, weight in prior.weights(position).items()}
    batch, reference = batch.to("cpu", torch.float64), heads.inferring(solver="torch")
    found, expected = heads.fit(weights, batch), reference.fit(weights, batch)
    torch.testing.assert_close(found.evidence, expected.evidence, atol=1e-4, rtol=1e-6)
    torch.testing.assert_close(found.heads, expected.heads, atol=1e-3, rtol=1e-3)
    saved = expected.heads._replace(packed=expected.heads.packed.float())
    ours, theirs = (vars(each.predict(weights, batch, saved).logits) for each in (heads, reference))
    torch.testing.assert_close(ours, theirs, atol=1e-10, rtol=1e-10)


@EVERY_MODEL
@EVERY_METHOD
def test_heads_that_start_from_earlier_ones(name, method):
    prior, heads, position, batch = model(name, method, "full")
    weights = {key: weight.double() for key, weight in prior.weights(position).items()}
    batch, reference = batch.to("cpu", torch.float64), heads.inferring(solver="torch")
    start = reference.fit(weights, batch._replace(inputs=-batch.inputs)).heads
    start = start._replace(packed=start.packed.float())  # as a saved model has them
    found, expected = (each.fit(weights, batch, start) for each in (heads, reference))
    torch.testing.assert_close(found.evidence, expected.evidence, atol=1e-4, rtol=1e-6)
    torch.testing.assert_close(found.heads, expected.heads, atol=1e-3, rtol=1e-3)


def test_threads_share_the_work_and_change_no_bit(monkeypatch):
    prior, _, position, batch = model("baxter, many chunks", METHODS[1])
    problem, pools, pool = (prior, position, batch), [], threads._pool
    alone = evidence_gradient(*problem)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(threads, "_pool", lambda *given: pools.append(given[0]) or pool(*given))
    torch.testing.assert_close(evidence_gradient(*problem), alone, atol=0, rtol=0)
    assert pools == [3]


@pytest.mark.filterwarnings("error")
@EVERY_METHOD
@pytest.mark.parametrize("wild", [1e4, torch.nan])
def test_a_chain_that_has_diverged_spoils_no_other(method, wild):
    prior, _, position, batch = model("default", method)
    sane, _ = evidence_gradient(prior, position, batch)
    position[1] = wild
    gradient, found = evidence_gradient(prior, position, batch)
    assert found.evidence[1].isnan() and found.failures.tolist() == [0, 5, 0]
    torch.testing.assert_close(gradient[::2], sane[::2], atol=0, rtol=0)


def test_the_samplers_move_through_every_phase_and_a_divergence():
    schedule, optimisable = dynamics.Schedule(40, True, 0.05), (torch.rand(50) < 0.8).float()
    state = dynamics.initial_state(torch.randn(3, 50))
    for step in range(schedule.steps):
        value, gradient = torch.zeros(3), -state.position * torch.logspace(-1, 2, 50)
        value[1] = torch.nan if step in (2, 20) else 0
        gradient[2, 7] *= {9: torch.inf, 30: 1e4}.get(step, 1)
        given = state, schedule, value, gradient, optimisable
        found, state = (
            dynamics.advance(*given, torch.Generator().manual_seed(step), mover)
            for mover in (cpu.dynamics.move, dynamics.move)
        )
        torch.testing.assert_close(found, state)
    assert state.divergences.flatten().tolist() == [0, 2, 1]
