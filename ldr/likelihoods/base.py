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
from ldr.likelihoods import calibration
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.quadrature import log_integral

if TYPE_CHECKING:
    import pandas as pd

    from ldr.data.table import Table

Weights = dict[str, Tensor]
"""Named shared weights with one leading axis, over chains in training and over draws afterwards.

    ldr.*                                    the encoder's
    head.mean [c, a], head.factor [c, a, a]  theta ~ N(mean, factor factor')
    noise [c], deviation [c]                 the likelihood's and the sharing's, if they have any
"""


class Targets(NamedTuple):
    """What is known of each row besides its inputs. The tensors broadcast to one shape."""

    value: Tensor
    weight: Tensor
    """Multiplies the row's log likelihood, and is zero for padding. Its dtype is the solver's."""
    extras: tuple[Tensor, ...] = ()
    """Any further numbers that the likelihood needs, such as an exposure. They get no gradient."""


class LogNormal(NamedTuple):
    """The prior of a positive parameter: floor + median exp(spread N(0, 1))."""

    median: float
    spread: float
    floor: float = 0.0


@dataclass(frozen=True)
class Likelihood(ABC):
    """log p(y | z) = weight f(z) + constant, where f is concave in a head's output, the logit z.

    Its fields say how labels are encoded. They are saved with a model, and each has a default.
    """

    name: ClassVar[str]
    parameters: ClassVar[dict[str, LogNormal]] = {}
    """Those that all tasks share. They are learned, and stand among the `Weights`."""
    quadratic: ClassVar[bool] = False
    """Whether f is quadratic, so that one Newton step is exact."""
    solver_steps: ClassVar[int] = 3
    """Enough steps from the prior for a nearly converged gradient: the setting's default."""
    trust_radius: ClassVar[float] = math.inf
    """About the most that a Newton step should move a logit, if the curvature has no bound."""
    binary: ClassVar[bool] = False
    """Whether it predicts the probability of one of two labels."""
    support: ClassVar[str] = "a finite number"
    """What a label can be, as a message words it."""
    logit_name: ClassVar[str] = "logits"
    logit_unit: ClassVar[str] = ""
    """What the report calls z, and what it adds where z is divided by the root of `dispersion`."""
    metric: ClassVar[str] = "rmse"
    """The score that is compared with the baselines', beside the log loss."""
    pseudo_labels: ClassVar[tuple[float, ...]] = ()
    """Added to a sample, so that a base rate or a baseline can be fitted to any."""
    without_signal: ClassVar[dict[str, float]] = {}
    """The `parameters` under which the inputs explain nothing of the labels."""
    saved_as: ClassVar[tuple[str, str] | None] = None
    """Its names in a model's file and in a fingerprint, where a release gave it other ones."""

    # Reading labels

    @classmethod
    def fit(cls, table: Table, column: str, positive: str | None) -> Self:
        """The encoding of a column of training labels."""
        values, where = table.distinct(column), table.location(column)
        if positive is not None:
            raise LDRError(f"data.positive needs two-valued labels, not likelihood={cls.name}.")
        if table.numbers(column)[1].mean() > 0.5 and len(values) > 2:
            raise LDRError(
                f"{where}: a label must be numeric or two-valued, but this one has {len(values):,} "
                f"values: {listing(values)}. Recode it, or name another column with data.label."
            )
        cls().encode(table, column)  # which refuses any label outside the support
        if len(values) == 1:
            raise LDRError(
                f"{where}: every training label is {values[0]!r}; there is nothing to learn."
            )
        return cls()

    def encode(self, table: Table, column: str) -> np.ndarray:
        """The labels as the formulas take them. A bad one is refused by its row."""
        labels = table.finite_numbers(column, "is not a number, as a label here must be.")
        if not (valid := self.supports(torch.tensor(labels)).numpy()).all():
            table.refuse(column, ~valid, f"is not {self.support}, as likelihood={self.name} needs.")
        return self.standardise(labels)

    def supports(self, labels: Tensor) -> Tensor:
        """Which of these labels can occur."""
        return labels.isfinite()

    def check(self, labels: Tensor) -> None:
        """Refuse a label that cannot occur, by its index. NaN is a missing label, and passes."""
        if (bad := (~labels.isnan() & ~self.supports(labels)).nonzero()).numel():
            row = int(bad[0])
            raise LDRError(
                f"labels[{row}] is {labels[row]:g}, but with likelihood={self.name!r} a label is "
                f"{self.support}."
            )

    def standardise(self, labels: Any) -> Any:
        """From the label's own units to those of the formulas."""
        return labels

    def unstandardise(self, labels: Any) -> Any:
        """The inverse of `standardise`."""
        return labels

    def base_rate(self, labels: np.ndarray) -> float:
        """The mean of these encoded labels and the `pseudo_labels`."""
        total = labels.sum(dtype=np.float64) + sum(self.pseudo_labels)
        return float(total) / (len(labels) + len(self.pseudo_labels))

    @abstractmethod
    def base_logit(self, labels: np.ndarray) -> float:
        """The one logit that fits these encoded labels best."""

    @abstractmethod
    def describe(self, labels: np.ndarray) -> str:
        """A phrase for the summary of a run, from its encoded training labels."""

    @property
    def prediction(self) -> str:
        """What a prediction is."""
        return "the label's mean"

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
    def targets(self, labels: Tensor, mask: Tensor, weights: Weights) -> tuple[Targets, Tensor]:
        """Each row's targets and constant. What depends on the `weights` gains their leading axis.

        The constant makes the density that of the label in its own units. Padding has a `mask` of
        zero and a label that may be zero, and its targets and formulas must still be finite.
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

    # Predicting

    @abstractmethod
    def moments(self, logits: NormalMixture, weights: Weights) -> tuple[Tensor, Tensor]:
        """Each row's prediction and its standard deviation, in the label's units."""

    @abstractmethod
    def quantiles(
        self, logits: NormalMixture, weights: Weights, levels: tuple[float, ...]
    ) -> Tensor:
        """[levels, rows]: the quantiles of what is predicted, in the label's units."""

    def log_density(self, logits: NormalMixture, weights: Weights, labels: Tensor) -> Tensor:
        """[draws, rows]: the log probability or density of each encoded label under each draw."""
        targets, constant = self.targets(labels, torch.ones_like(labels), weights)

        def weighted(formula: Any) -> Any:
            return lambda z: targets.weight * formula(z, targets)

        formulas = map(weighted, (self.log_prob, self.residual, self.curvature))
        return log_integral(logits.mean, logits.variance, *formulas) + constant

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

    # Scoring. The `rows` have a `task`, a `label`, and its `prediction`, `std`, `lower`, `upper`.

    def scores(self, rows: pd.DataFrame) -> tuple[dict[str, Any], dict[str, pd.Series]]:
        """The scores besides the log loss: over all rows, and by task."""
        squares = (rows["label"] - rows["prediction"]) ** 2
        covered = rows["label"].between(rows["lower"], rows["upper"])
        overall = {"rmse": math.sqrt(squares.mean()), "coverage_90": float(covered.mean())}
        return overall, {"rmse": squares.groupby(rows["task"]).mean() ** 0.5}

    def misfit(self, rows: pd.DataFrame) -> str | None:
        """A warning, if these rows show that the likelihood does not suit their labels."""
        return None

    def calibration(self, rows: pd.DataFrame) -> calibration.Curve:
        """What was predicted, against what was observed."""
        return calibration.of_means(rows)

    @abstractmethod
    def linear_baseline(self, rows: int) -> Any:
        """A scikit-learn model for so many rows, whose weights have about the prior N(0, 1)."""

    @abstractmethod
    def tree_baseline(self) -> Any:
        """One of scikit-learn's histogram gradient boosting models."""

    @abstractmethod
    def baseline_losses(self, labels: np.ndarray, means: np.ndarray, rmse: float) -> np.ndarray:
        """The log losses of a baseline that predicts encoded means, with this held-out error."""
