"""A table of tasks as a LightningDataModule."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from lightning import LightningDataModule

from ldr.data.batching import BatchStream
from ldr.data.dataset import prepare
from ldr.data.encoding.pretrained import Pretrained
from ldr.data.io.arrays import INPUTS
from ldr.data.io.loaders import Samples, read_samples
from ldr.data.io.reader import read_table
from ldr.data.layouts import Layout, layout_of
from ldr.errors import LDRError
from ldr.evaluation import few_shot
from ldr.fitted.model import FittedModel, load
from ldr.likelihoods import AUTO
from ldr.nn.network import Network
from ldr.progress import Progress
from ldr.ragged.batch import Batch
from ldr.settings import DataSettings, takes, values
from ldr.training import continuation, defaults, hardware, pickles, validation


class TaskDataModule(LightningDataModule):
    """A table of many tasks, as a LightningDataModule for `LDRModule`.

    The table is read, checked and encoded when the object is made, so a mistake in it raises an
    `LDRError` before training starts. By default it needs a column `task` and a column `label`.
    Every column that is given no other role is a feature.
    """

    _open_to: DataSettings | None = None
    """The settings, if `auto` found plain numbers."""
    _unembedded: DataSettings | None = None
    """The settings, while the columns of text wait for the module's encoder."""

    @takes(DataSettings)
    def __init__(self, *table: Any, **settings: Any) -> None:
        """With `init`, a `FittedModel` or a run folder, training goes on from that model. The
        columns keep its encoding, and `LDRModule` takes its sizes and weights.
        """
        super().__init__()
        given = DataSettings(*table, **settings)
        self.init: FittedModel | None = (
            load(given.init) if isinstance(given.init, str | Path) else given.init
        )
        if self.init is None:
            header = layout_of(**values(given, Layout)).header
            self.table = read_table(
                given.table, header, given.decimal, None, given.image_size, given.skip_rows
            )
            self.dataset = prepare(self.table, given)
            if self.dataset.chosen_as and self.dataset.schema.likelihood.name in AUTO.values():
                self._open_to = replace(given, table=None)
            if given.text and not given.encoder:
                self._unembedded = replace(given, table=None)
        else:
            self.table = self.init.schema.read(given.table, given.decimal, given.skip_rows)
            schema = continuation.schema(self.init, self.table, given)
            self.dataset = prepare(self.table, given, schema, seen=list(self.init.tasks.index))
            continuation.check_held_rows(self.init, self.table, self.dataset)
            continuation.warn_of_lost_heads(self.init, self.dataset)
        self.monitor, self.seed = given.monitor, given.seed
        self._given_batch_rows, self._given_task_rows = given.batch_rows, given.task_rows
        self.batch_rows, self.task_rows = self._sizes(defaults.batch_rows(self.dataset), int)
        stream = self.dataset.schema.layout.stream
        self.stream = stream(self.dataset.train, self.batch_rows, self.task_rows, self.seed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_given_batch_rows" not in state:  # pickled by the first release
            state = pickles.data_from_first_release(state)
        vars(self).update({"_given_task_rows": state["task_rows"]} | state)

    @classmethod
    def from_datasets(  # type: ignore[override]  # the base's knows nothing of tasks
        cls,
        train: Samples,
        val: Samples | None = None,
        test: Samples | None = None,
        *,
        read_once: bool = False,
        **settings: Any,
    ) -> Self:
        """Make a data module from your own Datasets or DataLoaders. Their inputs are not scaled.

        Args:
            train: A dict from each task's id to a Dataset or DataLoader of `(inputs, label)`, or
                one of `(inputs, task, label)` for all the tasks. Every row counts, whatever a
                loader's batch size or shuffling.
            val: Rows for validation, in the same form.
            test: Rows for testing, in the same form.
            read_once: Keep the rows in memory after the first reading. That is faster than reading
                them at every visit, but any augmentation is then drawn only once.
            settings: Other arguments of `TaskDataModule`, such as `likelihood` or `batch_rows`.
                To make each class a task, pass `classes="label"`.
        """
        table = read_samples({"train": train, "val": val, "test": test}, read_once)
        settings = {"scale_arrays": False, "features": [INPUTS], **settings}
        return cls(table, **settings)

    @property
    def intercept(self) -> float:
        """The centre of the prior on intercepts: the logit that fits a batch's labels best."""
        if self.init is not None:
            return float(self.init.laplace_prior()["intercept"])
        return self.stream.base_logit(self.dataset.schema.likelihood)

    def follow(self, likelihood: str) -> bool:
        """Encode the labels anew if `auto` gave a run another likelihood for plain numbers."""
        both = {likelihood, self.dataset.schema.likelihood.name}
        if not self._open_to or both != set(AUTO.values()):
            return False
        self._prepare(replace(self._open_to, likelihood=likelihood))
        return True

    def embed_with(self, encoder: str | None) -> None:
        """Give the columns of text a module's `encoder`, unless they have that one already."""
        if self._unembedded:
            if not encoder:
                raise LDRError(
                    "data.text needs a pretrained encoder, such as "
                    "model.encoder=sentence-transformers/all-MiniLM-L6-v2."
                )
            likelihood = self.dataset.schema.likelihood.name  # which `follow` may have changed
            settings = replace(self._unembedded, encoder=encoder, likelihood=likelihood)
            self._prepare(settings)
            self._unembedded, self._open_to = None, self._open_to and settings
        if not encoder:
            return
        if not (own := self.dataset.schema.encoder):
            raise LDRError("model.encoder has nothing to embed. List a text column in data.text.")
        if encoder != own.name and Pretrained.find(encoder) != own:
            raise LDRError(
                f"The module's encoder is {encoder!r}, but the data is embedded by {own.name!r}."
            )

    def _prepare(self, settings: DataSettings) -> None:
        self.dataset = prepare(self.table, settings)
        self.stream.tasks = self.dataset.train

    def size_batches(self, device_type: str, network: Network, ranks: int = 1) -> None:
        """Unless sizes were given, take the defaults of this network on a `cpu` or on `cuda`."""
        rows = defaults.batch_rows(self.dataset)
        if device_type == "cuda":
            rows = defaults.gpu_batch_rows(self.dataset, network, ranks)
        sizes = self._sizes(rows, network.encoder.batch_rows)
        if sizes != (self.batch_rows, self.task_rows):
            self.batch_rows, self.task_rows = sizes
            self.stream.resize(*sizes)

    def _sizes(self, usual_rows: int, limited: Callable[[int], int]) -> tuple[int, int]:
        """`batch_rows` and `task_rows`. A task's default is never below a batch that was given."""
        usual = usual_rows, self.dataset.schema.layout.stream.default_task_rows
        rows, task_rows = (limited(self.dataset.train.batch_rows(x)) for x in usual)
        task_rows = min(max(task_rows, self._given_batch_rows or 0), usual[1])
        return self._given_batch_rows or rows, self._given_task_rows or task_rows

    def holdout_curve(self, model: FittedModel, progress: Progress | None = None) -> pd.DataFrame:
        """Measure how quickly a model learns the tasks that `holdout_tasks` kept out of training.

        The result has their `log_loss`, with its `stderr`, after 0, 1, 2, 4, ... `examples` each.

        Args:
            model: The model that was trained on this data.
        """
        if not len(self.dataset.holdout):
            raise LDRError("No tasks were held out. Set holdout_tasks.")
        return few_shot.curve(model, self.dataset.holdout, self.seed, progress)

    def train_dataloader(self) -> BatchStream:
        """The stream of batches. The rows move to a GPU if they fit easily."""
        if self.trainer:
            self.stream.context = hardware.context(self.trainer)
        tasks = self.stream.tasks = self.dataset.train
        device = self.stream.context.device
        needed = tasks.inputs.nbytes + tasks.labels.nbytes + tasks.order.nbytes
        needed += sum(extra.nbytes for extra in tasks.extras.values())
        if device.type == "cuda" and 2 * needed < torch.cuda.mem_get_info(device)[0]:
            self.stream.tasks = tasks.to(device)
        return self.stream

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Lightning is slow to see that a batch is already in place."""
        if isinstance(batch, Batch) and batch.inputs.device == device:
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def val_dataloader(self) -> validation.Batches:
        """A fixed sample of the split that is monitored."""
        return validation.held_out(self.dataset, self.monitor)
