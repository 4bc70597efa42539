"""The baselines that cross-validation tunes. Each holds only its settings."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from ldr.evaluation.baselines.effects import blocks
from ldr.evaluation.baselines.fitters import Fitter
from ldr.evaluation.baselines.rows import FITTING_CELLS, Array, Rows
from ldr.evaluation.baselines.tree_inputs import TreeInputs, tree_inputs
from ldr.ragged.tasks import Indices


@dataclass(frozen=True)
class Option:
    """The same answer for every row. The other options change how it is found."""

    def answers(self, fitter: Fitter, train: Rows, test: Rows) -> Array:
        """For the `test` rows, from a fit to the `train` rows."""
        return fitter.constant(train, test)


@dataclass(frozen=True)
class Linear(Option):
    """Its weights have the prior N(0, 1), so the inputs' scale sets their penalty."""

    scale: float = 0.2

    def answers(self, fitter: Fitter, train: Rows, test: Rows) -> Array:
        return fitter.linear(lambda some: self.scale * some.inputs, train, test)


@dataclass(frozen=True)
class Trees(Option):
    """Boosted trees that see only the inputs."""

    leaves: int
    seed: int

    def answers(self, fitter: Fitter, train: Rows, test: Rows) -> Array:
        inputs = TreeInputs(train.inputs, lambda some: some.inputs)
        return fitter.trees(inputs.binned(), self.leaves, self.seed, train, test)


@dataclass(frozen=True)
class GroupedTrees(Trees):
    """They see the further groupings too, and perhaps the `task`."""

    task: bool
    categories: bool

    def answers(self, fitter: Fitter, train: Rows, test: Rows) -> Array:
        inputs = tree_inputs(fitter.formulas, train, self.task, self.categories)
        return fitter.trees(inputs.binned(), self.leaves, self.seed, train, test)


@dataclass(frozen=True)
class Separate(Option):
    """A linear model for each task. Many are fitted as one, with a block of columns for each."""

    intercept: float = 1.0
    slope: float = 0.2

    def answers(self, fitter: Fitter, train: Rows, test: Rows) -> Array:
        answers = super().answers(fitter, train, test)
        sizes = np.bincount(train.owners, minlength=len(train.tasks))
        groups = (sizes.cumsum() - sizes) // train.affordable(FITTING_CELLS // 8)
        groups[sizes == 0] = -1
        for group in np.setdiff1d(groups[test.owners], [-1]):
            own = train[groups[train.owners] == group][: train.affordable(FITTING_CELLS)]
            asked = groups[test.owners] == group
            encode = partial(self._blocks, np.flatnonzero(groups == group))
            answers[asked] = fitter.linear(encode, own, test[asked])
        return answers

    def _blocks(self, tasks: Indices, rows: Rows) -> sparse.csr_matrix:
        inputs = rows.inputs
        inputs *= np.repeat([self.slope, self.intercept], [rows.width, 1])
        return blocks(inputs, np.searchsorted(tasks, rows.owners), len(tasks))
