"""The LightningModule: it steps, logs and saves, and leaves the mathematics to `inference`."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning import LightningModule
from torch import Tensor, nn

from ldr.errors import LDRError, check_at_least, check_choice
from ldr.evaluation.scores import score
from ldr.fitted.adaptation import check_adaptable
from ldr.fitted.contents import Progress
from ldr.fitted.final_pass import affordable_draws
from ldr.fitted.format import from_plain, to_plain
from ldr.fitted.model import FittedModel
from ldr.inference import predictive
from ldr.inference.dynamics import Schedule, State, initial_state
from ldr.inference.heads import SOLVERS, HeadInference
from ldr.inference.step import Learner, step
from ldr.model.architecture import SHARINGS, Architecture
from ldr.model.batch import Batch
from ldr.model.built_in import BUILT_IN
from ldr.model.prior import COVARIANCES, HYPERPRIORS, Prior
from ldr.training import continuation, defaults, feeding
from ldr.training.datamodule import TaskDataModule
from ldr.training.finish import finish
from ldr.training.monitor import Monitor, is_logging_step

log = logging.getLogger(__name__)

_METHOD = (
    *("covariance", "hyperprior", "megabytes", "posterior", "solver_steps", "hyperposterior"),
    *("learning_rate", "draws", "chains", "sharing", "deviation"),
)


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
        seed: Fixes the starting weights and the sampler's noise.
    """

    PRECISIONS = ("32-true", "64-true", "bf16-mixed")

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
        seed: int = 0,
    ) -> None:
        super().__init__()
        # A checkpoint holds no code, so a custom module is no hyperparameter.
        self._custom = [backbone] if isinstance(backbone, nn.Module) else []
        self.save_hyperparameters(ignore="backbone", logger=False)
        self.hparams["backbone"] = None if self._custom else backbone
        _check_settings(self.hparams)
        self.automatic_optimization = False
        self.progress: Progress | None = None
        """Told how far the final pass has come."""
        self._structure: dict[str, Any] | None = None
        self._data: TaskDataModule | None = None
        self._learner: Learner | None = None
        self._state: State | None = None
        self._draws: list[Tensor] = []
        self._noise_state: Tensor | None = None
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

    def architecture_for(self, data: TaskDataModule) -> Architecture:
        """The sizes that this module takes on that data."""
        if data.init is not None:
            return continuation.architecture(data.init, self.hparams)
        chosen = ("hidden", "features", "direct_inputs", "sharing", "seed")
        sizes = {name: self.hparams[name] for name in chosen}
        backbone = self._custom[0] if self._custom else self.hparams["backbone"]
        found = defaults.architecture(data.corpus, backbone=backbone, **sizes)
        if len(data.corpus.holdout):
            check_adaptable(found, "holdout_tasks")
        return found

    def setup(self, stage: str) -> None:
        if self.trainer.world_size > 1:
            raise LDRError("LDRModule trains on one device. Use Trainer(devices=1).")
        if self.trainer.strategy.root_device.type == "mps":
            raise LDRError("The heads need float64, which MPS lacks. Use accelerator='cpu'.")
        check_choice("precision", self.trainer.precision, self.PRECISIONS)
        stage = getattr(stage, "value", stage)  # Lightning passes an enum
        if stage == "fit":
            self._data = feeding.for_fitting(self.trainer, self.hparams["seed"])
            self._build_for(self._data)
            return
        given = feeding.given_data(self.trainer, stage)
        if self._fitted is None and isinstance(given, TaskDataModule):
            self._data = given  # a checkpoint from before the end has no heads
        feeding.feed(self.trainer, stage, given, lambda: self._finished().schema)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """`step` moves the weights. This never gets a gradient; Lightning counts steps by it."""
        return torch.optim.SGD([self.position], lr=0.0)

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
        self._learner = Learner(self.prior, self.inference, schedule, recalled)
        self._generator = torch.Generator(self.device).manual_seed(settings["seed"] + 1)
        if self._state is None or self._state.step != self.global_step:
            self._state, self._draws = initial_state(self.position.detach().clone()), []
        else:
            self._state = State(self._state.step, *map(self._like_position, self._state[1:]))
            self._draws = list(map(self._like_position, self._draws))
            # Generators on different kinds of device have states of different sizes.
            saved = self._noise_state
            if saved is not None and saved.shape == self._generator.get_state().shape:
                self._generator.set_state(saved.cpu())
        data.stream.count = self._state.step
        self._monitor = Monitor(self._learner, self._state, data.corpus)

    def training_step(self, batch: Batch) -> None:
        assert self._state is not None and self._learner is not None
        schedule, self._fitted = self._learner.schedule, None
        if batch.inputs.dtype != self.position.dtype:
            batch = batch.to(self.device, self.position.dtype)
        with self._seeded(self._state.step):
            self._state, diagnostics = step(self._learner, self._state, batch, self._generator)
        self.position.data = self._state.refuge
        self.optimizers().step()  # type: ignore[union-attr]
        self._monitor.add(diagnostics, len(batch.inputs))
        if schedule.keeps(self._state.step):
            self._draws = [*self._draws, self._state.refuge][-schedule.draws :]
        if is_logging_step(self.trainer) or self._state.step == schedule.steps:
            self.log_dict(self._monitor.flush(self._state), batch_size=1)

    def on_train_end(self) -> None:
        self._finished()

    def validation_step(self, batch: tuple[Batch, Batch] | feeding.Rows) -> None:
        """While fitting this scores the current weights alone, and afterwards the whole model."""
        if isinstance(batch, feeding.Rows):
            return self._score("val", batch)
        assert self._data is not None
        weights = {k: w.detach().double() for k, w in self.prior.weights(self.position).items()}
        train, scored = (part.to(self.device, torch.float64) for part in batch)
        heads = self.inference.fit(weights, train).heads
        mixture = self.inference.predict(weights, scored, heads)
        losses = -predictive.log_density(mixture, scored.labels[scored.mask.bool()])
        loss = losses.mean() + math.log(self._data.corpus.schema.label.scale)
        self.log(f"{self._data.monitor}/log_loss", loss, batch_size=len(losses))

    def test_step(self, batch: feeding.Rows) -> None:
        self._score("test", batch)

    def predict_step(self, batch: feeding.Rows) -> pd.DataFrame:
        """The columns of `FittedModel.predict`, indexed by the rows' positions in the data."""
        with torch.autocast("cpu", enabled=False):
            answers = replace(self.fitted, schema=batch.schema).predict_table(batch.table)
        return answers.set_axis(answers.index - 1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Tensors and plain containers only, so that it loads under `weights_only`."""
        learner, state = self._learner, self._state
        ended = (
            learner and state and (state.step >= learner.schedule.steps or self.trainer.should_stop)
        )
        checkpoint["ldr"] = {
            "structure": self._structure,
            "state": state and state._asdict(),
            "draws": self._draws,
            "noise": self._generator.get_state() if learner else self._noise_state,
            "model": to_plain(self._finished()) if ended or self._fitted else None,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["ldr"]
        structure, model = saved["structure"], saved["model"]
        if self._structure is None:
            custom = self._custom[0] if self._custom else None
            self._build(structure, Architecture.from_json(structure["architecture"], custom))
        self._check_structure(structure)
        if backbone := self.inference.architecture.backbone:
            # The prior is centred on the weights that the run began with.
            state = checkpoint["state_dict"].items()
            own = {k.removeprefix("backbone.module."): x for k, x in state if k != "position"}
            backbone.restore(own, structure["trained"])
            self._build(structure, self.inference.architecture)
        self._state = saved["state"] and State(**saved["state"])
        self._learner, self._draws, self._noise_state = None, saved["draws"], saved["noise"]
        module = backbone.module if backbone and backbone.kind == "custom" else None
        self._fitted = model and FittedModel(**vars(from_plain(model, module)))

    def _build_for(self, data: TaskDataModule) -> None:
        architecture, corpus = self.architecture_for(data), data.corpus
        structure = {
            "architecture": architecture.to_json(),
            "trained": list(architecture.backbone.centres()) if architecture.backbone else [],
            "columns": list(corpus.schema.columns),
            "tasks": len(corpus.train),
            "chains": self.hparams["chains"] or defaults.chains(corpus),
            "intercept": data.intercept,
            "coding": corpus.schema.fingerprint(),
        }
        if self._structure is None:
            self._build(structure, architecture)
            if recalled := continuation.recalled(data.init, corpus, self.prior, self.position):
                self.position.data = recalled.position
        self._check_structure(structure)

    def _check_structure(self, structure: dict[str, Any]) -> None:
        if structure != self._structure:
            raise LDRError("This module or checkpoint was built for other data or sizes.")

    def _build(self, structure: dict[str, Any], architecture: Architecture) -> None:
        """Make the weights, once the data or a checkpoint has given their sizes."""
        self._structure, settings = structure, self.hparams
        self.backbone = architecture.backbone
        self.inference = HeadInference(
            architecture, settings["posterior"], settings["solver_steps"]
        )
        self.prior = Prior(
            architecture,
            tuple(structure["columns"]),
            structure["tasks"],
            settings["covariance"],
            settings["hyperprior"],
            settings["deviation"],
            structure["intercept"],
        )
        generator = torch.Generator().manual_seed(settings["seed"])
        self.position = nn.Parameter(self.prior.initial_position(structure["chains"], generator))

    def _finished(self) -> FittedModel:
        if self._fitted is None and self._state is not None and self._data is not None:
            if self.hparams["hyperposterior"] == "sampled" and not self._draws:
                log.warning("Training stopped before its first draw, so the last weights are used.")
            settings = {name: np.asarray(self.hparams[name]).item() for name in _METHOD}
            settings["chains"] = len(self.position)
            with torch.inference_mode(False), self._seeded(self._state.step):
                self._build_for(self._data)
                draws = list(map(self._like_position, self._draws)) or [self.position.data]
                self._fitted = finish(
                    self._data, self.prior, self.inference, draws, settings, self.progress
                )
        return self.fitted

    def _like_position(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.position) if tensor.is_floating_point() else tensor.to(self.device)

    @contextmanager
    def _seeded(self, number: int) -> Iterator[None]:
        """A backbone's dropout follows the seed and the step, not the global generator."""
        cuda = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(cuda, enabled=self.backbone is not None):
            if self.backbone is not None:
                seed = hash((self.hparams["seed"], number)) % 2**32
                torch.default_generator.manual_seed(seed)
                for device in cuda:
                    torch.cuda.default_generators[device.index].manual_seed(seed)
            yield

    def _score(self, split: str, batch: feeding.Rows) -> None:
        model, examples = replace(self.fitted, schema=batch.schema), batch.examples
        assert examples is not None
        with torch.autocast("cpu", enabled=False):
            overall = score(model, examples, split, in_sample=False).overall
        metrics = {f"{split}/{k}": overall[k] for k in ("log_loss", "accuracy") if k in overall}
        self.log_dict(metrics, batch_size=overall["rows"])


def _check_settings(settings: Any) -> None:
    choices = {
        "covariance": COVARIANCES,
        "hyperprior": HYPERPRIORS,
        "posterior": tuple(SOLVERS),
        "hyperposterior": ("sampled", "point"),
        "sharing": SHARINGS,
    }
    for name, allowed in choices.items():
        check_choice(name, settings[name], allowed)
    if settings["backbone"] not in (None, "tanh", *BUILT_IN):
        raise LDRError(
            f"backbone must be tanh, conv, mlp or an nn.Module; got {settings['backbone']!r}."
        )
    for name in ("hidden", "solver_steps", "draws", "chains"):
        check_at_least(name, settings[name], 1)
    for name in ("features", "direct_inputs", "learning_rate", "deviation", "megabytes", "seed"):
        check_at_least(name, settings[name], 0)
    if settings["seed"] >= 2**63:
        raise LDRError("seed must be below 2**63.")
    if settings["deviation"] is not None and settings["sharing"] != "soft":
        raise LDRError("deviation applies to sharing=soft only.")
    if settings["hyperprior"] == "flat" and settings["hyperposterior"] == "sampled":
        raise LDRError(
            "A flat hyperprior leaves no proper posterior to sample. Use hyperposterior=point."
        )
