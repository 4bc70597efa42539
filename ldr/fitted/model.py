"""A trained model as its user sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import nn

import ldr
from ldr import devices
from ldr.data.encoding.unusual import Tally
from ldr.data.io.reader import Source
from ldr.data.layouts.base import LEVEL
from ldr.data.table import Table
from ldr.devices import Device
from ldr.errors import LDRError
from ldr.files import expand
from ldr.fitted import adaptation, levels, pickles, sampling
from ldr.fitted.format import is_overtaken, read_model, write_model
from ldr.fitted.state import ModelState
from ldr.likelihoods.extras import group_key
from ldr.locks import locked
from ldr.progress import Progress

if TYPE_CHECKING:
    from ldr.fitted.explanation import Explanation


@dataclass(frozen=True, repr=False, eq=False)
class FittedModel(ModelState):
    """A trained model, which `ldr.load` opens and `LDRModule.fitted` holds. It never changes.

    It has several draws of the shared weights, and under each a posterior for every task's head.

    Wherever a method takes a `frame`, that may be of pandas, polars or Arrow. It also takes one
    record such as `{"task": "a", "x": 1.0}`, a list of records, a path, an array, a dict of
    arrays, or Datasets and DataLoaders as `LDRModule` does.
    """

    reporter: Callable[[], pd.DataFrame] | None = None
    """Makes the `report`, which takes several times as long as to add a row."""

    def __repr__(self) -> str:
        inference = self.network.inference
        return (
            f"FittedModel(tasks={len(self.ledger.ids)}, draws={self.heads.draws}, "
            f"likelihood={inference.likelihood.name!r}, posterior={inference.posterior!r})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the versioned format, and of this package names only `ldr._unpickle`."""
        return ldr._unpickle, (pickles.to_payload(self), self.report)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Only the first release pickled a model's fields."""
        vars(self).update(pickles.from_first_release(fields), versions={}, prepared={})

    @cached_property
    def report(self) -> pd.DataFrame | None:
        """What the `adapt` that made this model did to each task."""
        return self.reporter() if self.reporter else None

    def to(self, device: Device) -> "FittedModel":
        """The same model, which predicts and adapts on this device: `cpu`, `cuda` or `cuda:N`."""
        chosen = devices.named(device)
        return self if chosen == self.device else replace(self, device=chosen)

    def predict(
        self,
        frame: Source,
        tasks: Sequence[str] | None = None,
        *,
        level: float = LEVEL,
        device: Device | None = None,
    ) -> pd.DataFrame:
        """One row for each row of a frame, in order; a data frame keeps its index.

        The columns are `task`, `prediction`, `std`, `lower` and `upper` (an interval), and
        `known_task`, which is false where the learned prior had to answer. Ordinal and
        categorical labels also get a `probability_<level>` for each level. Each further
        grouping has a `known_level_<group>`, which is false where its prior had to answer.

        For classes, `task` is the most probable of `tasks`, by default of all. For a wide table
        there is no `task`, and each of `tasks` has its own `prediction_<task>` and so on.

        Args:
            level: The probability of the interval.
            device: Where to compute, if not on the model's own `device`.
        """
        model = self if device is None else self.to(device)
        answers = model.predict_table(self.schema.read(frame), tasks, level=level)
        return _indexed_like(answers, frame)

    def predict_tasks(self, frame: Source, tasks: Sequence[str] | None = None) -> pd.DataFrame:
        """Every task's prediction for every row, with a column for each of `tasks`.

        For classes these are the probabilities that a row is of each, given that it is of one.
        """
        layout = self.schema.layout
        query = self.schema.query(self.schema.read(frame), self.ledger.ids)
        ids, _ = layout.chosen(self.ledger.ids, tasks)
        values = layout.predict_tasks(self.predictor, query, ids)
        return _indexed_like(pd.DataFrame(values.T, columns=ids), frame)

    def sample(
        self,
        frame: Source,
        draws: int = 100,
        seed: int | None = None,
        tasks: Sequence[str] | None = None,
    ) -> pd.DataFrame:
        """Joint posterior draws of each row's prediction, with a column for each draw.

        A draw is one plausible version of the whole model, so the difference between two rows is
        a draw of their contrast, and the best row of a draw is Thompson sampling's choice. It holds
        what the model does not know, and not the noise of a single label.

        Ordinal and categorical labels give each level's probability, so that `found[level]` is
        such a frame. For a wide table or for classes, `found[task]` is one.

        Args:
            seed: The same seed and rows give the same draws. By default they are always new.
            tasks: For a wide table or for classes, those to draw for. By default all are.
        """
        found = sampling.sample(self, self.schema.read(frame), draws, seed, tasks)
        return _indexed_like(found, frame)

    def embed(self, frame: Source, draw: int = 0) -> pd.DataFrame:
        """The LDR's features of each row, as the columns `feature_0`, `feature_1` and so on.

        They do not depend on the task, and `adapt` does not change them.

        Args:
            draw: Which of the saved draws of the shared weights to use. Draws can order and sign
                their features differently, so they are not averaged.
        """
        return _indexed_like(sampling.embed(self, self.schema.read(frame), draw), frame)

    def explain(self, frame: Source, seed: int = 0) -> "Explanation":
        """Which features matter and which way, and which tasks differ, with 90% intervals.

        Effects are averaged over the rows of the frame, so the training rows are the usual choice.
        """
        from ldr.fitted.explanation import Explanation  # whose figures are slow to import

        table = replace(self.schema.read(frame))  # read in full, as the frame may change later
        model = replace(self.to("cpu"), schema=self.schema.for_table(table))
        return Explanation(model, table, seed)

    @property
    def group_effects(self) -> pd.DataFrame:
        """The effect of each level of the further groupings.

        The index is the `group` and the `level`. The columns are the `effect`, its `std`, and the
        `lower` and `upper` ends of a 90% interval.

        An effect is added to the logit, or for plain numbers is in the label's units. With
        `categorical` a level has one for each `class`.
        """
        return levels.level_effects(self)

    @property
    def group_scales(self) -> pd.Series:
        """For each further grouping, the standard deviation of its levels' effects.

        The units are those of `group_effects`.
        """
        return levels.scales(self)

    def adapt(
        self,
        frame: Source,
        mode: str = "update",
        *,
        labels: Sequence[str] | None = None,
        progress: Progress | None = None,
        device: Device | None = None,
    ) -> "FittedModel":
        """A new model that has also learned from these rows. This one is left as it is.

        Tasks that the rows do not mention keep their predictions exactly. The new model's
        `report` has each task's evidence under the learned prior, and any warning about it.

        Args:
            mode: `update` adds the rows to a task, unless they were submitted before. `append`
                adds every row. `replace` fits the task to these rows alone.
            labels: A wide table's label columns, if any of them is a new task.
            device: Where to compute, if not on the model's own `device`, which the new one keeps.
        """
        table = self.schema.read(frame)
        reading = self.schema.for_table(table, labels=labels)
        # Without its reporter, or each model would keep all the earlier ones in memory.
        model = replace(self if device is None else self.to(device), reporter=None)
        adapted, reporter = adaptation.adapt(model, table, reading, mode, progress)
        return replace(adapted, reporter=reporter, device=self.device)

    def save(self, directory: str | Path, *, overwrite: bool = False) -> None:
        """Write the model to the folder `directory/model`, from which `ldr.load` opens it.

        A model that is there already is replaced only once the new one is complete. The call
        waits for other saves to that folder, and is refused while a command is writing to it.

        Args:
            overwrite: Save an adapted model where it was loaded from even if another has been
                saved there since, whose update is then lost.
        """
        with locked(folder := expand(directory), queue=True):
            if self.reporter and not overwrite and is_overtaken(self, folder):
                raise LDRError(
                    f"{folder} has changed since this model was loaded or saved, and saving would "
                    "lose that change. Load it and adapt it again, or pass overwrite=True."
                )
            write_model(self, folder)

    def export(self, path: str | Path, level: float = LEVEL) -> dict[str, Any]:
        """Write one ONNX file that gives `predict`'s columns from raw values, without torch.

        It needs the extra `onnx`, and returns a description of the file's inputs and outputs.
        A model that cannot be exported is refused with the reason.

        Args:
            level: The probability of the interval.
        """
        from ldr.export import write_onnx

        return write_onnx(self.to("cpu"), path, level)

    def predict_table(
        self,
        table: Table,
        tasks: Sequence[str] | None = None,
        progress: Progress | None = None,
        level: float = LEVEL,
        tally: Tally | None = None,
    ) -> pd.DataFrame:
        """`predict` for a table that has been read, with that table's `index`."""
        query = self.schema.query(table, self.ledger.ids, tasks, level, tally)
        columns = self.schema.layout.predict(self.predictor, query, progress)
        for number, group in enumerate(self.schema.groups):
            columns[f"known_level_{group.name}"] = query.extras[group_key(number)].numpy() >= 0
        files = {"file": table.frame["file"]} if table.images else {}
        return _frame(files | columns, table.index)


def load(
    directory: str | Path,
    backbone: nn.Module | None = None,
    solver: str = "auto",
    *,
    device: Device = "cpu",
) -> FittedModel:
    """Open a run folder, or a folder written by `FittedModel.save`. Nothing in it is executed.

    Args:
        backbone: If the LDR was a module of your own, one of the same structure. Its weights do
            not matter.
        solver: With `"torch"`, the model predicts and adapts without the compiled kernels.
        device: Where it predicts and adapts: `cpu`, `cuda` or `cuda:N`.
    """
    chosen = devices.named(device)
    return replace(read_model(FittedModel, expand(directory), backbone, solver), device=chosen)


def _frame(columns: dict[str, Any], index: pd.Index) -> pd.DataFrame:
    """pandas takes as long to make an index of the names as to do all the rest."""
    frame = pd.DataFrame(dict(enumerate(columns.values())), index, copy=False)
    frame.columns = _header(*columns).view()
    return frame


@lru_cache(maxsize=8)
def _header(*names: str) -> pd.Index:
    return pd.Index(names)


def _indexed_like(answers: pd.DataFrame, frame: Source) -> pd.DataFrame:
    answers.index = frame.index if isinstance(frame, pd.DataFrame) else pd.RangeIndex(len(answers))
    return answers
