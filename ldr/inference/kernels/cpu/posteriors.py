"""Heads in the form that is saved: the mean, then the factor's lower triangle, row by row."""

import numpy as np

from ldr.inference.kernels.cpu.algebra import dot, substitute
from ldr.inference.kernels.cpu.jit import helper, kernel
from ldr.inference.kernels.cpu.lanes import Vectors, converted, vectors
from ldr.inference.kernels.cpu.network import Activations, Parameters, propagate
from ldr.inference.kernels.cpu.newton import MEAN, Blocks


@kernel
def pack(solved: Blocks, heads: np.ndarray) -> None:
    """Writes vectors [blocks, numbers]."""
    for block in range(len(heads)):
        head, factor = vectors(heads)[block], vectors(solved.factor)[block]
        place = len(factor)
        for i in range(len(factor)):
            head[i] = vectors(solved.by_weight)[block, MEAN, i]
            for k in range(i):
                head[place + k] = factor[i, k]
            head[place + i] = 1.0 / factor[i, i]
            place += i + 1


@helper
def _recentre(head: Vectors, offset: Vectors, design: Vectors, factor: Vectors) -> None:
    """Restates a block's rows in coordinates where its heads are N(0, I). `factor` is scratch."""
    place = len(factor)
    for i in range(len(factor)):
        for k in range(i):
            factor[i, k] = converted(head[place + k], factor)
        factor[i, i] = 1.0 / converted(head[place + i], factor)
        place += i + 1
    for j in range(len(design)):
        offset[j] += dot(design[j], head)
    substitute(design, factor)


@kernel
def recentre(activations: Activations, heads: np.ndarray, scratch: np.ndarray) -> None:
    """Makes these heads the prior, as `Heads.as_prior_of` does.

    Args:
        heads: Vectors [copies, blocks, numbers].
        scratch: Vectors [n, n].
    """
    for copy in range(len(heads)):
        offset, design = vectors(activations.offset)[copy], vectors(activations.design)[copy]
        depth = len(design) // heads.shape[1]
        for block in range(heads.shape[1]):
            rows = slice(block * depth, (block + 1) * depth)
            _recentre(vectors(heads)[copy, block], offset[rows], design[rows], vectors(scratch))


@kernel
def logits(
    parameters: Parameters,
    diagonal: bool,
    activations: Activations,
    heads: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Writes the mean and variance of each row's logit, as vectors [copies, rows, 2].

    Args:
        activations: With room for one copy, so that they stay in the cache through all.
        heads: Vectors [blocks, copies, numbers].
        scratch: Vectors [n, n].
    """
    offset, design = vectors(activations.offset)[0], vectors(activations.design)[0]
    depth = len(design) // len(heads)
    for copy in range(len(out)):
        propagate(parameters, copy, diagonal, activations, np.intp(0))
        moments = vectors(out)[copy]
        for block in range(len(heads)):
            rows = slice(block * depth, (block + 1) * depth)
            _recentre(vectors(heads)[block, copy], offset[rows], design[rows], vectors(scratch))
            for j in range(rows.start, rows.stop):
                moments[j, 0], moments[j, 1] = offset[j], dot(design[j], design[j])
