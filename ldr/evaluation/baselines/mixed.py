"""A linear mixed model, `label ~ inputs + (1 + inputs | task) + (1 | group)`, for any likelihood.

It is fitted by variational Bayes, and shares none of the model's own inference.
"""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from ldr.evaluation.baselines.effects import Fixed, Random, Term
from ldr.evaluation.baselines.formulas import Formulas
from ldr.evaluation.baselines.rows import FITTING_CELLS, Array, Rows
from ldr.evaluation.baselines.screening import sloped_inputs
from ldr.ragged.tasks import Indices

_MOST_ROUNDS, _SETTLED = 30, 5e-4
_GRADIENT_STEPS, _HALVINGS = 12, 30
_NUISANCE_ROWS = 1 << 13
_FEWEST_TASKS = 100  # in a sample, or the fixed slopes would be those of a few tasks


def mixed_model(
    formulas: Formulas, train: Rows, test: Rows, correlated: bool, rounds: int = _MOST_ROUNDS
) -> Array:
    """The test rows' log losses and predictions [2, rows]. The `train` rows are in a random order.

    A large table learns its fixed slopes on a sample of tasks, and all else on every row.
    """
    if (usual := train.weights.mean()) < 1:  # so light a table would tell nothing of the variances
        extras = {**train.tasks.extras, "weight": train.tasks.extras["weight"] / usual}
        train = replace(train, tasks=replace(train.tasks, extras=extras))
    outputs, sloped = formulas.likelihood.outputs, sloped_inputs(formulas, train)
    sample = train.whole_tasks(FITTING_CELLS // outputs, FITTING_CELLS // outputs, _FEWEST_TASKS)
    base, every = formulas.base(train), np.arange(train.width)
    model = _fit(
        formulas, sample, np.tile(base, (len(sample), 1)), every, sloped, correlated, rounds
    )
    logits, variance = test.in_parts(model.fixed_moments, axis=1)
    if len(sample) < len(train):
        offset = base + train.in_parts(model.fixed_moments, axis=1)[0]
        model = _fit(formulas, train, offset, every[:0], sloped, correlated, rounds)
        logits = logits + model.fixed_moments(test)[0]
    random = test.in_parts(model.random_moments, axis=1)
    found = test, base + logits + random[0], model.nuisance, variance + random[1]
    return np.stack([formulas.losses(*found), formulas.predictions(*found)])


class _Logit:
    """The terms that add up to one of the rows' logits."""

    def __init__(self, fixed: Fixed, random: list[Random], rows: int) -> None:
        self.fixed, self.random = fixed, random
        self.terms: list[Term] = [*random, fixed]
        self.ends = np.cumsum([len(term.effects) for term in self.terms])
        self.cavities = np.zeros((len(self.terms), rows))
        """The variance of each term's share of a row's logit, were that row left out."""

    def weigh(self, curvature: Array) -> Array:
        """The logits' variances, by belief propagation: to one term, the others are more noise."""
        for term, cavity in zip(self.terms, self.cavities, strict=True):
            precisions = curvature / (1 + curvature * (self.cavities.sum(0) - cavity))
            variance = term.weigh(precisions)
            cavity[:] = variance / np.maximum(1 - precisions * variance, 1e-9)
        total = self.cavities.sum(0)
        return total / (1 + curvature * total)

    def newton(self, residual: Array, curvature: Array) -> list[Array]:
        """The step of all the terms at once, as crossed ones trade off against each other."""
        gradient = self._gradient(residual, [term.effects for term in self.terms])
        return self._solve(gradient, curvature)

    def learn(self, curvature: Array) -> None:
        """Update the priors.

        Belief propagation takes rows for independent, so it is too sure of a grouping that the
        tasks are nested in. A probe of the whole Hessian finds each further grouping's variances.
        """
        totals: list[float | None] = [None]
        for number, term in enumerate(self.random[1:], 1):
            probe = [np.zeros_like(other.effects) for other in self.terms]
            probe[number][:] = (-1) ** np.random.default_rng(0).permutation(len(term.effects))
            solved = self._solve(np.concatenate(probe), curvature)
            totals.append(float(probe[number] @ solved[number]))
        for term, total in zip(self.random, totals, strict=True):
            term.learn(total)
        self.fixed.learn()

    def logits(self, effects: list[Array]) -> Array:
        """Those that these effects add."""
        return np.sum([x.design @ own for x, own in zip(self.terms, effects, strict=True)], 0)

    def _solve(self, gradient: Array, curvature: Array) -> list[Array]:
        def hessian(vector: Array) -> Array:
            steps = np.split(vector, self.ends[:-1])
            return -self._gradient(-curvature * self.logits(steps), steps)

        def solve(vector: Array) -> Array:
            parts = zip(self.terms, np.split(vector, self.ends[:-1]), strict=True)
            return np.concatenate([term.solve(part) for term, part in parts])

        shape = len(gradient), len(gradient)
        matrix, inverse = (LinearOperator(shape, x, dtype=float) for x in (hessian, solve))
        step = cg(matrix, gradient, rtol=1e-2, maxiter=_GRADIENT_STEPS, M=inverse)[0]
        return np.split(step, self.ends[:-1])

    def _gradient(self, residual: Array, effects: list[Array]) -> Array:
        pairs = zip(self.terms, effects, strict=True)
        return np.concatenate([term.transposed @ residual - term.pull(own) for term, own in pairs])


@dataclass(frozen=True)
class _Model:
    """Its moments are the means and the variances [2, rows, outputs] of parts of the logits."""

    logits: list[_Logit]
    fixed: Indices
    sloped: Indices
    """The inputs with fixed slopes, and with random ones."""
    nuisance: Array

    def fixed_moments(self, rows: Rows) -> Array:
        inputs = rows.columns(self.fixed)
        return np.stack([logit.fixed.moments(inputs) for logit in self.logits], -1)

    def random_moments(self, rows: Rows) -> Array:
        groupings = _groupings(rows, self.sloped)
        each = [
            [term.moments(*given) for term, given in zip(logit.random, groupings, strict=True)]
            for logit in self.logits
        ]
        return np.moveaxis(np.sum(each, 1), 0, -1)


def _groupings(rows: Rows, sloped: Indices) -> list[tuple[Indices, Array]]:
    """The levels of each, and the inputs on which they have slopes."""
    further = [(levels, np.zeros((len(rows), 0))) for levels in rows.groups]
    return [(rows.owners, rows.columns(sloped)), *further]


def _fit(
    formulas: Formulas,
    rows: Rows,
    z: Array,
    fixed: Indices,
    sloped: Indices,
    correlated: bool,
    rounds: int,
) -> _Model:
    """From the offsets z. Each round updates the posterior, and then the priors and nuisance."""
    unit = formulas.unit(rows)
    shared = Fixed(rows.columns(fixed), unit)
    random = [Random(*given, unit, correlated) for given in _groupings(rows, sloped)]
    logits = [_Logit(copy(shared), [*map(copy, random)], len(rows)) for _ in z.T]
    some, variance = slice(_NUISANCE_ROWS), np.zeros_like(z)
    nuisance = formulas.nuisance(rows[some], z[some])
    for _ in range(rounds):
        residual, curvature = formulas.slopes(rows, z, nuisance, variance)
        weighed = np.column_stack([x.weigh(w) for x, w in zip(logits, curvature.T, strict=True)])
        steps = [x.newton(r, w) for x, r, w in zip(logits, residual.T, curvature.T, strict=True)]
        move = np.column_stack([x.logits(own) for x, own in zip(logits, steps, strict=True)])
        length, rise = 1.0, _slope(logits, steps, 0.0, residual * move)
        for _ in range(_HALVINGS):  # for as long as the step goes far past the top
            ahead = formulas.slopes(rows, z + length * move, nuisance, variance)[0]
            if _slope(logits, steps, length, ahead * move) >= -rise / 2:
                break
            length /= 2
        for logit, own in zip(logits, steps, strict=True):
            for term, step in zip(logit.terms, own, strict=True):
                term.effects = term.effects + length * step
        change = np.mean(curvature * (move**2 + np.abs(weighed - variance)))
        z, variance = z + length * move, weighed
        if change < _SETTLED:
            break
        earlier = nuisance
        nuisance = formulas.nuisance(rows[some], z[some], variance[some], earlier)
        if np.allclose(nuisance, earlier, atol=1):  # under far too much noise, the priors collapse
            for logit, bend in zip(logits, curvature.T, strict=True):
                logit.learn(bend)
    return _Model(logits, fixed, sloped, nuisance)


def _slope(logits: list[_Logit], steps: list[list[Array]], length: float, rises: Array) -> float:
    """Of the log posterior along the steps, at a length where the rows' likelihoods have these."""
    pairs = (
        x
        for logit, own in zip(logits, steps, strict=True)
        for x in zip(logit.terms, own, strict=True)
    )
    return rises.sum() - sum(step @ term.pull(term.effects + length * step) for term, step in pairs)
