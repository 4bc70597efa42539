"""What a trained model consists of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from ldr.data import values
from ldr.data.examples import Examples
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.fitted.negatives import SyntheticNegatives
from ldr.likelihoods.base import Weights
from ldr.nn.laplace_prior import SavedLaplacePrior
from ldr.nn.network import Network
from ldr.nn.predictor import Predictor
from ldr.nn.store import HeadStore
from ldr.ragged.tasks import Indices


@dataclass(frozen=True, repr=False, eq=False)
class ModelState:
    """All that is saved of a model. A task's number is its position in `tasks`."""

    schema: Schema
    network: Network
    weights: Weights
    """In float32, with one entry on the leading axis for each draw."""
    tasks: pd.DataFrame
    """By task id: the `rows` it has seen, their `digest`, and their log `evidence`."""
    heads: HeadStore
    submissions: Indices
    """Pairs of a task's number and the digest of one delivery of rows, for updated tasks."""
    input_norm_quantile: float
    """The length of an input vector that hardly any training row exceeded."""
    negatives: SyntheticNegatives | None
    """For classes only."""
    settings: dict[str, Any]
    """The `LDRModule` arguments that it was trained with, apart from its sizes and seed."""
    laplace_prior: Callable[[], SavedLaplacePrior]
    """Read only by a run that goes on from this one, and by a forecast."""
    marks: Callable[[], dict[str, Tensor]] | None = field(default=None, kw_only=True)
    """Hashes of a few of each task's rows, which only `adapt` reads. Older models have none."""
    versions: dict[Path, set[str]] = field(default_factory=dict, kw_only=True)
    """By folder, the saves that it has read or written. Models adapted from it share this."""

    @cached_property
    def predictor(self) -> Predictor:
        """The model on tensors."""
        return Predictor(self.network, self.weights, self.heads)

    def examples(self, table: Table) -> Examples:
        """The table's labelled cells. A task that the model knows takes its spelling of the id."""
        return self.schema.examples(table).spelt_as(self.tasks.index)

    def example_numbers(self, examples: Examples) -> Indices:
        """The number of each example's task, or -1 if the model lacks it."""
        return values.places(self.tasks.index, examples.tasks)
