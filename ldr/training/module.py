"""The LightningModule: it steps, logs and saves, and leaves the mathematics to `inference`."""

import logging
import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from lightning import LightningModule
from torch import nn

from ldr.errors import LDRError
from ldr.fitted.final_pass import affordable_draws
from ldr.fitted.format import from_plain, to_plain
from ldr.fitted.model import FittedModel, with_solver
from ldr.inference.dynamics import Schedule, initial_state
from ldr.inference.heads import HeadInference
from ldr.inference.step import Learner
from ldr.model.architecture import Architecture
from ldr.model.batch import Batch
from ldr.progress import Progress
from ldr.training import arguments, continuation, feeding, hardware, structure
from ldr.training.datamodule import TaskDataModule
from ldr.training.finish import finish
from ldr.training.monitor import Monitor, is_logging_step, publish
from ldr.training.trajectory import StepCounter, Trajectory
from ldr.training.validation import HeldOut

log = logging.getLogger(__name__)


class LDRModule(LightningModule):
    """Baxter's hierarchical model. Fit it, then use `fitted`.

    The Trainer may be given a `TaskDataModule`, or a `Dataset` or `DataLoader` for each task in a
    dict by task id. Sizes come from the data, and the schedule from `max_steps` or `max_epochs`.

    Args:
        backbone: The LDR: `tanh`, `conv`, `mlp`, or any module that maps rows to [rows, k]. By
            default `conv` for images and otherwise `tanh`. A module is copied, and stays as it is.
        hidden: Units in the LDR's hidden layer, or the channels of `conv`.
        features: Outputs of the LDR. Zero gives a linear mixed model.
        direct_inputs: The most inputs that the heads also see. Zero gives Baxter's network.
        covariance: Of the prior over heads, `diagonal` or `full`.
        hyperprior: `weak`, or `flat` for maximum likelihood in the heads' prior and the noise.
        posterior: Over each head, `laplace`, `variational` or `map`.
        solver_steps: Newton or natural-gradient steps on the heads in a training step.
        hyperposterior: Over the shared weights, `sampled` or `point`.
        learning_rate: Of Adam, in prior standard deviations. The sampler sets its own.
        draws: How many draws of the shared weights to keep, if they fit in `megabytes`.
        chains: Independent chains or restarts, run as one batch and averaged. By default one,
            or up to four on a tiny table.
        sharing: Of the LDR between tasks, `hard`, `soft` or `none`.
        deviation: sigma_Pi under soft sharing. By default it is learned.
        megabytes: The budget for the saved model.
        solver: `auto` for the compiled kernels, or `torch` for the slower reference.
        cuda_graphs: Whether a GPU replays the tanh network's step as CUDA graphs.
        seed: Fixes the starting weights and the sampler's noise.
    """

    def __init__(
        self,
        *,
        backbone: nn.Module | str | None = None,
        hidden: int | None = None,
        features: int | None = None,
        direct_inputs: int = 48,
        covariance: str = "diagonal",
        hyperprior: str = "weak",
        posterior: str = "variational",
        solver_steps: int = 3,
        hyperposterior: str = "sampled",
        learning_rate: float = 0.05,
        draws: int = 24,
        chains: int | None = None,
        sharing: str = "hard",
        deviation: float | None = None,
        megabytes: float = 250.0,
        solver: str = "auto",
        cuda_graphs: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__()
        # A checkpoint holds no code, so a custom module is no hyperparameter.
        self._custom = [backbone] if isinstance(backbone, nn.Module) else []
        self.save_hyperparameters(ignore="backbone", logger=False)
        self.hparams["backbone"] = None if self._custom else backbone
        arguments.check(self.hparams)
        self.automatic_optimization = False
        self.progress: Progress | None = None
        """Told how far the final pass has come."""
        self.checkpoints_hold_model = True
        """Whether one from the end of training has the heads too, and so waits for them."""
        self._sized_for = "cpu"
        self._structure: structure.Structure | None = None
        self._data: TaskDataModule | None = None
        self._learner: Learner | None = None
        self._trajectory: Trajectory | None = None
        self._fitted: FittedModel | None = None

    @property
    def fitted(self) -> FittedModel:
        """The model that `Trainer.fit` left: it predicts and saves without Lightning."""
        if self._fitted is None:
            raise LDRError(
                "This module has no heads yet. Call Trainer.fit on it first; or, if its checkpoint "
                "is from before the end, give the Trainer the TaskDataModule it was trained on."
            )
        return self._fitted

    @property
    def steady(self) -> bool:
        """While fitting, whether recent losses were mostly finite. It waits for the device."""
        return self._trajectory is not None and self._monitor.steady(self._trajectory.state)

    def architecture_for(self, data: TaskDataModule) -> Architecture:
        """The sizes that this module takes on that data."""
        return structure.architecture(data, self.hparams, next(iter(self._custom), None))

    def setup(self, stage: str) -> None:
        hardware.check(self.trainer)
        self._ranks = hardware.ranks(self.trainer)
        stage = getattr(stage, "value", stage)  # Lightning passes an enum
        if stage == "fit":
            self._use(feeding.for_fitting(self.trainer, self.hparams["seed"]))
            self._size_batches(self._ranks.device.type)
            hardware.prepare(self._ranks.device)
            return
        given = feeding.given_data(self.trainer, stage)

        def model() -> FittedModel:
            if self._fitted is None and self._trajectory and isinstance(given, TaskDataModule):
                self._use(given)  # a checkpoint from before the end has no heads
            return self._finished()

        feeding.feed(self.trainer, stage, given, lambda: model().schema)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return StepCounter([self.position], {"lr": 0.0})

    def on_train_start(self) -> None:
        steps, settings, data = self.trainer.estimated_stepping_batches, self.hparams, self._data
        assert data is not None
        if not math.isfinite(steps) or steps < 0:
            raise LDRError("The schedule needs an end. Give the Trainer max_steps or max_epochs.")
        draws = min(settings["draws"], affordable_draws(self.prior, settings["megabytes"]))
        schedule = Schedule(
            steps=int(steps),
            sampled=settings["hyperposterior"] == "sampled",
            learning_rate=settings["learning_rate"],
            draws=max(1, draws // len(self.position)),
        )
        recalled = continuation.recalled(data.init, data.corpus, self.prior, self.position)
        self._learner = Learner(self.prior, self.inference, schedule, recalled, self._ranks)
        if self._trajectory is None or self._trajectory.state.step != self.global_step:
            self._trajectory = Trajectory(initial_state(self.position.detach().clone()), [])
        self._trajectory.continue_on(self.position, settings["seed"])
        wanted = settings["cuda_graphs"]
        self._graphs = hardware.graphs(self.device, self.prior.architecture) if wanted else None
        data.stream.count = self._trajectory.state.step
        self._monitor = Monitor(self._learner, self._trajectory.state, data.corpus)

    def training_step(self, batch: Batch) -> None:
        trajectory, learner, self._fitted = self._trajectory, self._learner, None
        assert trajectory and learner
        advice = hardware.memory_advice("in a training step", hardware.SMALLER_STEP)
        with self._seeded(trajectory.state.step, self._ranks.rank), advice:
            if batch.inputs.dtype != self.position.dtype:
                batch = batch.to(self.device, self.position.dtype)
            diagnostics = trajectory.advance(learner, batch, self._graphs)
        self.position.data = trajectory.state.refuge
        self.optimizers().step()  # type: ignore[union-attr]
        self._monitor.add(diagnostics, len(batch.inputs) * self._ranks.size)
        done = trajectory.state.step
        if is_logging_step(self.trainer, done) or done == learner.schedule.steps:
            publish(self.trainer, self._monitor.flush(trajectory.state))

    def on_train_end(self) -> None:
        self._graphs = None  # the final pass can use their memory
        self._finished()

    def on_fit_end(self) -> None:
        """Resumed from its last step, a run never starts training, and so never ends it."""
        if self._fitted is None:
            home = self.device  # by now Lightning has moved it to the CPU
            self.to(self._ranks.device)._finished()
            self.to(home)

    def validation_step(self, batch: HeldOut | feeding.Rows) -> None:
        """While fitting this scores the current weights alone, and afterwards the whole model."""
        if isinstance(batch, feeding.Rows):
            return self._score("val", batch)
        assert self._data is not None
        loss, rows = batch.log_loss(self.inference, self.prior.weights(self.position), self._ranks)
        self._log_scores(self._data.monitor, {"log_loss": loss}, rows)

    def test_step(self, batch: feeding.Rows) -> None:
        self._score("test", batch)

    def predict_step(self, batch: feeding.Rows) -> pd.DataFrame:
        """The columns of `FittedModel.predict`, indexed by the rows' positions in the data."""
        with torch.autocast("cpu", enabled=False):
            answers = replace(self.fitted, schema=batch.schema).predict_table(batch.table)
        return answers.set_axis(answers.index - 1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Tensors and plain containers only, so that it loads under `weights_only`."""
        learner, trajectory, ended = self._learner, self._trajectory, False
        if learner and trajectory:
            ended = trajectory.state.step >= learner.schedule.steps or self.trainer.should_stop
        whole = self.checkpoints_hold_model and (ended or self._fitted)
        checkpoint["ldr"] = {
            "structure": self._structure,
            "sized_for": self._sized_for,
            "trajectory": trajectory and trajectory.to_plain(),
            "model": to_plain(self._finished()) if whole else None,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved, custom = checkpoint["ldr"], next(iter(self._custom), None)
        sizes, trajectory, model = saved["structure"], saved["trajectory"], saved["model"]
        if self._structure is None:
            architecture = Architecture.from_json(sizes["architecture"], custom)
        else:
            self._check_structure(sizes)
            architecture = self.prior.architecture
        if backbone := architecture.backbone:
            # The prior is centred on the weights that the run began with.
            state = checkpoint["state_dict"].items()
            own = {k.removeprefix("backbone.module."): x for k, x in state if k != "position"}
            backbone.restore(own, sizes["trained"])
        if backbone or self._structure is None:
            self._build(sizes, architecture)
        self._size_batches(saved.get("sized_for", "cpu"))
        self._learner, self._trajectory = None, trajectory and Trajectory.from_plain(trajectory)
        module = backbone.module if backbone and backbone.kind == "custom" else None
        self._fitted = model and with_solver(from_plain(model, module), self.hparams["solver"])

    def _use(self, data: TaskDataModule) -> None:
        """Take the data's sizes, or check that they are those taken before."""
        architecture = self.architecture_for(data)
        sizes = structure.describe(architecture, data, self.hparams["chains"])
        if self._structure is None:
            self._build(sizes, architecture)
            if recalled := continuation.recalled(data.init, data.corpus, self.prior, self.position):
                self.position.data = recalled.position
        self._check_structure(sizes)
        self._data, data.stream.ranks = data, self._ranks

    def _size_batches(self, device_type: str) -> None:
        """A run keeps the batches that it began with, wherever it is resumed."""
        self._sized_for = device_type
        if self._data is not None:
            self._data.size_batches(device_type, self.prior.architecture, self._ranks.size)

    def _check_structure(self, sizes: structure.Structure) -> None:
        if sizes != self._structure:
            raise LDRError("This module or checkpoint was built for other data or sizes.")

    def _build(self, sizes: structure.Structure, architecture: Architecture) -> None:
        """Make the weights, once the data or a checkpoint has given their sizes."""
        self._structure, settings = sizes, self.hparams
        self.backbone = architecture.backbone
        self.inference = HeadInference(
            architecture, settings["posterior"], settings["solver_steps"], settings["solver"]
        )
        self.prior = structure.prior(sizes, architecture, settings)
        generator = torch.Generator().manual_seed(settings["seed"])
        self.position = nn.Parameter(self.prior.initial_position(sizes["chains"], generator))

    def _finished(self) -> FittedModel:
        if self._fitted is None and self._trajectory and self._data:
            kept, steps = self._trajectory.draws, self._trajectory.state.step
            if self.hparams["hyperposterior"] == "sampled" and not kept:
                log.warning("Training stopped before its first draw, so the last weights are used.")
            settings = arguments.method(self.hparams) | {"chains": len(self.position)}
            draws = [draw.to(self.position) for draw in kept] or [self.position.data]
            advice = hardware.memory_advice("solving the heads", hardware.SMALLER_MODEL)
            with torch.inference_mode(False), self._seeded(steps), advice:
                self._fitted = finish(
                    self._data, self.prior, self.inference, draws, settings, self.progress
                )
        return self.fitted

    def _seeded(self, *keys: int) -> AbstractContextManager[None]:
        """A backbone's dropout follows the seed and the step, not the global generator."""
        if self.backbone is None:
            return nullcontext()
        return hardware.seeded(self.device, self.hparams["seed"], *keys)

    def _score(self, split: str, batch: feeding.Rows) -> None:
        with torch.autocast("cpu", enabled=False):
            self._log_scores(split, *batch.scores(self.fitted, self._ranks))

    def _log_scores(self, split: str, scores: dict[str, float], rows: int) -> None:
        """They are over all ranks already. `sync_dist` only keeps Lightning from advising it."""
        named = {f"{split}/{name}": value for name, value in scores.items()}
        self.log_dict(named, batch_size=rows, sync_dist=True)
