"""The Triton kernel without a GPU: run in its interpreter, compiled for real GPUs, and tried."""

import os
import time
from importlib.util import find_spec

import pytest
import torch

from ldr.inference.heads import POSTERIORS
from ldr.inference.kernels import USED
from ldr.inference.kernels.cuda import solver, trial
from tests.inference.kernels.problems import DEGENERATE, METHODS, assert_same, regression
from tests.support import python

NEEDS_TRITON = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def interpreted(posterior, likelihood):
    """In a process of its own, because the interpreter is chosen when Triton is imported."""
    shapes = [(2, 1, 1), (3, 32, 17), (2, 5, 32), (2, 60, 29), (2, 100, 9)]
    problems = [(regression(likelihood, *s, seed=i), 1 + i % 4) for i, s in enumerate(shapes)]
    problems += [(regression(likelihood, 2, 12, 7, case), 3) for case in DEGENERATE]
    problems += [(regression(likelihood, 2, *s, noise=1e-4), 3) for s in ((20, 9), (5, 20))]
    for problem, steps in problems:
        found = solver.solve(solver.variant(posterior, problem), problem, steps)
        assert_same(found, POSTERIORS[posterior](problem, steps), problem, 3e-4)

    problem.design[1, 0, 0] = torch.inf
    found = solver.solve(solver.variant(posterior, problem), problem, 2)
    assert found.info.tolist() == [0, 1] and found.evidence[0].isfinite()


@pytest.mark.slow
@NEEDS_TRITON
@pytest.mark.parametrize("method", METHODS, ids=" ".join)
def test_it_equals_the_reference_in_the_interpreter(method):
    call = f"from {__name__} import interpreted; interpreted{method}"
    assert python("-c", call, TRITON_INTERPRET="1", PYTHONWARNINGS="ignore") == ""


@pytest.mark.slow
@NEEDS_TRITON
@pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="the interpreter compiles nothing")
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("shape", [(32, 17), (64, 32)], ids=["usual", "long"])
@pytest.mark.parametrize(("posterior", "likelihood"), METHODS)
def test_it_compiles(posterior, likelihood, shape, architecture, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget

    from ldr.inference.kernels.cuda.kernel import solve_heads

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    chosen = solver.variant(posterior, regression(likelihood, 1, *shape))
    floats = f"*fp{8 * chosen.dtype.itemsize}"
    types = {name: floats if name.endswith("_at") else "i32" for name in solve_heads.arg_names}
    types |= {"info_at": "*i32", "tolerance": "fp32"} | dict.fromkeys(chosen.constants, "constexpr")
    source = triton.compiler.ASTSource(solve_heads, types, chosen.constants)
    target, options = GPUTarget("cuda", architecture, 32), {"num_warps": chosen.warps}
    built = triton.compile(source, target=target, options=options)
    assert built.asm["cubin"] and f".target sm_{architecture}" in built.asm["ptx"]
    assert built.metadata.shared <= 1 << 16
    products = [line for line in built.asm["ttir"].splitlines() if "tt.dot " in line]
    assert products and all("tf32x3" in line or "tf32" not in line for line in products)


def test_a_head_that_would_not_fit_on_the_chip_has_no_variant():
    fitting = [(128, 32), (64, 64), (1, 64), (256, 16)]
    for shape in [*fitting, (129, 32), (65, 64), (1, 65)]:
        chosen = solver.variant("variational", regression("bernoulli", 1, *shape))
        assert (chosen is not None) == (shape in fitting)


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
