"""The head solvers against exact values, dense algebra, other optimisers and finite differences."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression

from ldr.inference import laplace, variational
from ldr.inference.heads import HeadInference, log_evidence
from ldr.inference.precision import factorise
from ldr.inference.regression import Regression, pose
from ldr.likelihoods.base import Targets
from ldr.likelihoods.bernoulli import Bernoulli
from ldr.likelihoods.gaussian import Gaussian
from ldr.likelihoods.mixture import NormalMixture


def compiled(posterior):
    return HeadInference(Bernoulli(), posterior).solver_on(torch.device("cpu"))


SOLVERS = pytest.mark.parametrize(
    "solver",
    [laplace.solve, variational.solve, compiled("laplace"), compiled("variational")],
    ids=["la", "vi", "compiled la", "compiled vi"],
)
SHAPES = pytest.mark.parametrize("shape", [(7, 3), (3, 7)], ids=["primal", "dual"])


def draw(rows, size, tasks=2, scale=1.0):
    offset = torch.randn(tasks, rows, dtype=torch.float64)
    design = scale * torch.randn(tasks, rows, size, dtype=torch.float64)
    return offset, design, torch.rand_like(offset).round()


def solve(solver, offset, design, labels, mask=None, noise=None, steps=None):
    likelihood, weights = (Bernoulli(), {}) if noise is None else (Gaussian(), {"noise": noise})
    mask = torch.ones_like(labels) if mask is None else mask
    problem, constant = pose(likelihood, offset[None], design[None], labels, mask, weights)
    evidence, solution = log_evidence(problem, solver, steps)
    return evidence + constant.flatten(), solution


@SHAPES
def test_precision_matches_dense_algebra(shape):
    _, design, _ = draw(*shape)
    curvature, vector = torch.rand_like(design[..., 0]), torch.randn_like(design[:, 0])
    dense = torch.eye(shape[1]) + design.mT @ torch.diag_embed(curvature) @ design
    precision = factorise(design, curvature)
    assert precision.factor.shape[-1] == min(shape)
    torch.testing.assert_close(precision.logdet(), dense.logdet())
    torch.testing.assert_close(precision.solve(vector), torch.linalg.solve(dense, vector))
    torch.testing.assert_close(precision.solve_rows(design), design @ dense.inverse())


@SHAPES
def test_the_mode_is_that_of_ridge_logistic_regression(shape):
    offset, design, labels = draw(*shape, tasks=1, scale=3.0)
    labels[0, :2] = torch.tensor([0, 1])
    _, solution = solve(laplace.solve, 0 * offset, design, labels)
    reference = LogisticRegression(fit_intercept=False, tol=1e-10).fit(design[0], labels[0])
    np.testing.assert_allclose(solution.mean, reference.coef_, atol=1e-6)


@SHAPES
def test_laplace_gradient_passes_gradcheck(shape):
    offset, design, labels = draw(*shape)
    mask = torch.ones_like(labels)
    mask[0, -1] = 0
    assert torch.autograd.gradcheck(
        lambda o, p: solve(laplace.solve, o, p, labels, mask, steps=8)[0],
        (offset.requires_grad_(), design.requires_grad_()),
    )


@SHAPES
def test_variational_gradient_passes_gradcheck(shape):
    offset, design, labels = draw(*shape, scale=0.4)
    assert torch.autograd.gradcheck(
        lambda o, p: solve(variational.solve, o, p, labels, steps=12)[0],
        (offset.requires_grad_(), design.requires_grad_()),
    )


@SHAPES
@SOLVERS
@pytest.mark.parametrize("noise", [0.7, 1e-3])
def test_gaussian_heads_equal_the_closed_form(solver, shape, noise):
    offset, design, _ = draw(*shape, tasks=1)
    labels = offset + design.sum(-1) + noise * torch.randn_like(offset)
    level = torch.tensor([noise], dtype=torch.float64)
    evidence, solution = solve(solver, offset, design, labels, noise=level, steps=1)
    p, o, y = design[0].numpy(), offset[0].numpy(), labels[0].numpy()
    covariance = p @ p.T + noise**2 * np.eye(len(y))
    assert evidence.item() == pytest.approx(stats.multivariate_normal(o, covariance).logpdf(y))
    np.testing.assert_allclose(solution.mean[0], p.T @ np.linalg.solve(covariance, y - o), 1e-6)


@SHAPES
@SOLVERS
def test_the_gradient_in_the_rows_weights_passes_gradcheck(solver, shape):
    offset, design, labels = draw(*shape, scale=0.4)

    def evidence(weight):
        problem = Regression(Bernoulli(), Targets(labels, weight), offset, design)
        return log_evidence(problem, solver, 12)[0]

    assert torch.autograd.gradcheck(evidence, (0.5 + torch.rand_like(offset)).requires_grad_())


@SHAPES
def test_gaussian_gradient_passes_gradcheck_in_the_noise_too(shape):
    offset, design, labels = draw(*shape)
    noise = torch.tensor([0.6], dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda o, p, s: solve(laplace.solve, o, p, labels, noise=s, steps=1)[0],
        tuple(x.requires_grad_() for x in (offset, design, noise)),
    )


@pytest.mark.parametrize(
    ("scale", "rows", "by_laplace", "by_variational"),
    [
        (1, 1, (-0.7007, 0.5847), (-0.6932, 0.5869)),
        (1, 16, (-4.5303, 0.8627), (-4.5296, 0.8719)),
        (3, 4, (-1.2714, 0.8595), (-1.2721, 0.9102)),
        (3, 16, (-1.9089, 0.9458), (-1.9275, 0.9701)),
        (10, 16, (-1.1610, 0.9064), (-1.2356, 0.9937)),
    ],
)
def test_an_intercept_with_labels_all_one(scale, rows, by_laplace, by_variational):
    """The evidence and P(next = 1). Undamped variational steps cycle on the last row."""
    ones = torch.ones(1, rows, dtype=torch.float64)
    answers = {laplace.solve: by_laplace, variational.solve: by_variational}
    answers |= {compiled("laplace"): by_laplace, compiled("variational"): by_variational}
    for solver, expected in answers.items():
        evidence, solution = solve(solver, 0 * ones, scale * ones[..., None], ones)
        variance = scale**2 / (1 + scale**2 * solution.curvature.sum(-1, keepdim=True))
        probability, _ = NormalMixture(scale * solution.mean, variance).sigmoid_moments()
        assert (evidence.item(), probability.item()) == pytest.approx(expected, abs=2e-4)


def test_variational_head_is_the_best_full_covariance_gaussian():
    offset, design, labels = draw(6, 2, tasks=1, scale=1.5)
    p, o, sign = design[0].numpy(), offset[0].numpy(), 2 * labels[0].numpy() - 1
    grid = np.linspace(-8, 8, 801)
    density = stats.norm.pdf(grid) * (grid[1] - grid[0])

    def negative_elbo(x):
        mean, root = x[:2], np.array([[x[2], 0], [x[3], x[4]]])
        z = (o + p @ mean)[:, None] + np.linalg.norm(p @ root, axis=1)[:, None] * grid
        kl = (mean @ mean + (root**2).sum() - 2) / 2 - np.log(abs(x[2] * x[4]))
        return kl - (special.log_expit(sign[:, None] * z) @ density).sum()

    best = optimize.minimize(negative_elbo, [0, 0, 1, 0, 1])
    root = np.array([[best.x[2], 0], [best.x[3], best.x[4]]])
    evidence, solution = solve(variational.solve, offset, design, labels)
    assert evidence.item() == pytest.approx(-best.fun, abs=1e-5)
    np.testing.assert_allclose(solution.mean[0], best.x[:2], atol=1e-3)
    precision = np.eye(2) + p.T @ np.diag(solution.curvature[0]) @ p
    np.testing.assert_allclose(np.linalg.inv(precision), root @ root.T, atol=1e-3)


@SOLVERS
def test_the_default_three_steps_give_nearly_the_converged_gradient(solver):
    problem = draw(32, 17, tasks=50, scale=0.5)
    exact = solve(solver, *problem)[1].design_gradient
    quick = solve(solver, *(x.float() for x in problem), steps=3)[1].design_gradient
    assert (quick - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("solver", [laplace.solve, compiled("laplace")], ids=["torch", "compiled"])
def test_the_safeguard_rescues_a_start_from_which_plain_newton_cycles(solver):
    labels = torch.tensor([[1.0, 0.0] * 10], dtype=torch.float64)
    offset, design = torch.full_like(labels, 12.0), torch.full_like(labels, 8.0)[..., None]
    _, solution = solve(solver, offset, design, labels)
    mode = optimize.brentq(lambda u: 160 * (0.5 - special.expit(12 + 8 * u)) - u, -5, 5)
    assert solution.mean.item() == pytest.approx(mode)


@SOLVERS
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 12), st.integers(1, 6), st.sampled_from([1e-4, 1, 5]), st.integers(0, 99))
def test_row_order_task_order_and_padding_change_nothing(solver, rows, size, scale, seed):
    torch.manual_seed(seed)
    offset, design, labels = draw(rows, size, tasks=3, scale=scale)
    labels[0], design[1] = 1, design[1, :1]  # one class; duplicate rows
    evidence, solution = solve(solver, offset, design, labels)
    assert evidence.isfinite().all() and not solution.info.any()

    junk = draw(5, size, tasks=3, scale=100.0)
    mask = torch.cat([torch.ones_like(labels), torch.zeros_like(junk[2])], dim=1)
    padded = [torch.cat(pair, dim=1) for pair in zip((offset, design, labels), junk, strict=True)]
    order = torch.randperm(rows + 5)
    again, other = solve(solver, *(x.flip(0)[:, order] for x in (*padded, mask)))
    torch.testing.assert_close(again.flip(0), evidence)
    torch.testing.assert_close(other.mean.flip(0), solution.mean, atol=1e-5, rtol=1e-5)
