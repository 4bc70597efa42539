"""The evidence's gradient in a likelihood's own parameters, such as a dispersion or cut points.

Those reach a row through its extras. A solver need know nothing of them: with what it found held
fixed, autograd through the likelihood's formulas gives their gradient.
"""

from torch import Tensor

from ldr.inference import robust
from ldr.inference.regression import Logits
from ldr.inference.variational import TRAINING_ORDER
from ldr.likelihoods.base import Likelihood, Targets
from ldr.likelihoods.quadrature import average, normal_points


def learns_extras(likelihood: Likelihood) -> bool:
    """Whether it needs a `surrogate`. A Gaussian's noise is learned through the rows' weights."""
    return bool(likelihood.parameters) and not likelihood.quadratic


def surrogate(
    likelihood: Likelihood, posterior: str, targets: Targets, logits: Logits, noise: Tensor | None
) -> Tensor:
    """For each head, a function of the extras that has the same gradient as its evidence."""
    if noise is not None:
        return robust.expected_log_joint(targets, logits, noise)
    z, variance, moved = logits
    if posterior == "variational":
        points, weights = normal_points(z, variance, TRAINING_ORDER)
        by_row = average(likelihood.log_prob(points, targets), weights)
    else:  # the log determinant changes with the curvature, and with the mode
        by_row = likelihood.log_prob(z, targets) + moved * likelihood.residual(z, targets)
        by_row = by_row - variance * likelihood.curvature(z, targets) / 2
    return (targets.weight * by_row).sum(-1)
