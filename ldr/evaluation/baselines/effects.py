"""The terms of a mixed model of one logit. Each has a normal prior, whose variances it learns."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from scipy import sparse

from ldr.evaluation.baselines.rows import Array, places
from ldr.ragged.tasks import Indices

_FLAT, _LEAST_VARIANCE = 1e8, 1e-12
_WIDEST_TO_ROTATE = 1024


class Term(ABC):
    """Its logits are `design @ effects`. No array is changed in place, so copies can share them."""

    design: Array | sparse.csr_matrix
    effects: Array

    @cached_property
    def transposed(self) -> Array | sparse.csc_matrix:
        """The design's transpose, which takes a small sparse one longer to make than to use."""
        return self.design.T

    @abstractmethod
    def pull(self, effects: Array) -> Array:
        """The prior's precision, times these."""

    @abstractmethod
    def solve(self, gradient: Array) -> Array:
        """The posterior's covariance, times this."""

    @abstractmethod
    def weigh(self, precisions: Array) -> Array:
        """Find the posterior's covariance, given the rows'. Returns their logits' variances."""

    @abstractmethod
    def learn(self) -> None:
        """Move the prior's variances toward the evidence's maximum, by MacKay's fixed point."""


class Fixed(Term):
    """An intercept with a flat prior, and slopes with one variance, which protects wide tables.

    It works on the inputs' principal axes, along which the posterior is nearly independent.
    """

    def __init__(self, inputs: Array, unit: float) -> None:
        self.centre, width = inputs.mean(0), inputs.shape[1]
        self.axes = None
        if width <= _WIDEST_TO_ROTATE:
            centred = inputs - self.centre
            self.axes = np.linalg.eigh(centred.T @ centred)[1]
        self.design = self._design(inputs)
        self.squares = self.design**2
        self.prior = unit**2 * np.r_[np.ones(width), _FLAT]
        self.effects, self.posterior = np.zeros(width + 1), self.prior

    def pull(self, effects: Array) -> Array:
        return effects / self.prior

    def solve(self, gradient: Array) -> Array:
        return self.posterior * gradient

    def weigh(self, precisions: Array) -> Array:
        self.posterior = 1 / (1 / self.prior + precisions @ self.squares)
        return self.squares @ self.posterior

    def learn(self) -> None:
        slopes, known = self.effects[:-1], 1 - (self.posterior / self.prior)[:-1]
        variance = slopes @ slopes / max(known.sum(), _LEAST_VARIANCE)
        self.prior = np.r_[np.full(len(slopes), variance + _LEAST_VARIANCE), self.prior[-1]]

    def moments(self, inputs: Array) -> tuple[Array, Array]:
        """The mean and the variance of what it adds to other rows' logits."""
        design = self._design(inputs)
        return design @ self.effects, design**2 @ self.posterior

    def _design(self, inputs: Array) -> Array:
        centred = inputs - self.centre
        return np.c_[centred if self.axes is None else centred @ self.axes, np.ones(len(inputs))]


class Random(Term):
    """For each level of a grouping, slopes on any inputs and an intercept, perhaps `correlated`.

    A last level stands for all that have no rows, and so keeps the prior.
    """

    def __init__(
        self, levels: Indices, inputs: Array, unit: float, correlated: bool = False
    ) -> None:
        self.correlated = correlated
        self.levels, self.width = np.unique(levels[levels >= 0]), inputs.shape[1] + 1
        self.design = self.design_of(levels, inputs)
        self.values = self.design.data.reshape(-1, self.width)
        self.values[levels < 0] = 0  # rows of unknown levels have nothing in common
        self.effects = np.zeros(self.design.shape[1])
        self._believe(unit**2 / 2 * np.diag(np.r_[np.full(self.width - 1, 1 / self.width), 1]))
        self.posterior = np.tile(self.prior, (len(self.levels) + 1, 1, 1))

    def pull(self, effects: Array) -> Array:
        return (effects.reshape(-1, self.width) @ self.precision).ravel()

    def solve(self, gradient: Array) -> Array:
        return np.einsum("lij,lj->li", self.posterior, gradient.reshape(-1, self.width)).ravel()

    def weigh(self, precisions: Array) -> Array:
        squares = self.transposed @ (precisions[:, None] * self.values)
        each = squares.reshape(self.posterior.shape) + self.precision
        self.posterior = np.linalg.inv(each) if self.width > 1 else 1 / each
        return self._variances(self.design)

    def learn(self, total: float | None = None) -> None:
        """In whitened coordinates. The `total` of intercepts' posterior variances may be given.

        Few levels cannot tell many covariances, so for each effect one more level is imagined,
        whose slopes are independent and of one size. That size is learned, and so is not biased.
        """
        root, eye = np.linalg.cholesky(self.prior), np.eye(self.width)
        whiten = np.linalg.inv(root)
        effects = self.effects.reshape(-1, self.width) @ whiten.T
        posterior = self.posterior.sum(0) if total is None else total * eye
        known = len(effects) * eye - whiten @ posterior @ whiten.T
        squares, usual = effects.T @ effects, np.empty(self.width)
        for kind in filter(len, np.split(np.arange(self.width), [-1])):  # slopes, and intercept
            growth = squares[kind, kind].sum() / max(known[kind, kind].sum(), _LEAST_VARIANCE)
            usual[kind] = growth / self.precision[kind, kind].mean()
        squares += self.width * (whiten * usual) @ whiten.T
        if not self.correlated:
            squares, known = squares * eye, known * eye
        sizes, axes = np.linalg.eigh(known + self.width * eye)
        factor = root @ (axes * sizes**-0.5) @ axes.T
        self._believe(factor @ squares @ factor.T)

    def moments(self, levels: Indices, inputs: Array) -> tuple[Array, Array]:
        """The mean and the variance of what it adds to other rows' logits."""
        design = self.design_of(levels, inputs)
        return design @ self.effects, self._variances(design)

    def design_of(self, levels: Indices, inputs: Array) -> sparse.csr_matrix:
        """The design of any rows."""
        values = np.c_[inputs, np.ones(len(inputs))]
        return blocks(values, places(self.levels, levels), len(self.levels) + 1)

    def _believe(self, prior: Array) -> None:
        self.prior = prior + _LEAST_VARIANCE * (1 + prior.trace()) * np.eye(self.width)
        self.precision = np.linalg.inv(self.prior)

    def _variances(self, design: sparse.csr_matrix) -> Array:
        values = design.data.reshape(-1, self.width)
        return np.einsum("ni,ni->n", design @ self.posterior.reshape(-1, self.width), values)


def blocks(values: Array, numbers: Indices, count: int) -> sparse.csr_matrix:
    """With `count` blocks of columns. Each row's values lie in the block of its number."""
    rows, width = values.shape
    columns = numbers[:, None] * width + np.arange(width)
    parts = values.ravel(), columns.ravel(), width * np.arange(rows + 1)
    return sparse.csr_matrix(parts, (rows, count * width))
