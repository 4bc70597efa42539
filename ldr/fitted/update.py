"""Solving the heads of the tasks that `adapt` is given."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ldr.fitted.final_pass import Solved, solve
from ldr.fitted.state import ModelState
from ldr.fitted.submission import Mask, Submission
from ldr.inference.gaussians import Heads
from ldr.progress import Progress
from ldr.ragged.tasks import Indices, Tasks


@dataclass(frozen=True)
class Update:
    """An `updated` task's earlier head is its prior. Every other task has the learned prior."""

    model: ModelState
    """As it was before."""
    given: Submission
    samples: Tasks
    """What the heads are fitted to."""
    progress: Progress | None = None

    @cached_property
    def updated(self) -> Mask:
        """Marks those tasks."""
        return self.given.having("updated")

    @cached_property
    def solved(self) -> Solved:
        """Each task's head, and the evidence of its rows under its prior."""
        if not (updated := self.updated).any():
            return self._from_the_learned_prior(~updated, self.progress)
        predictor, samples = self.model.predictor, self.samples.only(updated)
        solved = solve(predictor.network, predictor.weights, samples, self.earlier, self.progress)
        if not updated.all():
            others = self._from_the_learned_prior(~updated, self.progress)
            solved.packed.numpy()[~updated] = others.packed.numpy()[~updated]
            solved.evidence[~updated] = others.evidence[~updated]
        return solved

    @cached_property
    def evidence_alone(self) -> NDArray[np.float64]:
        """[tasks, draws]: the evidence of each task's rows under the learned prior."""
        if not self.updated.any():
            return self.solved.evidence
        alone = self._from_the_learned_prior(self.updated).evidence
        return np.where(self.updated[:, None], alone, self.solved.evidence)

    def earlier(self, group: Indices) -> Heads:
        """The heads that these of the `updated` tasks had."""
        return self.model.heads.select(self.given.numbers[group], self.model.device)

    def _from_the_learned_prior(self, chosen: Mask, progress: Progress | None = None) -> Solved:
        """As training solved its heads, with synthetic negatives for the absent classes."""
        predictor, negatives = self.model.predictor, self.model.negatives
        problem = predictor.network, predictor.weights, self.samples.only(chosen)
        if negatives and len((absent := negatives.without(self.given.numbers)).classes):
            return absent.solve_against(*problem)
        return solve(*problem, progress=progress)
