"""The compiled head solver against the torch one."""

import numpy as np
import pytest
import torch
from scipy import optimize

from ldr.inference.heads import POSTERIORS
from ldr.inference.kernels import USED, cpu
from ldr.inference.kernels.cpu import layout
from ldr.inference.regression import Regression
from ldr.likelihoods.base import Targets
from ldr.likelihoods.poisson import Poisson
from tests.inference.kernels.problems import DEGENERATE, METHODS, assert_same, regression

EVERY_METHOD = pytest.mark.parametrize(("posterior", "likelihood"), METHODS)
EVERY_USE = pytest.mark.parametrize(
    ("steps", "dtype"), [(3, torch.float32), (None, torch.float64)], ids=["training", "converged"]
)


def compiled(posterior, problem, steps):
    return cpu.solver.solve(posterior, None, problem, steps)


def compare(posterior, problem, steps):
    # Each variational solver stops within 1e-6 nats of the optimum, and not at the same step.
    stopping = posterior == "variational" and steps is None
    tolerance = 2e-3 if stopping else 3e-4 if problem.design.dtype == torch.float32 else 1e-7
    found, expected = compiled(posterior, problem, steps), POSTERIORS[posterior](problem, steps)
    assert_same(found, expected, problem, tolerance)
    if stopping:
        torch.testing.assert_close(found.evidence, expected.evidence, atol=3e-5, rtol=1e-6)


@EVERY_METHOD
@EVERY_USE
def test_random_shapes(posterior, likelihood, steps, dtype):
    rng, spreads, duals = np.random.default_rng(0), set(), set()
    for seed in range(60):
        heads, rows, size = (int(np.exp(rng.uniform(0, np.log(most)))) for most in (70, 300, 70))
        compare(posterior, regression(likelihood, heads, rows, size, "", dtype, seed=seed), steps)
        spreads.add(layout.chunks(1, heads, rows, size, 8 * size)[0].spread)
        duals.add(layout.is_dual(rows, size))
    assert spreads >= {1, 2, 4, 8} and duals == {True, False}


@EVERY_METHOD
@EVERY_USE
@pytest.mark.parametrize("case", DEGENERATE)
def test_degenerate_tasks(posterior, likelihood, steps, dtype, case):
    for shape in ((19, 20, 9), (19, 6, 20), (1, 50, 3)):
        compare(posterior, regression(likelihood, *shape, case, dtype), steps)


@pytest.mark.parametrize("case", ["", "duplicate rows", "collinear features"])
@pytest.mark.parametrize("shape", [(5, 20, 9), (5, 6, 20)], ids=["primal", "dual"])
def test_nearly_noiseless_labels(shape, case):
    problem = regression("gaussian", *shape, case, noise=1e-4)
    found, expected = compiled("laplace", problem, 1), POSTERIORS["laplace"](problem, 1)
    for name in ("mean", "evidence"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), atol=1e-3, rtol=0)


@EVERY_METHOD
@pytest.mark.parametrize("steps", [3, None])
@pytest.mark.parametrize("shape", [(5, 20, 9), (5, 6, 20)], ids=["primal", "dual"])
def test_a_head_that_fails_says_so_and_spoils_no_other(posterior, likelihood, shape, steps):
    problem = regression(
        likelihood, *shape, dtype=torch.float64 if steps is None else torch.float32
    )
    whole = compiled(posterior, problem, steps)
    problem.design[2, 0, 0] = torch.inf
    found, others = compiled(posterior, problem, steps), [0, 1, 3, 4]
    assert found.info.tolist() == [0, 0, 1, 0, 0] and found.evidence[2].isnan()
    torch.testing.assert_close(found.evidence[others], whole.evidence[others], atol=1e-4, rtol=0)


def test_a_vast_system_is_left_to_the_reference():
    problem = regression("bernoulli", 1, 300, 300)
    USED.clear()
    assert cpu.solver.solve("laplace", lambda *given: given, problem, 2)[0] is problem
    assert sorted(USED) == ["torch"]


class Exposed(Poisson):
    """A likelihood that the kernels have never heard of, with an exposure for each row."""

    def log_prob(self, z, targets):
        return targets.value * z - self.curvature(z, targets)

    def residual(self, z, targets):
        return targets.value - self.curvature(z, targets)

    def curvature(self, z, targets):
        return targets.extras[0] * torch.exp(z)

    curvature_slope = curvature


def test_a_new_likelihood_is_compiled_from_its_own_formulas():
    _, (_, mask, _), offset, design = regression("bernoulli", 7, 12, 3, dtype=torch.float64)
    design, exposure = design * mask.unsqueeze(-1), 0.5 + torch.rand_like(mask)
    counts, weight = torch.poisson(exposure * offset.exp()), mask * (0.5 + torch.rand_like(mask))
    problem = Regression(Exposed(), Targets(counts, weight, (exposure,)), offset, design)
    compare("laplace", problem, None)

    def negative_log_joint(u):
        z = (offset[0] + design[0] @ torch.tensor(u)).numpy()
        return u @ u / 2 - weight[0].numpy() @ (
            counts[0].numpy() * z - exposure[0].numpy() * np.exp(z)
        )

    mode = optimize.minimize(negative_log_joint, np.zeros(3)).x
    np.testing.assert_allclose(compiled("laplace", problem, None).mean[0], mode, atol=1e-4)
