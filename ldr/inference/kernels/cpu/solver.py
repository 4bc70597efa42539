"""The compiled head solver, for any regression."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ldr.inference.kernels import USED
from ldr.inference.kernels.cpu import (
    dual,
    laplace,
    likelihoods,
    robust,
    softmax,
    threads,
    variational,
)
from ldr.inference.kernels.cpu import newton as at
from ldr.inference.kernels.cpu.lanes import empty
from ldr.inference.kernels.cpu.layout import Chunk, chunks, gather, is_dual, scatter
from ldr.inference.kernels.cpu.newton import Blocks
from ldr.inference.kernels.cpu.vector import LANES
from ldr.inference.line_search import LENGTHS
from ldr.inference.regression import Logits, Regression, Solution, Solver
from ldr.inference.surrogate import learns_extras
from ldr.likelihoods.base import Likelihood

_LARGEST_SYSTEM = 260  # past which a block of factors outgrows the cache, and LAPACK is faster
_LARGE_COUNT = 1000


def solve(posterior: str, reference: Solver, problem: Regression, steps: int | None) -> Solution:
    """As the `reference`, which is the torch solver of that posterior."""
    heads, rows, size = problem.design.shape
    if (rows if is_dual(rows, size) else size) > _LARGEST_SYSTEM:
        USED.add("torch")
        return reference(problem, steps)
    likelihood, (value, weight, extras), *_ = problem
    # A task's heads are solved together, so here they are copies of one: [outputs, tasks, ...].
    outputs, tasks = likelihood.outputs, heads // likelihood.outputs
    given = [
        x.detach().numpy().reshape(tasks, outputs, rows, -1).swapaxes(0, 1)
        for x in (torch.stack([value, weight, *extras], -1), problem.offset, problem.design)
    ]
    dtype, entries = given[-1].dtype, [at.CURVATURE, at.OFFSET_GRADIENT, at.WEIGHT_GRADIENT]
    entries += at.LOGITS * learns_extras(likelihood)
    mean, totals, gradient, *by_row = (
        np.empty((outputs, tasks, *shape), dtype)
        for shape in ([size], [at.TOTALS], [rows, size], *[[rows]] * len(entries))
    )

    def work(chunk: Chunk) -> None:
        own = chunk.tasks
        lanes = (gather(x[:, own].reshape(outputs, -1, x.shape[-1]), chunk.slots) for x in given)
        solved = solve_blocks(
            posterior, likelihood, chunk, *lanes, steps=steps, coarse=steps is None
        )
        scatter(solved.by_weight[:, at.MEAN], chunk.owners, mean[:, own])
        scatter(solved.totals, chunk.owners, totals[:, own])
        scatter(solved.gradient, chunk.slots, gradient[:, own])
        for entry, out in zip(entries, by_row, strict=True):
            scatter(solved.by_row[:, entry], chunk.slots, out[:, own])

    def by_head(x: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(x).transpose(0, 1).flatten(0, 1)

    list(threads.each(work, chunks(1, tasks, rows, size, 2 * outputs * size * dtype.itemsize)))
    curvature, offset_gradient, weight_gradient, *logits = map(by_head, by_row)
    return Solution(
        mean=by_head(mean),
        curvature=curvature,
        evidence=by_head(totals[..., at.EVIDENCE]),
        offset_gradient=offset_gradient,
        design_gradient=by_head(gradient),
        weight_gradient=weight_gradient,
        residual=by_head(totals[..., at.LAST_GAIN]),
        info=by_head(~np.isfinite(totals[..., at.LOGDET])).int(),
        logits=Logits(*logits) if logits else None,
        noise=by_head(totals[..., at.NOISE_MEAN :]) if likelihood.task_noise else None,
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
    coarse: bool = False,
) -> Blocks:
    """Solves a chunk whose arrays are vectors [copies, slots, ...].

    A head that is `to_save` gets its `factor`, and any other its gradients. Quadrature takes most
    of the time, so it may be `coarse`: in single precision, unless counts are too large for that.
    """
    USED.add("compiled CPU kernels")
    rows, size, dtype = len(chunk.slots) // len(chunk.owners), design.shape[-2], design.dtype
    count = len(design) * len(chunk.owners)
    coarse = coarse and dtype != np.float32 and targets[..., at.VALUE, :].max() < _LARGE_COUNT
    blocks = Blocks(
        targets=targets.reshape(count, rows, -1, LANES),
        offset=offset.reshape(count, rows, LANES),
        design=design.reshape(count, rows, size, LANES),
        by_row=empty(count, at.BY_ROW, rows, dtype=dtype),
        totals=empty(count, at.TOTALS, dtype=dtype),
        lengths=np.array(LENGTHS, np.float32 if coarse else dtype),
        rises=empty(len(LENGTHS), dtype=dtype),
        spread=chunk.spread,
        with_gradient=not to_save,
        **_by_weight(count, rows, size, dtype),
    )
    method = _method(posterior, likelihood, extras=targets.shape[-2] - 2)
    if chunk.spread > 1 or not is_dual(rows, size):
        method(blocks, steps)
        return blocks
    square, basis = empty(count, rows, rows, dtype=dtype), empty(count, size, rows, dtype=dtype)
    dual.compress(blocks.design, square, basis, float(np.finfo(dtype).eps))
    small = blocks._replace(design=square, **_by_weight(count, rows, rows, dtype))
    method(small, steps)
    dual.expand(small, basis, blocks)
    if to_save:
        dual.factorise_in_full(blocks)
    return blocks


def _method(
    posterior: str, likelihood: Likelihood, extras: int
) -> Callable[[Blocks, int | None], None]:
    """The kernel that stands for `HeadInference.reference`."""
    if likelihood.task_noise:
        return robust.solve
    if likelihood.outputs > 1:
        return partial(softmax.solve, likelihood.outputs, posterior != "variational")
    # A Gaussian posterior needs no quadrature, and `map` trains on the Laplace evidence.
    method = variational if posterior == "variational" and not likelihood.quadratic else laplace
    return partial(method.solve, likelihoods.compiled(type(likelihood), extras))


def _by_weight(count: int, rows: int, size: int, dtype: np.dtype) -> dict[str, Any]:
    """The arrays whose size depends on that of a head."""
    return {
        "gradient": empty(count, rows, size, dtype=dtype),
        "factor": empty(count, size, size, dtype=dtype),
        "by_weight": empty(count, at.BY_WEIGHT, size, dtype=dtype),
    }
