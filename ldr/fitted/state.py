"""What a trained model consists of."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from ldr.data.examples import Examples
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.fitted.ledger import Ledger
from ldr.fitted.negatives import SyntheticNegatives
from ldr.likelihoods.base import Weights
from ldr.nn.laplace_prior import SavedLaplacePrior
from ldr.nn.network import Network
from ldr.nn.predictor import Predictor
from ldr.nn.store import HeadStore
from ldr.patched import PatchedArray
from ldr.ragged.tasks import Indices


class _Prepared(NamedTuple):
    """The latest predictor on a device, and what it was made from."""

    network: Network
    weights: Weights
    predictor: Predictor


@dataclass(frozen=True, repr=False, eq=False)
class ModelState:
    """All that is saved of a model. A task's number is its position in `tasks`."""

    schema: Schema
    network: Network
    weights: Weights
    """In float32, with one entry on the leading axis for each draw."""
    ledger: Ledger
    heads: HeadStore
    input_norm_quantile: float
    """The length of an input vector that hardly any training row exceeded."""
    negatives: SyntheticNegatives | None
    """For classes only."""
    settings: dict[str, Any]
    """The `LDRModule` arguments that it was trained with, apart from its sizes and seed."""
    laplace_prior: Callable[[], SavedLaplacePrior]
    """Read only by a run that goes on from this one, and by a forecast."""
    marks: Callable[[], PatchedArray] | None = field(default=None, kw_only=True)
    """Hashes of a few of each task's rows, which only `adapt` reads. Older models have none."""
    versions: dict[Path, set[str]] = field(default_factory=dict, kw_only=True)
    """By folder, the saves that it has read or written. Models adapted from it share this."""
    device: torch.device = field(default=torch.device("cpu"), kw_only=True)
    """Where it predicts and adapts. It is chosen by `load` or `to`, and is never saved."""
    prepared: dict[torch.device, _Prepared] = field(default_factory=dict, kw_only=True)
    """Models made from it share this, and so need not make the same weights ready again."""

    @property
    def tasks(self) -> pd.DataFrame:
        """By task id: the number of `rows` seen, their log `evidence`, and a `digest` of them."""
        return self.ledger.frame

    @cached_property
    def predictor(self) -> Predictor:
        """The model on tensors, on its `device`."""
        network, weights, last = self.network, self.weights, self.prepared.get(self.device)
        if last and last.network is network and last.weights is weights:
            predictor = last.predictor.with_heads(self.heads)
        else:
            predictor = self._new_predictor()
        self.prepared[self.device] = _Prepared(network, weights, predictor)
        return predictor

    def _new_predictor(self) -> Predictor:
        network, weights = self.network, self.weights
        if self.device.type != "cpu":
            network = replace(network, encoder=copy.deepcopy(network.encoder).to(self.device))
            weights = {name: weight.to(self.device) for name, weight in weights.items()}
        return Predictor(network, weights, self.heads)

    def examples(self, table: Table) -> Examples:
        """The table's labelled cells. A task that the model knows takes its spelling of the id."""
        return self.schema.examples(table).spelt_as(self.ledger.ids)

    def example_numbers(self, examples: Examples) -> Indices:
        """The number of each example's task, or -1 if the model lacks it."""
        return self.ledger.ids.places(examples.tasks)
