"""The Triton kernel without a GPU: run in its interpreter, compiled for real GPUs, and tried."""

import os
import time
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from ldr.inference.heads import POSTERIORS, HeadInference
from ldr.inference.kernels import USED
from ldr.inference.kernels.cuda import solver, trial
from ldr.likelihoods import likelihood_class
from tests.inference.kernels.problems import (
    DEGENERATE,
    METHODS,
    ONE_HEAD,
    assert_same,
    posed,
    regression,
)
from tests.support import python

NEEDS_TRITON = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def interpret(call):
    """In a process of its own, because the interpreter is chosen when Triton is imported."""
    pytest.importorskip("triton", "3.7", "an older interpreter cannot loop under NumPy 2.4")
    code = f"from {__name__} import *; {call}"
    assert python("-c", code, TRITON_INTERPRET="1", PYTHONWARNINGS="ignore") == ""


def shapes_and_degenerate_tasks(posterior, likelihood):
    shapes = [(2, 1, 1), (3, 32, 17), (2, 5, 32), (2, 60, 29), (2, 150, 9)]
    problems = [(regression(likelihood, *s, seed=i), 1 + i % 4) for i, s in enumerate(shapes)]
    problems += [(regression(likelihood, 2, 12, 7, case), 3) for case in DEGENERATE]
    problems += [(regression(likelihood, 2, *s, noise=1e-4), 3) for s in ((20, 9), (5, 20))]
    for problem, steps in problems:
        found = solver.solve(solver.variant(posterior, problem), problem, steps)
        assert_same(found, POSTERIORS[posterior](problem, steps), problem, 3e-4)

    problem.design[1, 0, 0] = torch.inf
    found = solver.solve(solver.variant(posterior, problem), problem, 2)
    assert found.info.tolist() == [0, 1] and found.evidence[0].isfinite()


def every_likelihood(posterior):
    torch.manual_seed(0)
    for name in ONE_HEAD:
        problem = posed(likelihood_class(name)(), 2, 70, 5)
        found = solver.solve(solver.variant(posterior, problem), problem, 3)
        expected = HeadInference(problem.likelihood, posterior).reference(problem, 3)
        assert_same(found, expected, problem, 1e-7)
        torch.testing.assert_close(found.logits, expected.logits)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=" ".join)
def test_it_equals_the_reference_in_the_interpreter(method):
    interpret(f"shapes_and_degenerate_tasks{method}")


@pytest.mark.slow
@pytest.mark.parametrize("posterior", ["laplace", "variational"])
def test_it_takes_its_formulas_from_each_likelihood(posterior):
    interpret(f"every_likelihood({posterior!r})")


@pytest.mark.slow
@NEEDS_TRITON
@pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="the interpreter compiles nothing")
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("posterior", "name"), [*METHODS, ("laplace", "student"), ("variational", "weibull")]
)
def test_it_compiles(posterior, name, architecture, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from ldr.inference.kernels.cuda.kernel import solve_heads

    card = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    monkeypatch.setattr(driver, "_active", card)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    single = name == "bernoulli"
    problem = regression(name, 1, 32, 17) if single else posed(likelihood_class(name)(), 1, 32, 17)
    given = solver.arguments(solver.variant(posterior, problem), problem, 3)
    built = solve_heads.warmup(**given, grid=(1,))
    assert built.asm["cubin"] and f".target sm_{architecture}" in built.asm["ptx"]
    assert built.metadata.shared <= 1 << 16
    products = [line for line in built.asm["ttir"].splitlines() if "tt.dot " in line]
    assert products and all("tf32x3" in line or "tf32" not in line for line in products)


def test_only_a_head_that_fits_on_the_chip_has_a_variant():
    def variant(*shape):
        return solver.variant("variational", regression("bernoulli", 1, *shape))

    assert variant(5000, 64) and variant(1, 64) and not variant(1, 65)
    assert not solver.variant("variational", posed(likelihood_class("categorical")(), 1, 4, 3))


def right(chosen, problem, steps):
    return POSTERIORS["laplace"](problem, steps)


def wrong(*given):
    solution = right(*given)
    return solution._replace(design_gradient=1.02 * solution.design_gradient)


def not_a_number(*given):
    solution = right(*given)
    return solution._replace(evidence=torch.nan * solution.evidence)


def unbuildable(*given):
    raise RuntimeError("at 1:0\nFailed to find C compiler.")


@pytest.mark.parametrize(
    ("kernel", "seconds", "cause"),
    [
        (right, 1.0, None),
        (right, 3.0, "took 3000.00 ms to torch's 2000.00"),
        (wrong, 1.0, "disagrees with torch in its design gradient"),
        (not_a_number, 1.0, "disagrees with torch in its evidence"),
        (unbuildable, 1.0, "could not be built (Failed to find C compiler.)"),
    ],
    ids=["passes", "slower", "wrong", "NaN", "fails to build"],
)
def test_the_trial_keeps_only_a_kernel_that_is_right_and_faster(
    kernel, seconds, cause, monkeypatch, caplog
):
    clock, calls = [0.0], []

    def timed(name, work, cost):
        def run(*given):
            clock[0] += cost
            calls.append(name)
            return work(*given)

        return run

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(solver, "solve", timed("the Triton kernel", kernel, seconds))
    trials, reference = trial.Trials(), timed("torch", POSTERIORS["laplace"], 2.0)
    problems = [regression("bernoulli", 4, rows, 5) for rows in (10, 40)]
    for problem in problems:
        assert_same(
            trials.solve("laplace", reference, problem, 2), right(None, problem, 2), problem, 0
        )

    calls.clear()
    USED.clear()
    for problem in problems:
        trials.solve("laplace", reference, problem, 2)
    assert calls == ["torch" if cause else "the Triton kernel"] * 2 and set(calls) == USED
    assert caplog.messages == [f"The Triton head solver {cause}, so torch takes over."] * bool(
        cause
    )
