"""Polynomials that stand for elementary functions in the kernels."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx


def log1p_ratio(centred: np.ndarray) -> np.ndarray:
    """log(1 + x) / x, around one half."""
    return np.log1p(centred + 0.5) / (centred + 0.5)


def erfcx_ratio(centred: np.ndarray) -> np.ndarray:
    """erfcx(x) over 3 / (3 + x), in which it is smooth."""
    return erfcx(3 / (centred + 0.5) - 3) / (centred + 0.5)


def tail_ratio(centred: np.ndarray) -> np.ndarray:
    """Phi(-x) exp(x^2 / 2), which is smooth in 4 / (4 + x)."""
    distances = 4 / (centred + 0.65) - 4
    return np.array([math.erfc(x / math.sqrt(2)) * math.exp(x * x / 2) / 2 for x in distances])


@cache
def polynomial(function: Callable[..., Any], radius: float, degree: int) -> list[float]:
    """Interpolation at Chebyshev points, which is within a few bits of the best approximation."""
    series = Chebyshev.interpolate(function, degree, (-radius, radius))
    return [float(term) for term in series.convert(kind=Polynomial).coef]
