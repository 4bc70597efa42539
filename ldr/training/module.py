"""The LightningModule: it hands each of Lightning's hooks to a `Run` or to its `Loop`."""

import inspect
import logging
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from ldr.errors import LDRError
from ldr.fitted.convergence import Convergence
from ldr.fitted.model import FittedModel
from ldr.nn.encoders import check_backbone
from ldr.nn.network import Network
from ldr.progress import Progress
from ldr.ragged.batch import Batch
from ldr.ragged.packing import Inputs
from ldr.settings import ModuleSettings, takes
from ldr.training import conversion, feeding, hardware, optimisers, pickles, private, refusals
from ldr.training.datamodule import TaskDataModule
from ldr.training.hyperparameters import Hyperparameters
from ldr.training.loop import Loop
from ldr.training.run import NoRun, Run, network_for
from ldr.training.stepping import Stepping
from ldr.training.validation import HeldOut

log = logging.getLogger(__name__)


class LDRModule(LightningModule):
    """The model as a LightningModule. Train it with `Trainer.fit`, then use its `fitted` model.

    A network that all tasks share, the low-dimensional representation (LDR), turns each row into
    features. Each task has a Bayesian linear layer on those features, its head. `posterior` chooses
    how the heads are inferred, and `hyperposterior` whether the shared weights are sampled or
    optimised. With `hyperposterior="point"` a subclass may bring its own optimiser and loss terms.

    Give the Trainer a `TaskDataModule`, or a dict from task ids to Datasets or DataLoaders. Sizes
    that you leave open are chosen from the data. The Trainer needs `max_steps` or `max_epochs`,
    because the schedule of optimising and sampling is laid out over that length.
    """

    convergence: Convergence | None = None
    """After `Trainer.fit`, the sampler's check of convergence. `None` if it kept too few draws."""
    _stepping: Stepping | None = None

    @takes(ModuleSettings)
    def __init__(self, **settings: Any) -> None:
        """A `backbone` module must map a batch to [rows, features]. A copy of it is trained."""
        super().__init__()
        caller = getattr(inspect.currentframe(), "f_back", None)
        self._arguments = Hyperparameters.saved_on(self, settings, caller)
        given = self._arguments.given
        check_backbone(given.backbone)
        # Not refused, because released programs and grid searches pass these together.
        for sentence in given.idle():
            log.warning(sentence)
        self.automatic_optimization = given.hyperposterior == "point"
        self.progress: Progress | None = None
        """Told how far the final pass has come."""
        self.checkpoints_hold_model = True
        """Whether one that may be the last or the best has the heads too, and so waits for them."""
        self._stage: NoRun | Run = NoRun()

    def __getattr__(self, name: str) -> Any:
        """A callback such as `BackboneFinetuning` asks for the backbone before `setup`."""
        if name == "backbone" and isinstance(vars(self).get("_stage"), NoRun):
            LDRModule.configure_model(self)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Lightning notes each hook's name, dozens of times a step, and `nn.Module` is slow."""
        if isinstance(value, str | None) and name in vars(self):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not in training, and so does not bring the Trainer and its data along."""
        return super().__getstate__() | {"_stepping": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_stage" not in state:  # pickled by the first release
            given, checkpoint = pickles.take_first_release(self)
            self._arguments, self._stage = Hyperparameters(given, dict(self.hparams)), NoRun()
            self.automatic_optimization = given.hyperposterior == "point"
            if checkpoint:
                self._restore(checkpoint)
                self.load_state_dict(checkpoint["state_dict"], strict=False)

    @property
    def fitted(self) -> FittedModel:
        """The trained model, after `Trainer.fit`. It predicts and saves without Lightning."""
        return self._stage.fitted

    @property
    def has_weights(self) -> bool:
        """Whether the module has been fitted, or loaded from a checkpoint."""
        return not isinstance(self._stage, NoRun)

    @property
    def steady(self) -> bool:
        """While training, whether recent losses were mostly finite. It waits for the device."""
        return self._begun.loop.monitor.steady

    def architecture_for(self, data: TaskDataModule) -> Network:
        """The network, with all its sizes chosen, that this module would train on `data`."""
        return network_for(data, self._settings)

    def forward(self, inputs: Batch | Inputs) -> Tensor:
        """The LDR's features under the current weights, as [rows, features].

        With several chains, each chain's features are concatenated along the last axis.

        Args:
            inputs: A training batch, or inputs in the form in which your loader yields them.
        """
        run, position = self._run, self._run.position
        rows = inputs.inputs if isinstance(inputs, Batch) else run.given_encoder.as_rows(inputs)
        features = run.network.encoder(
            run.prior.weights(position), rows.to(position), self.training
        )
        return features.transpose(0, 1).flatten(1)

    def configure_callbacks(self) -> list[Callback]:
        """It adds none. This is the first hook that sees the Trainer, and so checks it."""
        settings, interrupted = self._settings, self._stepping
        if interrupted or settings.hyperposterior != self._arguments.given.hyperposterior:
            self.automatic_optimization = settings.hyperposterior == "point"
        self._arguments = replace(self._arguments, given=settings, initial=dict(self.hparams))
        self._stepping = None
        if self._is_fitting and settings.hyperposterior == "sampled":
            refusals.check_sampling(self.trainer)
        return []

    def configure_model(self) -> None:
        """A callback that needs the parameters early calls this, as `WeightAveraging` does."""
        if self._is_fitting and isinstance(self._stage, NoRun):
            LDRModule.setup(self, "fit")

    def setup(self, stage: str) -> None:
        """To fit, make the weights for this data. In other stages, turn the data into batches."""
        hardware.check(self.trainer)
        stage = getattr(stage, "value", stage)  # Lightning passes an enum
        if stage == "fit":
            stray = isinstance(self._stage, NoRun) and "backbone" in dict(self.named_children())
            if stray and self._settings.backbone is None:
                raise LDRError("Pass your backbone on, as in super().__init__(backbone=network).")
            device = self.trainer.strategy.root_device
            run = self._stage.on(self._training_data, self._settings)
            self._adopt(conversion.as_set(run, self._settings))
            self._run.sized_for = device.type
            self._size_batches()
            hardware.prepare(device)
            return
        given = feeding.given_data(self.trainer, stage)

        def model() -> FittedModel:
            if self._stage.needs_heads and isinstance(given, TaskDataModule):
                self._stage.on(given, self._settings)  # from a checkpoint before the end
                self._solve_heads(given)
            return self.fitted

        feeding.feed(self.trainer, stage, given, lambda: model().schema)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """The sampler; or for a point estimate Adam, which you may replace."""
        rate = self._settings.learning_rate
        if self._run.point:
            return optimisers.PriorAdam(self.parameters(), rate)
        return optimisers.Langevin([self.get_parameter("position")], rate)

    def on_train_start(self) -> None:
        """Lay out the schedule over the steps that the Trainer will take."""
        loop = Loop(self._run, self._training_data, self._settings, self.trainer)
        refusals.check_optimisers(self.trainer, loop, self._settings.backbone)
        self._stepping = Stepping(self, loop, LDRModule)

    def training_step(self, batch: Batch, batch_idx: int | None = None) -> Tensor | None:
        """A point estimate's loss, with the heads integrated out; or one step of the sampler."""
        # A subclass of the first release gave no `batch_idx`, and had no loss to return.
        return self._begun.take(batch, may_be_dropped=batch_idx is None)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """As Lightning's, under the conditions of the forward pass."""
        self._begun.differentiated()
        with self._begun.loop.backward():
            super().backward(loss, *args, **kwargs)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Your optimiser gets only finite gradients."""
        self._begun.before(optimizer)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """The sampler refuses a loss of yours."""
        self._begun.check(outputs)

    def on_train_end(self) -> None:
        """Solve every task's head, which makes `fitted`."""
        self._begun.loop.end()
        self._begun.end()
        self._stepping = None  # the final pass can use the memory of its graphs
        self._run.outdate_if_moved()
        self._solve_heads(self._training_data)

    def on_fit_end(self) -> None:
        """Check that the sampler has converged."""
        # Resumed from its last step, a run never starts training, and so never ends it.
        if self._stage.needs_heads:
            home = self.device  # by now Lightning has moved it to the CPU
            self.to(self.trainer.strategy.root_device)._solve_heads(self._training_data)
            self.to(home)
        self.convergence = check = self._run.convergence(self._training_data)
        if check and check.warning and self.trainer.is_global_zero:
            log.warning(check.warning)

    def validation_step(self, batch: HeldOut | feeding.Scored, batch_idx: int = 0) -> None:
        """While fitting this scores the current weights alone, and afterwards the whole model."""
        if isinstance(batch, feeding.Scored):
            return self._score("val", batch)
        run, context = self._run, hardware.context(self.trainer)
        scores = batch.scores(run.network, run.prior.weights(run.position), context)
        self._log_scores(batch.split, *scores)

    def test_step(self, batch: feeding.Scored, batch_idx: int = 0) -> None:
        """Log the whole model's scores."""
        self._score("test", batch)

    def predict_step(self, batch: feeding.Rows, batch_idx: int = 0) -> pd.DataFrame:
        """The columns of `FittedModel.predict`, indexed by the rows' positions in the data."""
        with torch.autocast("cpu", enabled=False):
            answers = replace(self.fitted, schema=batch.schema).predict_table(batch.table)
        return answers.set_axis(answers.index - 1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the chains' state and, if this may be the one that is used, the model."""
        run, wanted = self._run, self.checkpoints_hold_model
        # A callback may have put other weights in it, such as their average.
        with run.standing_at(checkpoint["state_dict"]) if self._is_fitting else nullcontext():
            if wanted and self._may_be_chosen:
                self._solve_heads(self._training_data)
            checkpoint["ldr"] = run.to_checkpoint(wanted)
        for name in self._arguments.supplied:
            checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}).pop(name, None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take up the run that the checkpoint holds."""
        likelihood = checkpoint["ldr"]["structure"]["architecture"]["likelihood"]
        if self._is_fitting and self._training_data.follow(likelihood):
            self._stage = NoRun().on(self._training_data, self._settings)
        self._restore(checkpoint)
        private.count_steps_for_any_optimisation(checkpoint)
        if self._is_fitting:
            self._size_batches()  # for the device that the run began on

    @property
    def _settings(self) -> ModuleSettings:
        return self._arguments.settings(self.hparams)

    @property
    def _training_data(self) -> TaskDataModule:
        return feeding.training_data(self.trainer, self._settings.seed)

    @property
    def _is_fitting(self) -> bool:
        if not private.has_trainer(self):
            return False
        return self.trainer.state.fn == "fit" and not self.trainer.state.stopped

    @property
    def _may_be_chosen(self) -> bool:
        """Whether a checkpoint is from the last step, or a callback is looking for the best."""
        if not self._is_fitting:
            return False
        trainer = self.trainer
        keepers = (x for x in trainer.checkpoint_callbacks if isinstance(x, ModelCheckpoint))
        last = trainer.should_stop or 0 <= trainer.estimated_stepping_batches <= trainer.global_step
        return last or any(keeper.monitor for keeper in keepers)

    @property
    def _run(self) -> Run:
        if isinstance(self._stage, NoRun):
            raise LDRError("This module takes its sizes from the data. Call Trainer.fit first.")
        return self._stage

    @property
    def _begun(self) -> Stepping:
        if self._stepping is None:
            raise LDRError("Training has not begun. If you override on_train_start, call super().")
        return self._stepping

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        run = self._stage.restored(checkpoint, self._settings)
        self._adopt(conversion.of_checkpoint(checkpoint, run, self._settings))

    def _adopt(self, run: Run) -> None:
        self._stage, attributes = run, run.attributes()
        for name in {"position", "coordinates"} - attributes.keys():  # of the other hyperposterior
            if hasattr(self, name):
                delattr(self, name)
        for name, value in attributes.items():
            setattr(self, name, value)

    def _size_batches(self) -> None:
        run = self._run
        self._training_data.size_batches(run.sized_for, run.network, self.trainer.world_size)

    def _solve_heads(self, data: TaskDataModule) -> None:
        if self._run.needs_heads:
            context = hardware.context(self.trainer)
            self._run.solve_heads(data, self._settings, context, self.progress)

    def _score(self, split: str, batch: feeding.Scored) -> None:
        with torch.autocast("cpu", enabled=False):
            self._log_scores(split, *batch.scores(self.fitted))

    def _log_scores(self, split: str, scores: dict[str, float], rows: int) -> None:
        """They are over all ranks already. `sync_dist` only keeps Lightning from advising it."""
        named = {f"{split}/{name}": value for name, value in scores.items()}
        self.log_dict(named, batch_size=rows, sync_dist=True)
