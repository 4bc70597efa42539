"""The searches that tune each baseline, and the samples of training rows that they can afford."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ldr.evaluation.baselines.fitters import fitter
from ldr.evaluation.baselines.last_value import History
from ldr.evaluation.baselines.mixed import mixed_model
from ldr.evaluation.baselines.options import GroupedTrees, Linear, Option, Separate, Trees
from ldr.evaluation.baselines.rows import FITTING_CELLS, TUNING_CELLS, Array, Rows
from ldr.evaluation.baselines.screening import sloped_inputs
from ldr.evaluation.baselines.search import Search, Tried
from ldr.evaluation.baselines.tree_inputs import WIDEST, has_categories
from ldr.likelihoods.base import Likelihood

FEWEST_PAIRS = 5
"""That `last_value` can learn from."""

_LEAVES, _ROWS_FOR_LARGE_TREES, _MOST_OUTPUTS_FOR_TREES = (4, 31), 4000, 10
_MOST_CLASS_CELLS = 1 << 28
_ENOUGH_HELD_OUT = 2000
_SPREADS = 3.0, 1.0, 100.0
_TASKS_AN_EFFECT, _TRIAL_ROUNDS = 3, 12


class Setting(NamedTuple):
    """What is kept of a search."""

    option: Option
    nuisance: Array
    """Less that of the base rate, so that it holds however the labels are scaled."""


class Training:
    """The training rows in a random order. A search gives `None` if it has no such baseline."""

    def __init__(self, rows: Rows, likelihood: Likelihood, classes: bool, seed: int) -> None:
        count = len(rows.tasks) if classes else 0
        self.rows = rows = rows[np.random.default_rng(seed).permutation(len(rows))]
        self.fitter, self.classes, self.seed = fitter(likelihood, count), classes, seed
        self.outputs = count or likelihood.outputs
        self.some = rows[: rows.affordable(TUNING_CELLS // self.outputs)]

    @property
    def affordable(self) -> bool:
        """Whether any baseline is."""
        cells = len(self.rows_for(Linear())) * self.rows.width * self.outputs
        return cells <= _MOST_CLASS_CELLS

    def rows_for(self, option: Option) -> Rows:
        """As many as its final fit can afford."""
        if not isinstance(option, Linear | Trees):
            return self.rows
        # Trees take no more than the `WIDEST` inputs.
        least = FITTING_CELLS // WIDEST if isinstance(option, Trees) else 0
        return self.rows[: max(self.rows.affordable(FITTING_CELLS), least)]

    def nuisance(self, setting: Setting) -> Array:
        """The setting's, for the labels as these rows encode them."""
        own = setting.nuisance
        same = len(own) == len(self._usual)  # unless the tuning's rows had other levels
        return self._usual + (own if same else own.sum() / max(len(own), 1))

    def base_rate(self) -> Setting:
        """It has only a nuisance to tune."""
        return self._kept(self._by_rows.tried(Option()))

    def pooled(self) -> Setting | None:
        """The better of a linear model and trees. Classes cannot be pooled."""
        if self.classes:
            return None
        found = [self._by_rows.climbed(Linear(), "scale")]
        if self.rows.width <= WIDEST and self.outputs <= _MOST_OUTPUTS_FOR_TREES:
            found.append(self._by_rows.best(*(Trees(x, self.seed) for x in _LEAVES)))
        return self._kept(*found)

    def separate(self) -> Setting:
        """One linear model of the classes has weights for each."""
        if self.classes:
            return self._kept(self._by_rows.climbed(Linear(), "scale"))
        return self._kept(self._within_tasks.climbed(Separate(), "intercept", "slope"))

    def trees(self) -> Setting | None:
        """Their size, and then whether categories add to the target encodings."""
        if self.classes or self.outputs > _MOST_OUTPUTS_FOR_TREES:
            return None
        search = self._within_tasks.until(_ENOUGH_HELD_OUT)
        best = self._grouped_trees(search, task=True)
        if not has_categories(search.rows):
            return self._kept(best)
        assert isinstance(best.option, GroupedTrees)
        return self._kept(best, search.tried(replace(best.option, categories=True)))

    def for_new_tasks(self, settings: dict[str, Setting]) -> dict[str, Setting]:
        """With folds of whole tasks, so that the noise includes the spread between tasks."""
        search = Search.by_tasks(self.fitter, self.some, self.seed).until(_ENOUGH_HELD_OUT)
        found = {name: settings[name] for name in ("base_rate", "pooled")}
        if self._usual.size:
            found = {name: self._kept(search.tried(x.option)) for name, x in found.items()}
        if "trees" in settings:
            found["trees"] = self._kept(self._grouped_trees(search, task=False))
        return found

    def correlated(self) -> bool:
        """Whether a task's effects in `mixed` should be. Two folds and brief fits can tell."""
        formulas, rows = self.fitter.formulas, self._within_tasks.rows
        if self.classes or not (slopes := len(sloped_inputs(formulas, rows))):
            return False
        if len(np.unique(rows.owners)) < _TASKS_AN_EFFECT * (slopes + 1):
            return False
        splits = self._within_tasks.until(_ENOUGH_HELD_OUT // 2).splits()[:2]

        def loss(correlated: bool) -> float:
            return sum(
                held.weights @ mixed_model(formulas, own, held, correlated, _TRIAL_ROUNDS)[0]
                for own, held in splits
            )

        return min(False, True, key=loss)

    def spread(self) -> float:
        """The best for `last_value`, on the pairs of a training row and the label before it."""
        rows = self._within_tasks.rows

        def loss(spread: float) -> float:
            pairs = History(self.fitter.formulas, rows, spread).before(rows)[1]
            if np.count_nonzero(pairs.weights) < FEWEST_PAIRS:
                return 0.0
            return Search.by_rows(self.fitter, pairs, self.seed).tried(Linear(spread)).loss

        return _SPREADS[0] if self.classes or rows.times is None else min(_SPREADS, key=loss)

    @cached_property
    def _by_rows(self) -> Search:
        return Search.by_rows(self.fitter, self.some, self.seed)

    @cached_property
    def _within_tasks(self) -> Search:
        """What suits a task depends on its size, so this sample cuts none short."""
        rows = self.rows.whole_tasks(TUNING_CELLS, FITTING_CELLS // 2)
        return Search.by_rows(self.fitter, rows, self.seed)

    @cached_property
    def _usual(self) -> Array:
        """The base rate's nuisance."""
        return self.fitter.nuisance(self.some, self.fitter.constant(self.some, self.some))

    def _grouped_trees(self, search: Search, task: bool) -> Tried:
        sizes = _LEAVES if len(search.rows) >= _ROWS_FOR_LARGE_TREES else _LEAVES[:1]
        return search.best(*(GroupedTrees(x, self.seed, task, categories=False) for x in sizes))

    def _kept(self, *found: Tried) -> Setting:
        option, _, nuisance = min(found, key=lambda tried: tried.loss)
        return Setting(option, nuisance - self._usual)
