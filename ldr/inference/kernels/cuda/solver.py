"""Launching the Triton kernel on a regression that fits it."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ldr.inference.line_search import LENGTHS
from ldr.inference.regression import Logits, Regression, Solution
from ldr.inference.variational import TRAINING_ORDER
from ldr.likelihoods import quadrature
from ldr.likelihoods.base import Likelihood

_NARROWEST, _WIDEST = 16, 64
_HEIGHT = 32
_MOST_ENTRIES = 1 << 30  # the kernel indexes a design in 32 bits


class Variant(NamedTuple):
    """What the kernel is compiled for."""

    likelihood: type[Likelihood]
    method: str
    height: int
    width: int
    """Of a tile."""
    warps: int
    dtype: torch.dtype


def variant(posterior: str, problem: Regression) -> Variant | None:
    """None if a task has several heads, or a head's matrix would not fit on the chip."""
    likelihood, design = problem.likelihood, problem.design
    width = max(1 << (design.shape[2] - 1).bit_length(), _NARROWEST)
    if width > _WIDEST or likelihood.outputs > 1 or design.numel() > _MOST_ENTRIES:
        return None
    method = "variational" if posterior == "variational" and not likelihood.quadratic else "laplace"
    method = "robust" if likelihood.task_noise else method
    warps = min(max(width * width * design.itemsize >> 11, 2), 8)
    return Variant(type(likelihood), method, _HEIGHT, width, warps, design.dtype)


def solve(chosen: Variant, problem: Regression, steps: int) -> Solution:
    """Launch a program for each head. Nothing waits for the host."""
    from ldr.inference.kernels.cuda.kernel import solve_heads  # not every platform has Triton

    given = arguments(chosen, problem, steps)
    with torch.cuda.device_of(problem.design):
        solve_heads[(len(problem.design),)](**given)
    *fields, mean, variance, moved, noise = given["out"]
    noise = noise if problem.likelihood.task_noise else None
    return Solution._make([*fields, Logits(mean, variance, moved), noise])


def arguments(chosen: Variant, problem: Regression, steps: int) -> dict[str, Any]:
    """Those of the kernel, with room for its results."""
    from ldr.inference.kernels.cuda.formulas import compiled
    from ldr.inference.kernels.cuda.newton import Results

    likelihood, (value, weight, extras), offset, design = problem
    heads, rows, size = design.shape
    out = Results(
        mean=design.new_empty(heads, size),
        curvature=design.new_empty(heads, rows),
        evidence=design.new_empty(heads),
        offset_gradient=design.new_empty(heads, rows),
        design_gradient=design.new_empty(heads, rows, size),
        weight_gradient=design.new_empty(heads, rows),
        residual=design.new_empty(heads),
        info=design.new_empty(heads, dtype=torch.int32),
        logit_mean=design.new_empty(heads, rows),
        logit_variance=design.new_empty(heads, rows),
        logit_moved=design.new_empty(heads, rows),
        noise=design.new_empty(heads, 2),
    )
    formulas = compiled(chosen.likelihood, len(extras))
    return {
        "offset": offset.detach().contiguous(),
        "weight": weight.detach().contiguous(),
        "targets": tuple(x.detach().contiguous() for x in (value, *extras)),
        "design": design.detach().contiguous(),
        "table": _table(design.device, design.dtype),
        "scratch": design.new_empty(heads, rows),
        "out": out,
        "rows": rows,
        "size": size,
        "steps": 1 if likelihood.quadratic else steps,
        # Given its rows' precisions, a robust head is a Gaussian one.
        "likelihood": formulas._replace(quadratic=True) if likelihood.task_noise else formulas,
        "method": chosen.method,
        "height": chosen.height,
        "width": chosen.width,
        "num_warps": chosen.warps,
        "num_stages": 1,
    }


@cache
def _table(device: torch.device, dtype: torch.dtype) -> Tensor:
    rule = quadrature.rule(TRAINING_ORDER).T
    table = np.r_[np.pad(rule, ((0, 0), (0, 16 - rule.shape[1]))).ravel(), 0, LENGTHS]
    return torch.tensor(table, device=device, dtype=dtype)
