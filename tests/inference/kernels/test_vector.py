"""The kernels' elementary functions against SciPy's."""

import math

import numba
import numpy as np
import pytest
from scipy import special

from ldr.inference.kernels.cpu.lanes import empty, inlined, vectors
from ldr.inference.kernels.cpu.vector import LANES, Vector

sigmoid, log_sigmoid, normal_cdf, erfcx = map(
    inlined, (Vector.sigmoid, Vector.log_sigmoid, Vector.normal_cdf, Vector.special_erfcx)
)


@numba.njit
def evaluate(given, out):
    for i in range(len(given)):
        x, row = vectors(given)[i], vectors(out)[:, i]
        row[0], row[1], row[2] = math.exp(x), sigmoid(x), log_sigmoid(x)
        row[3], row[4], row[5] = math.log(abs(x)), math.tanh(x), normal_cdf(x)
        row[6] = erfcx(abs(x))


def evaluated(x):
    given, out = empty(len(x) // LANES, dtype=x.dtype), empty(7, len(x) // LANES, dtype=x.dtype)
    given.flat = x
    evaluate(given, out)
    return out.reshape(7, -1)


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-6), (np.float64, 1e-13)])
def test_they_are_accurate(dtype, error):
    x = np.r_[np.linspace(-30, 30, 16_000), np.geomspace(1e-20, 1, 1600)].astype(dtype)
    found, exact = evaluated(x), x.astype(float)
    tails = np.exp(exact), special.expit(exact), special.log_expit(exact)
    np.testing.assert_allclose(found[:3], tails, rtol=3 * error)
    np.testing.assert_allclose(found[3], np.log(abs(exact)), rtol=error, atol=error)
    np.testing.assert_allclose(found[4], np.tanh(exact), rtol=0, atol=error)
    np.testing.assert_allclose(found[5], special.ndtr(exact), rtol=0, atol=max(error, 1e-11))
    np.testing.assert_allclose(found[6], special.erfcx(abs(exact)), rtol=max(3 * error, 1e-10))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_nan_stays_one_and_vast_arguments_saturate(dtype):
    found = evaluated(np.resize(np.array([np.nan, -1e30, 1e30], dtype), LANES))
    assert np.isnan(found[:, 0]).all()
    limits = [[0, 1], [-1e30, 0], [-1, 1], [0, 1]]
    np.testing.assert_allclose(found[[1, 2, 4, 5], 1:3], limits, rtol=1e-6, atol=1e-20)


def test_the_users_own_numba_code_compiles_beside_the_kernels():
    import ldr.inference.kernels.cpu.fused  # noqa: F401

    generated = {}
    exec("def f(x): return max(-x, abs(x) + 1)", generated)
    assert numba.njit(generated["f"])(1.5) == 2.5
