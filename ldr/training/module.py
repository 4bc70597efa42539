"""The LightningModule: it hands each of Lightning's hooks to a `Run` or to its `Loop`."""

import inspect
import logging
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from lightning import LightningModule
from torch import nn

from ldr.fitted.model import FittedModel
from ldr.nn.encoders import check_backbone
from ldr.nn.network import Network
from ldr.progress import Progress
from ldr.ragged.batch import Batch
from ldr.settings import ModuleSettings, takes
from ldr.training import feeding, hardware, pickles
from ldr.training.datamodule import TaskDataModule
from ldr.training.loop import Loop
from ldr.training.monitor import is_logging_step, publish
from ldr.training.run import NoRun, Run, network_for
from ldr.training.trajectory import StepCounter
from ldr.training.validation import HeldOut

log = logging.getLogger(__name__)


class LDRModule(LightningModule):
    """Baxter's hierarchical model. Fit it, then use `fitted`.

    The Trainer may be given a `TaskDataModule`, or a `Dataset` or `DataLoader` for each task in a
    dict by task id. Sizes come from the data, and the schedule from `max_steps` or `max_epochs`.
    """

    _loop: Loop

    @takes(ModuleSettings)
    def __init__(self, **settings: Any) -> None:
        """A `backbone` may be any module that maps rows to [rows, k]. It is copied, not changed."""
        super().__init__()
        self._given = given = ModuleSettings(**settings)
        check_backbone(given.backbone)
        # Not refused, because released programs and grid searches pass these together.
        for sentence in given.idle():
            log.warning(sentence)
        self.hparams.update(vars(given))
        # This adds the arguments of a subclass, which Lightning finds in the frames above.
        caller = getattr(inspect.currentframe(), "f_back", None)
        self.save_hyperparameters(ignore="backbone", frame=caller, logger=False)
        # A checkpoint holds no code, so a custom module is no hyperparameter.
        self.hparams["backbone"] = None if isinstance(given.backbone, nn.Module) else given.backbone
        self.automatic_optimization = False
        self.progress: Progress | None = None
        """Told how far the final pass has come."""
        self.checkpoints_hold_model = True
        """Whether one from the end of training has the heads too, and so waits for them."""
        self._stage: NoRun | Run = NoRun()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_stage" not in state:  # pickled by the first release
            self._given, checkpoint = pickles.take_first_release(self)
            self._stage = NoRun()
            if checkpoint:
                self._adopt(self._stage.restored(checkpoint, self._given))
                self.position.data = checkpoint["state_dict"]["position"]

    @property
    def fitted(self) -> FittedModel:
        """The model that `Trainer.fit` left: it predicts and saves without Lightning."""
        return self._stage.fitted

    @property
    def steady(self) -> bool:
        """While training, whether recent losses were mostly finite. It waits for the device."""
        return self._loop.monitor.steady

    def architecture_for(self, data: TaskDataModule) -> Network:
        """The network that this module trains on that data."""
        return network_for(data, self._settings)

    def setup(self, stage: str) -> None:
        """To fit, make the weights for this data. In other stages, turn the data into batches."""
        hardware.check(self.trainer)
        stage = getattr(stage, "value", stage)  # Lightning passes an enum
        if stage == "fit":
            device = self.trainer.strategy.root_device
            self._adopt(self._stage.on(self._training_data, self._settings))
            self._run.sized_for = device.type
            hardware.prepare(device)
            return
        given = feeding.given_data(self.trainer, stage)

        def model() -> FittedModel:
            if self._stage.needs_heads and isinstance(given, TaskDataModule):
                self._stage.on(given, self._settings)  # from a checkpoint before the end
                self._solve_heads(given)
            return self.fitted

        feeding.feed(self.trainer, stage, given, lambda: model().schema)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """The module moves its own weights, so this optimiser only counts steps."""
        return StepCounter([self.position], {"lr": 0.0})

    def on_fit_start(self) -> None:
        """Size the batches, now that any checkpoint has said which device they are for."""
        run = self._run
        self._training_data.size_batches(run.sized_for, run.network, self.trainer.world_size)

    def on_train_start(self) -> None:
        """Lay out the schedule over the steps that the Trainer will take."""
        context, steps = hardware.context(self.trainer), self.trainer.estimated_stepping_batches
        data, done = self._training_data, self.global_step
        self._loop = Loop(self._run, data, self._settings, context, done, steps)

    def training_step(self, batch: Batch) -> None:
        """One step of the optimiser or the sampler, with the heads integrated out."""
        done = self._loop.step(batch)
        self.optimizers().step()  # type: ignore[union-attr]
        if is_logging_step(self.trainer, done) or done == self._loop.learner.schedule.steps:
            publish(self.trainer, self._loop.monitor.flush())

    def on_train_end(self) -> None:
        """Solve every task's head, which makes `fitted`."""
        del self._loop  # the final pass can use the memory of its graphs
        self._solve_heads(self._training_data)

    def on_fit_end(self) -> None:
        """Resumed from its last step, a run never starts training, and so never ends it."""
        if self._stage.needs_heads:
            home = self.device  # by now Lightning has moved it to the CPU
            self.to(self.trainer.strategy.root_device)._solve_heads(self._training_data)
            self.to(home)

    def validation_step(self, batch: HeldOut | feeding.Rows) -> None:
        """While fitting this scores the current weights alone, and afterwards the whole model."""
        if isinstance(batch, feeding.Rows):
            return self._score("val", batch)
        weights, context = self.prior.weights(self.position), hardware.context(self.trainer)
        loss, rows = batch.log_loss(self._run.network, weights, context)
        self._log_scores(batch.split, {"log_loss": loss}, rows)

    def test_step(self, batch: feeding.Rows) -> None:
        """Log the whole model's scores."""
        self._score("test", batch)

    def predict_step(self, batch: feeding.Rows) -> pd.DataFrame:
        """The columns of `FittedModel.predict`, indexed by the rows' positions in the data."""
        with torch.autocast("cpu", enabled=False):
            answers = replace(self.fitted, schema=batch.schema).predict_table(batch.table)
        return answers.set_axis(answers.index - 1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the chains' state and, at the end of training, the model."""
        if self.checkpoints_hold_model and self._run.needs_heads and self._is_last_step:
            self._solve_heads(self._training_data)
        checkpoint["ldr"] = self._run.to_checkpoint(self.checkpoints_hold_model)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take up the run that the checkpoint holds."""
        likelihood = checkpoint["ldr"]["structure"]["architecture"]["likelihood"]
        fitting = self._trainer is not None and self.trainer.state.fn == "fit"
        if fitting and self._training_data.follow(likelihood):
            self._stage = NoRun().on(self._training_data, self._settings)
        self._adopt(self._stage.restored(checkpoint, self._settings))

    @property
    def _settings(self) -> ModuleSettings:
        """As given, with any later change to `hparams`."""
        names = self.hparams.keys() & vars(self._given).keys() - {"backbone"}
        return replace(self._given, **{name: self.hparams[name] for name in names})

    @property
    def _training_data(self) -> TaskDataModule:
        return feeding.training_data(self.trainer, self.hparams["seed"])

    @property
    def _is_last_step(self) -> bool:
        trainer = self.trainer
        fitting = trainer.state.fn == "fit" and not trainer.state.stopped
        return fitting and (
            trainer.should_stop or trainer.global_step >= trainer.estimated_stepping_batches
        )

    @property
    def _run(self) -> Run:
        return self._stage if isinstance(self._stage, Run) else self._stage.fitted

    def _adopt(self, run: Run) -> None:
        """As attributes, its tensors follow the module's device and stand in its checkpoints."""
        self._stage, self.position = run, run.position
        self.backbone, self.prior = run.network.encoder, run.prior

    def _solve_heads(self, data: TaskDataModule) -> None:
        if self._run.needs_heads:
            context = hardware.context(self.trainer)
            self._run.solve_heads(data, self._settings, context, self.progress)

    def _score(self, split: str, batch: feeding.Rows) -> None:
        with torch.autocast("cpu", enabled=False):
            self._log_scores(split, *batch.scores(self.fitted, hardware.context(self.trainer)))

    def _log_scores(self, split: str, scores: dict[str, float], rows: int) -> None:
        """They are over all ranks already. `sync_dist` only keeps Lightning from advising it."""
        named = {f"{split}/{name}": value for name, value in scores.items()}
        self.log_dict(named, batch_size=rows, sync_dist=True)
