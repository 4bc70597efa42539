"""The compiled head solver, for any regression."""

from typing import Any

import numpy as np
import torch

from ldr.inference.kernels import USED
from ldr.inference.kernels.cpu import dual, laplace, likelihoods, threads, variational
from ldr.inference.kernels.cpu import newton as at
from ldr.inference.kernels.cpu.lanes import empty
from ldr.inference.kernels.cpu.layout import Chunk, chunks, gather, is_dual, scatter
from ldr.inference.kernels.cpu.newton import Blocks
from ldr.inference.kernels.cpu.vector import LANES
from ldr.inference.line_search import LENGTHS
from ldr.inference.regression import Regression, Solution, Solver
from ldr.likelihoods.base import Likelihood

_LARGEST_SYSTEM = 260  # past which a block of factors outgrows the cache, and LAPACK is faster


def solve(posterior: str, reference: Solver, problem: Regression, steps: int | None) -> Solution:
    """As the `reference`, which is the torch solver of that posterior."""
    heads, rows, size = problem.design.shape
    if (rows if is_dual(rows, size) else size) > _LARGEST_SYSTEM:
        USED.add("torch")
        return reference(problem, steps)
    likelihood, (value, weight, extras), *_ = problem
    targets = torch.stack([value, weight, *extras], -1).detach().numpy()
    offset, design = (x.detach().numpy() for x in (problem.offset, problem.design))
    mean, gradient = np.empty((heads, size), design.dtype), np.empty(design.shape, design.dtype)
    by_row = np.empty((at.RESULTS_BY_ROW, heads, rows), design.dtype)
    totals = np.empty((heads, at.TOTALS), design.dtype)

    def work(chunk: Chunk) -> None:
        own = chunk.tasks
        given = (x[own].reshape(1, -1, x[0, 0].size) for x in (targets, offset, design))
        lanes = (gather(x, chunk.slots) for x in given)
        solved = solve_blocks(posterior, likelihood, chunk, *lanes, steps=steps)
        scatter(solved.by_weight[:, at.MEAN], chunk.owners, mean[None, own])
        scatter(solved.totals, chunk.owners, totals[None, own])
        scatter(solved.gradient, chunk.slots, gradient[None, own])
        for entry, out in enumerate(by_row):
            scatter(solved.by_row[:, entry], chunk.slots, out[None, own])

    list(threads.each(work, chunks(1, heads, rows, size, 2 * size * design.itemsize)))
    return Solution(
        mean=torch.from_numpy(mean),
        curvature=torch.from_numpy(by_row[at.CURVATURE]),
        evidence=torch.from_numpy(totals[:, at.EVIDENCE]),
        offset_gradient=torch.from_numpy(by_row[at.OFFSET_GRADIENT]),
        design_gradient=torch.from_numpy(gradient),
        weight_gradient=torch.from_numpy(by_row[at.WEIGHT_GRADIENT]),
        residual=torch.from_numpy(totals[:, at.LAST_GAIN]),
        info=torch.from_numpy(~np.isfinite(totals[:, at.LOGDET])).int(),
    )


def solve_blocks(
    posterior: str,
    likelihood: Likelihood,
    chunk: Chunk,
    targets: np.ndarray,
    offset: np.ndarray,
    design: np.ndarray,
    *,
    steps: int | None,
    to_save: bool = False,
) -> Blocks:
    """Solves a chunk whose arrays are vectors [copies, slots, ...].

    A head that is `to_save` gets its `factor`, and any other its gradients.
    """
    USED.add("compiled CPU kernels")
    rows, size, dtype = len(chunk.slots) // len(chunk.owners), design.shape[-2], design.dtype
    count = len(design) * len(chunk.owners)
    blocks = Blocks(
        targets=targets.reshape(count, rows, -1, LANES),
        offset=offset.reshape(count, rows, LANES),
        design=design.reshape(count, rows, size, LANES),
        by_row=empty(count, at.BY_ROW, rows, dtype=dtype),
        totals=empty(count, at.TOTALS, dtype=dtype),
        rises=empty(len(LENGTHS), dtype=dtype),
        spread=chunk.spread,
        with_gradient=not to_save,
        **_by_weight(count, rows, size, dtype),
    )
    # A Gaussian posterior needs no quadrature, and `map` trains on the Laplace evidence.
    method = variational if posterior == "variational" and not likelihood.quadratic else laplace
    compiled = likelihoods.compiled(type(likelihood), extras=targets.shape[-2] - 2)
    if to_save or chunk.spread > 1 or not is_dual(rows, size):
        method.solve(compiled, blocks, steps)
        return blocks
    square, basis = empty(count, rows, rows, dtype=dtype), empty(count, size, rows, dtype=dtype)
    dual.compress(blocks.design, square, basis, float(np.finfo(dtype).eps))
    small = blocks._replace(design=square, **_by_weight(count, rows, rows, dtype))
    method.solve(compiled, small, steps)
    dual.expand(small, basis, blocks)
    return blocks


def _by_weight(count: int, rows: int, size: int, dtype: np.dtype) -> dict[str, Any]:
    """The arrays whose size depends on that of a head."""
    return {
        "gradient": empty(count, rows, size, dtype=dtype),
        "factor": empty(count, size, size, dtype=dtype),
        "by_weight": empty(count, at.BY_WEIGHT, size, dtype=dtype),
    }
