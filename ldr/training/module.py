"""The LightningModule: it steps, logs and saves, and leaves the mathematics to `inference`."""

import math
from dataclasses import asdict
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from ldr.errors import LDRError, check_at_least, check_choice
from ldr.fitted.final_pass import affordable_draws, solve_heads
from ldr.fitted.model import FittedModel, Progress
from ldr.inference import predictive
from ldr.inference.dynamics import Schedule, State, initial_state
from ldr.inference.heads import SOLVERS, HeadInference
from ldr.inference.step import Learner, step
from ldr.model.architecture import SHARINGS, Architecture, Weights
from ldr.model.batch import Batch
from ldr.model.prior import COVARIANCES, HYPERPRIORS, Prior
from ldr.training import defaults
from ldr.training.datamodule import TaskDataModule
from ldr.training.monitor import Monitor, is_logging_step


class LDRModule(LightningModule):
    """Baxter's hierarchical model. Fit it on a `TaskDataModule`, then use `fitted`.

    Its sizes come from the data, and its schedule from the Trainer's `max_steps` or `max_epochs`.

    Args:
        hidden: Units in the LDR's hidden layer.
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
        self.save_hyperparameters(logger=False)
        _check_settings(self.hparams)
        self.automatic_optimization = False
        self.progress: Progress | None = None
        """Told how far the final pass has come."""
        self._structure: dict[str, Any] | None = None
        self._state: State | None = None
        self._draws: list[Tensor] = []
        self._noise_state: Tensor | None = None
        self._fitted: FittedModel | None = None

    @property
    def fitted(self) -> FittedModel:
        """The model that `Trainer.fit` left: it predicts and saves without Lightning."""
        if self._fitted is None:
            raise LDRError("This module has no heads yet. Call Trainer.fit on it first.")
        return self._fitted

    def architecture_for(self, data: TaskDataModule) -> Architecture:
        """The sizes that this module takes on that data."""
        chosen = (self.hparams[k] for k in ("hidden", "features", "direct_inputs", "sharing"))
        return defaults.architecture(data.corpus, *chosen)

    def setup(self, stage: str) -> None:
        if self.trainer.world_size > 1:
            raise LDRError("LDRModule trains on one device. Use Trainer(devices=1).")
        if self.trainer.strategy.root_device.type == "mps":
            raise LDRError("The heads need float64, which MPS lacks. Use accelerator='cpu'.")
        check_choice("precision", self.trainer.precision, self.PRECISIONS)
        corpus = self._data.corpus
        self._build(
            {
                "architecture": asdict(self.architecture_for(self._data)),
                "columns": list(corpus.schema.columns),
                "tasks": len(corpus.train),
                "chains": self.hparams["chains"] or defaults.chains(corpus),
                "intercept": corpus.base_logit,
            }
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """`step` moves the weights. This never gets a gradient; Lightning counts steps by it."""
        return torch.optim.SGD([self.position], lr=0.0)

    def on_train_start(self) -> None:
        steps, settings = self.trainer.estimated_stepping_batches, self.hparams
        if not math.isfinite(steps) or steps < 0:
            raise LDRError("The schedule needs an end. Give the Trainer max_steps or max_epochs.")
        draws = min(settings["draws"], affordable_draws(self.prior, settings["megabytes"]))
        schedule = Schedule(
            steps=int(steps),
            sampled=settings["hyperposterior"] == "sampled",
            learning_rate=settings["learning_rate"],
            draws=max(1, draws // len(self.position)),
        )
        self._learner = Learner(self.prior, self.inference, schedule)
        self._generator = torch.Generator(self.device).manual_seed(settings["seed"] + 1)
        if self._state is None or self._state.step != self.global_step:
            self._state, self._draws = initial_state(self.position.detach().clone()), []
            self._data.stream.count = 0
        else:
            self._state = State(self._state.step, *(x.to(self.device) for x in self._state[1:]))
            # Generators on different kinds of device have states of different sizes.
            saved = self._noise_state
            if saved is not None and saved.shape == self._generator.get_state().shape:
                self._generator.set_state(saved.cpu())
        self._monitor = Monitor(self._learner, self._state, self._data.corpus)

    def training_step(self, batch: Batch) -> None:
        assert self._state is not None
        schedule = self._learner.schedule
        self._state, diagnostics = step(self._learner, self._state, batch, self._generator)
        self.position.data = self._state.refuge
        self.optimizers().step()  # type: ignore[union-attr]
        self._monitor.add(diagnostics, len(batch.inputs))
        if schedule.keeps(self._state.step):
            self._draws = [*self._draws, self._state.refuge][-schedule.draws :]
        if is_logging_step(self.trainer) or self._state.step == schedule.steps:
            self.log_dict(self._monitor.flush(self._state), batch_size=1)

    def on_train_end(self) -> None:
        weights = self._weights(self._draws)
        self._fitted = solve_heads(self._data.corpus, self.inference, weights, self.progress)

    def validation_step(self, batch: tuple[Batch, Batch]) -> None:
        """While fitting this scores the current weights alone, and afterwards all the draws."""
        draws = [] if self.trainer.state.fn == "fit" else self._draws
        self._score(self._data.monitor, self._weights(draws), *batch)

    def test_step(self, batch: tuple[Batch, Batch]) -> None:
        self._score("test", self._weights(self._draws), *batch)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Tensors and plain containers only, so that it loads under `weights_only`."""
        running = hasattr(self, "_generator")
        checkpoint["ldr"] = {
            "structure": self._structure,
            "state": self._state and self._state._asdict(),
            "draws": self._draws,
            "noise": self._generator.get_state() if running else self._noise_state,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["ldr"]
        self._build(saved["structure"])
        self._state = saved["state"] and State(**saved["state"])
        self._draws, self._noise_state = saved["draws"], saved["noise"]

    @property
    def _data(self) -> TaskDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, TaskDataModule):
            raise LDRError("LDRModule needs a TaskDataModule: trainer.fit(module, datamodule=...).")
        return data

    def _build(self, structure: dict[str, Any]) -> None:
        """Make the weights, once the data or a checkpoint has given their sizes."""
        if self._structure is not None:
            if structure != self._structure:
                raise LDRError("This module or checkpoint was built for other data or sizes.")
            return
        self._structure, settings = structure, self.hparams
        architecture = Architecture(**structure["architecture"])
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

    @torch.no_grad()
    def _weights(self, draws: list[Tensor]) -> Weights:
        positions = [draw.to(self.device) for draw in draws] or [self.position.detach()]
        return self.prior.weights(torch.cat(positions))

    def _score(self, split: str, weights: Weights, train: Batch, scored: Batch) -> None:
        weights = {name: weight.double() for name, weight in weights.items()}
        train, scored = (batch.to(self.device, torch.float64) for batch in (train, scored))
        heads = self.inference.fit(weights, train).heads
        mixture = self.inference.predict(weights, scored, heads)
        loss = -predictive.log_density(mixture, scored.labels[scored.mask.bool()]).mean()
        loss = loss + math.log(self._data.corpus.schema.label.scale)
        self.log(f"{split}/log_loss", loss, batch_size=len(scored.inputs))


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
