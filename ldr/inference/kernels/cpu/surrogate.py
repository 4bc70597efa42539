"""The gradient of `inference.surrogate` in each row's extras, for blocks that have been solved."""

import math

import numpy as np

from ldr.inference.kernels.cpu import likelihoods as f
from ldr.inference.kernels.cpu import newton as at
from ldr.inference.kernels.cpu.jit import kernel
from ldr.inference.kernels.cpu.lanes import converted, empty, vectors
from ldr.inference.kernels.cpu.newton import Blocks
from ldr.inference.kernels.cpu.robust import noise_gradient
from ldr.inference.kernels.cpu.variational import rules
from ldr.likelihoods.base import Likelihood


def gradient(likelihood: Likelihood, posterior: str, solved: Blocks) -> np.ndarray:
    """Vectors [blocks, m, extras]."""
    count, rows, targets, _ = solved.targets.shape
    out = empty(count, rows, targets - 2, dtype=solved.targets.dtype)
    if likelihood.task_noise:
        noise_gradient(solved, out)
    elif posterior == "variational":
        rule = rules(solved.lengths.dtype)[0][0]
        _variational(f.compiled(type(likelihood), targets - 2), solved, rule, out)
    else:
        _laplace(f.compiled(type(likelihood), targets - 2), solved, out)
    return out


@kernel
def _variational(
    likelihood: f.CompiledLikelihood, blocks: Blocks, rule: np.ndarray, out: np.ndarray
) -> None:
    for block in range(len(out)):
        targets, by_row = vectors(blocks.targets)[block], vectors(blocks.by_row)[block]
        for j in range(len(targets)):
            row, total = targets[j], vectors(out)[block, j]
            mean = converted(by_row[at.LOGIT, j], rule)
            deviation = math.sqrt(converted(by_row[at.VARIANCE, j], rule))
            for extra in range(len(total)):
                total[extra] = 0.0
            for i in range(len(rule)):
                slopes = f.log_prob_slopes(likelihood, mean + rule[i, 0] * deviation, row)
                for extra in range(len(slopes)):
                    total[extra] += row[at.WEIGHT] * (rule[i, 1] * slopes[extra])


@kernel
def _laplace(likelihood: f.CompiledLikelihood, blocks: Blocks, out: np.ndarray) -> None:
    for block in range(len(out)):
        targets, by_row = vectors(blocks.targets)[block], vectors(blocks.by_row)[block]
        for j in range(len(targets)):
            row, z = targets[j], by_row[at.LOGIT, j]
            fit, pull = f.log_prob_slopes(likelihood, z, row), f.residual_slopes(likelihood, z, row)
            bend = f.curvature_slopes(likelihood, z, row)
            for extra in range(len(fit)):
                implicit = (
                    by_row[at.CHANGE, j] * pull[extra] - 0.5 * by_row[at.VARIANCE, j] * bend[extra]
                )
                vectors(out)[block, j, extra] = row[at.WEIGHT] * (fit[extra] + implicit)
