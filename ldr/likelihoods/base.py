"""What every likelihood provides, with defaults that suit any numeric label."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ldr.errors import LDRError, listing
from ldr.likelihoods import calibration, metrics
from ldr.likelihoods.extras import NO_EXTRAS, Extras
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.quadrature import log_integral

if TYPE_CHECKING:
    import pandas as pd

    from ldr.likelihoods.labels import Labels

Weights = dict[str, Tensor]
"""Named shared weights with one leading axis, over chains in training and over draws afterwards.

    ldr.*                                    the encoder's
    head.mean [c, a], head.factor [c, a, a]  theta ~ N(mean, factor factor')
    noise [c], deviation [c], ...            the likelihood's and the sharing's, if they have any

Where a task has a head for each class, `head.mean` is [c, classes, a].
"""


class Targets(NamedTuple):
    """What is known of each row besides its inputs. The tensors broadcast to one shape."""

    value: Tensor
    weight: Tensor
    """Multiplies the row's log likelihood, and is zero for padding. Its dtype is the solver's."""
    extras: tuple[Tensor, ...] = ()
    """Any further numbers that the likelihood needs, such as an exposure or a cut point."""


class Positive(NamedTuple):
    """The prior of a positive parameter: floor + median exp(spread N(0, 1))."""

    median: float | tuple[float, ...]
    """A tuple makes the parameter a vector."""
    spread: float
    floor: float = 0.0


@dataclass(frozen=True)
class Likelihood(ABC):
    """log p(y | z) = weight f(z) + constant, where f is concave in a head's output, the logit z.

    Its fields say how labels are encoded. They are saved with a model, and each has a default.
    """

    name: ClassVar[str]
    takes: ClassVar[str | None] = None
    """The key of `data` that names what it needs beside a label: trials, exposure or event."""
    task_noise: ClassVar[bool] = False
    """Whether each task has a noise level, which is inferred with its head."""
    quadratic: ClassVar[bool] = False
    """Whether f is quadratic, so that one Newton step is exact."""
    solver_steps: ClassVar[int] = 3
    """Enough steps from the prior for a nearly converged gradient: the setting's default."""
    training_steps: ClassVar[int] = 1300
    """The default of `max_steps`. Heads that need no quadrature afford more."""
    affordable_steps: ClassVar[int] = 0
    """How far that default may grow with the batches in a pass."""
    trust_radius: ClassVar[float] = math.inf
    """About the most that a Newton step should move a logit, if the curvature has no bound."""
    guesses: ClassVar[bool] = False
    """Whether the solvers start from `guess`, as the prior can be many Newton steps away."""
    binary: ClassVar[bool] = False
    """Whether it predicts the probability of one of two labels."""
    discrete: ClassVar[bool] = False
    """Whether a label has a probability, which is at most one, and not a density."""
    ordered: ClassVar[bool] = True
    """Whether its labels are more or less of something, and not only different."""
    scores_cdf: ClassVar[bool] = False
    """Whether its scores and calibration need `cdf` at each label."""
    logit_name: ClassVar[str] = "log odds"
    """What z is, once it is multiplied by `logit_scale`."""
    ratio_name: ClassVar[str | None] = "odds ratio"
    """What the exponential of a change in that is called, if it is a logarithm."""
    metric: ClassVar[str] = "rmse"
    """The score that is compared with the baselines', beside the log loss."""
    pseudo_labels: ClassVar[tuple[float, ...]] = ()
    """Added to a sample, so that a base rate or a baseline can be fitted to any."""
    without_signal: ClassVar[dict[str, float]] = {}
    """The `parameters` under which the inputs explain nothing of the labels."""
    saved_as: ClassVar[tuple[str, str] | None] = None
    """Its names in a model's file and in a fingerprint, where a release gave it other ones."""

    @property
    def parameters(self) -> dict[str, Positive]:
        """Those that all tasks share. They are learned, and stand among the `Weights`."""
        return {}

    @property
    def outputs(self) -> int:
        """The heads of one task. Along any axis of tasks, those of a task lie side by side."""
        return 1

    @property
    def base_logits(self) -> np.ndarray:
        """What each of a task's heads adds to the `base_logit`. For one head it has no axis."""
        return np.zeros(())

    @property
    def intercept_spread(self) -> float:
        """About how far tasks' intercepts lie apart, in logits."""
        return 1.0

    # Reading labels

    @classmethod
    def fit(cls, labels: Labels) -> Self:
        """The encoding of the training labels."""
        cls().numbers(labels)
        labels.require_variety()
        return cls()

    def including(self, labels: Labels, anew: pd.Index) -> Self:
        """The encoding that also covers the tasks `anew`, whose rows are among these labels."""
        return self

    @property
    def has_task_units(self) -> bool:
        """Whether it has any `task_extras`."""
        return False

    def task_extras(self, tasks: pd.Index) -> Extras:
        """What it keeps for each of these tasks, as extras of their rows."""
        return NO_EXTRAS

    def numbers(self, labels: Labels) -> np.ndarray:
        """The labels in their own units. A bad one is refused by its row."""
        table, column = labels.table, labels.column
        if labels.words.mean() > 0.5 and len(values := table.distinct(column)) > 2:
            raise LDRError(
                f"{labels.location}: likelihood={self.name} needs numbers, but the labels are "
                f"{listing(values)}. For classes use likelihood=categorical, and for ordered "
                "levels likelihood=ordinal with data.levels."
            )
        problem = "is not a number, as a label here must be. Classes need likelihood=categorical."
        numbers = table.finite_numbers(column, problem)
        if not (valid := self.supports(torch.tensor(numbers), labels.extras).numpy()).all():
            table.refuse(column, ~valid, f"is not {self.support}, as likelihood={self.name} needs.")
        return numbers

    def encode(self, labels: Labels) -> Tensor:
        """The labels as the formulas take them."""
        return self.standardise(torch.tensor(self.numbers(labels)), labels.extras)

    @property
    def support(self) -> str:
        """What a label can be, as a message words it."""
        return "a finite number"

    def supports(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        """Which of these labels can occur."""
        return labels.isfinite()

    def check(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> None:
        """Refuse a label that cannot occur, by its index. NaN is a missing label, and passes."""
        if (bad := (~labels.isnan() & ~self.supports(labels, extras)).nonzero()).numel():
            row = int(bad[0])
            raise LDRError(
                f"labels[{row}] is {labels[row]:g}, but with likelihood={self.name!r} a label is "
                f"{self.support}."
            )

    def standardise(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        """From the label's own units to those of the formulas."""
        return labels

    def observed(self, labels: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        """From encoded labels to the units of a prediction."""
        return labels

    @property
    def logit_scale(self) -> float:
        """One logit, in the units that `logit_name` names."""
        return 1.0

    @property
    def logit_centre(self) -> float:
        """A logit of zero, in the same units."""
        return 0.0

    @property
    def rising(self) -> str:
        """What rises with z, as a report words it."""
        return self.prediction

    def contrasts(self) -> dict[str, np.ndarray]:
        """By name, the combinations of a task's logits that have a meaning. One has no name."""
        return {"": np.ones(1)}

    def base_rate(self, labels: np.ndarray, extras: Extras = NO_EXTRAS) -> float:
        """The weighted mean of these encoded labels and the `pseudo_labels`."""
        weight = np.broadcast_to(np.asarray(extras.get("weight", 1.0)), labels.shape)
        total = np.sum(weight * labels) + sum(self.pseudo_labels)
        return float(total / (weight.sum() + len(self.pseudo_labels)))

    def base_logit(self, labels: np.ndarray, extras: Extras = NO_EXTRAS) -> float:
        """The one logit that fits these encoded labels best: zero, if the encoding centres them."""
        return 0.0

    @abstractmethod
    def describe(self, labels: np.ndarray) -> str:
        """A phrase for the summary of a run, from its encoded training labels."""

    @property
    def prediction(self) -> str:
        """What a prediction is."""
        return "the label's mean"

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of what is said about a row: four numbers, and any `probabilities`."""
        return "prediction", "std", "lower", "upper"

    def named(self, column: str, values: np.ndarray) -> np.ndarray:
        """The values of one of the `columns`, as a user is shown them."""
        return values

    def to_json(self) -> dict[str, Any]:
        """Its entry in a saved model."""
        return {"kind": self.saved_as[0] if self.saved_as else self.name, **asdict(self)}

    def fingerprint(self) -> str:
        """Its part of the text by which a checkpoint recognises its data."""
        own = type(self).__name__
        return repr(self).replace(own, self.saved_as[1] if self.saved_as else own, 1)

    # The formulas ignore a row's weight, which the solvers apply. The CPU kernels compile all but
    # `targets`, so they read no field, keep to what `kernels.cpu.vector.Vector` can do, and never
    # work in place.

    @abstractmethod
    def targets(
        self, labels: Tensor, mask: Tensor, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Targets, Tensor]:
        """Each row's targets and constant. What depends on the `weights` gains their leading axis.

        The constant makes the density that of the label in its own units. The `mask` is each row's
        weight. Padding has a label and a mask of zero, and its formulas must still be finite.
        """

    @abstractmethod
    def log_prob(self, z: Tensor, targets: Targets) -> Tensor:
        """f(z)."""

    @abstractmethod
    def residual(self, z: Tensor, targets: Targets) -> Tensor:
        """r = f'(z)."""

    @abstractmethod
    def curvature(self, z: Tensor, targets: Targets) -> Tensor:
        """W = -f''(z)."""

    @abstractmethod
    def curvature_slope(self, z: Tensor, targets: Targets) -> Tensor:
        """dW/dz."""

    def plug_in(self, z: Tensor, variance: Tensor) -> Tensor:
        """A point at which r is near its average over N(z, variance). Only speed depends on it."""
        return z

    def guess(self, z: Tensor, targets: Targets) -> Tensor:
        """The logit that the row's label suggests, given the prior's z, if it `guesses`."""
        return z

    # Predicting

    @abstractmethod
    def moments(
        self, logits: NormalMixture, weights: Weights, extras: Extras = NO_EXTRAS
    ) -> tuple[Tensor, Tensor]:
        """Each row's prediction and its standard deviation, in the label's units."""

    @abstractmethod
    def quantiles(
        self,
        logits: NormalMixture,
        weights: Weights,
        levels: tuple[float, ...],
        extras: Extras = NO_EXTRAS,
    ) -> Tensor:
        """[levels, rows]: the quantiles of what is predicted, in the label's units."""

    def probabilities(self, logits: NormalMixture, weights: Weights) -> Tensor:
        """[levels, rows]: the chance of each of the label's levels, of which numbers have none."""
        return logits.mean[:0]

    def cdf(
        self, logits: NormalMixture, weights: Weights, labels: Tensor, extras: Extras = NO_EXTRAS
    ) -> Tensor:
        """The chance of a label below each of these encoded ones, if it `scores_cdf`."""
        raise NotImplementedError

    def log_density(
        self, logits: NormalMixture, weights: Weights, labels: Tensor, extras: Extras = NO_EXTRAS
    ) -> Tensor:
        """[draws, rows]: the log probability or density of each encoded label under each draw."""
        targets, constant = self.targets(labels, torch.ones_like(labels), weights, extras)

        def weighted(formula: Any) -> Any:
            return lambda z: targets.weight * formula(z, targets)

        formulas = map(weighted, (self.log_prob, self.residual, self.curvature))
        start = self.guess(logits.mean, targets)
        return log_integral(logits.mean, logits.variance, start, *formulas) + constant

    # Simulating

    @abstractmethod
    def sample(self, z: Tensor, weights: Weights, generator: torch.Generator) -> Tensor:
        """An encoded label for each of the logits [draws, rows]."""

    def dispersion(self, weights: Weights) -> Tensor | float:
        """[draws, 1]: what divides the log likelihood, as in a generalised linear model."""
        return 1.0

    def information(self, z: Tensor, weights: Weights) -> Tensor:
        """The Fisher information about logits [draws, rows], as the curvature at simulated labels.

        Under a canonical link the curvature ignores the label, and this is exact.
        """
        labels = self.sample(z, weights, torch.Generator().manual_seed(0))
        information = torch.empty_like(z)
        for draw, own in enumerate(labels):
            parameters = {name: weights[name][draw, None] for name in self.parameters}
            targets, _ = self.targets(own, torch.ones_like(own), parameters)
            information[draw, None] = targets.weight * self.curvature(z[draw, None], targets)
        return information

    def flipped(self, labels: Tensor) -> Tensor | None:
        """Encoded labels as they would be if recorded the wrong way round, where that can be."""
        return None

    def shortage(self, rows: float, base_logit: float) -> str | None:
        """Why so many labels at this base rate say too little for a forecast, if they do."""
        return None

    # Scoring. The `rows` have a `task`, an `observed` `label`, the `columns`, and any extras.

    def scores(self, rows: pd.DataFrame) -> metrics.Scores:
        """The scores besides the log loss."""
        return metrics.of_numbers(rows)

    def misfit(self, rows: pd.DataFrame) -> str | None:
        """A warning, if these rows show that the likelihood does not suit their labels."""
        return None

    def calibration(self, rows: pd.DataFrame) -> calibration.Curve:
        """What was predicted, against what was observed."""
        return calibration.of_means(rows)


class WithScikitLearn(Likelihood):
    """One whose baselines are scikit-learn's models. Those of others are fitted by its formulas."""

    @abstractmethod
    def linear_baseline(self) -> Any:
        """A model whose weights have about the prior N(0, 1)."""

    @abstractmethod
    def tree_baseline(self) -> Any:
        """One of the histogram gradient boosting models."""

    @abstractmethod
    def baseline_losses(
        self, labels: np.ndarray, means: np.ndarray, rmse: float, extras: Extras = NO_EXTRAS
    ) -> np.ndarray:
        """The log losses of a baseline that predicts encoded means, with this held-out error."""


def by_row(parameter: Tensor, rows: Tensor) -> Tensor:
    """A parameter [c] in float64, with axes that broadcast against the `rows`."""
    return parameter.double().view(-1, *[1] * rows.ndim)
