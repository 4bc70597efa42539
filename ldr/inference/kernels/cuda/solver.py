"""Launching the Triton kernel on a regression that fits it."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ldr.inference.line_search import LENGTHS
from ldr.inference.regression import Regression, Solution
from ldr.inference.variational import TOLERANCE, TRAINING_ORDER
from ldr.likelihoods import quadrature
from ldr.likelihoods.bernoulli import Bernoulli
from ldr.likelihoods.gaussian import Gaussian

_NARROWEST, _WIDEST = 16, 64
_MOST_BYTES = 1 << 14  # of a padded design; twice this needs more shared memory than most GPUs have


class Variant(NamedTuple):
    """What the kernel is compiled for."""

    likelihood: str
    variational: bool
    height: int
    width: int
    dtype: torch.dtype

    @property
    def constants(self) -> dict[str, Any]:
        """The kernel's compile-time arguments."""
        return {name: value for name, value in self._asdict().items() if name != "dtype"}

    @property
    def warps(self) -> int:
        """As few as have registers for the matrices, so that many heads run side by side."""
        matrix_bytes = max(self.height, self.width) * self.width * self.dtype.itemsize
        return min(max(matrix_bytes >> 11, 1), 8)


def variant(posterior: str, problem: Regression) -> Variant | None:
    """None if the kernel lacks this likelihood, or a head would not fit on the chip."""
    likelihood, design = problem.likelihood, problem.design
    height, width = (max(1 << (side - 1).bit_length(), _NARROWEST) for side in design.shape[1:])
    fits = width <= _WIDEST and max(height, width) * width * design.itemsize <= _MOST_BYTES
    if not fits or type(likelihood) not in (Bernoulli, Gaussian):
        return None
    variational = posterior == "variational" and not likelihood.quadratic
    return Variant(type(likelihood).__name__, variational, height, width, design.dtype)


def solve(chosen: Variant, problem: Regression, steps: int) -> Solution:
    """Launch a program for each head. Nothing waits for the host."""
    from ldr.inference.kernels.cuda.kernel import solve_heads  # not every platform has Triton

    likelihood, (value, weight, _), offset, design = problem
    heads, rows, size = design.shape
    solution = Solution(
        mean=design.new_empty(heads, size),
        curvature=design.new_empty(heads, rows),
        evidence=design.new_empty(heads),
        offset_gradient=design.new_empty(heads, rows),
        design_gradient=design.new_empty(heads, rows, size),
        weight_gradient=design.new_empty(heads, rows),
        residual=design.new_empty(heads),
        info=design.new_empty(heads, dtype=torch.int32),
    )
    given = (x.detach().contiguous() for x in (value, weight, offset, design))
    sizes = rows, size, 1 if likelihood.quadratic else steps
    with torch.cuda.device_of(design):
        solve_heads[(heads,)](
            *given,
            _table(design.device, design.dtype),
            *(x for x in solution if x is not None),
            *sizes,
            TOLERANCE / 10,
            **chosen.constants,
            num_warps=chosen.warps,
        )
    return solution


@cache
def _table(device: torch.device, dtype: torch.dtype) -> Tensor:
    rule = quadrature.rule(TRAINING_ORDER).T
    lengths = np.pad(LENGTHS, (0, 8 - len(LENGTHS)), "edge")
    table = np.r_[np.pad(rule, ((0, 0), (0, 16 - rule.shape[1]))).ravel(), lengths]
    return torch.tensor(table, device=device, dtype=dtype)
