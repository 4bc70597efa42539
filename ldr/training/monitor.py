"""Gathers diagnostics on the device, and reads them back only when it is time to log."""

import math
import time

import torch
from lightning import Trainer

from ldr.data.corpus import Corpus
from ldr.errors import LDRError
from ldr.inference.dynamics import State
from ldr.inference.step import Diagnostics, Learner
from ldr.model.architecture import Architecture, Weights

_PATIENCE = 20


def is_logging_step(trainer: Trainer, step: int) -> bool:
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return step % (interval or 50) == 0


def publish(trainer: Trainer, scalars: dict[str, float]) -> None:
    """To callbacks and loggers, as `log_dict` would. That takes as long as ten small steps."""
    tensors = {name: torch.tensor(value) for name, value in scalars.items()}
    trainer.callback_metrics.update(tensors)
    trainer.logged_metrics.update(tensors)
    for logger in trainer.loggers if trainer.log_every_n_steps else ():  # type: ignore[attr-defined]
        logger.log_metrics(scalars | {"epoch": trainer.current_epoch}, trainer.global_step - 1)
        logger.save()


class Monitor:
    def __init__(self, learner: Learner, state: State, corpus: Corpus) -> None:
        self._learner, self._rows = learner, len(corpus.train.labels)
        self._label_scale = corpus.schema.label.scale
        self._divergences, self._bad_steps = state.divergences, 0
        self._restart()

    def add(self, diagnostics: Diagnostics, rows: int) -> None:
        self._steps.append(diagnostics)
        self._seen += rows

    def flush(self, state: State) -> dict[str, float]:
        """Averages since the last call. Raises if the loss has stayed non-finite."""
        self._check_finite(state)
        evidence, residual, failures = (torch.cat(x) for x in zip(*self._steps, strict=True))
        values = {
            "train/evidence_per_row": evidence.nanmean() / self._rows - math.log(self._label_scale),
            "solver/residual": residual.nanmean(),
            "solver/cholesky_failures": failures.sum(),
            "dynamics/divergences": state.divergences.sum(),
            **_prior_scales(self._learner.prior.architecture, self._weights(state)),
        }
        if state.step > self._learner.schedule.optimising:
            values["dynamics/step_size"] = state.step_size.mean()
            values["dynamics/kinetic_temperature"] = state.temperature.mean()
        scalars = {name: float(value) for name, value in values.items()}
        seconds = time.perf_counter() - self._started
        scalars["speed/rows_per_second"] = self._seen / seconds
        scalars["speed/steps_per_second"] = len(self._steps) / seconds
        self._restart()
        return scalars

    def steady(self, state: State) -> bool:
        """Whether most of the steps since the last flush, and those just before, were finite."""
        recent = int((state.divergences - self._divergences).max())
        return not self._bad_steps and 2 * recent <= len(self._steps)

    def _restart(self) -> None:
        self._steps: list[Diagnostics] = []
        self._seen, self._started = 0, time.perf_counter()

    def _weights(self, state: State) -> Weights:
        return self._learner.prior.weights(state.refuge)

    def _check_finite(self, state: State) -> None:
        recent = int((state.divergences - self._divergences).max())
        self._divergences = state.divergences
        self._bad_steps = self._bad_steps + recent if 2 * recent >= len(self._steps) else 0
        if self._bad_steps >= min(_PATIENCE, self._learner.schedule.steps):
            raise LDRError(
                f"The loss was not finite in {self._bad_steps} recent steps, although each went "
                f"back and tried a shorter step, so training stopped at step {state.step}. "
                "Any checkpoint from before then is kept. Try a lower learning_rate, or full "
                "precision."
            )


def _prior_scales(architecture: Architecture, weights: Weights) -> dict[str, torch.Tensor]:
    """Root mean squares. Gaussian labels are standardised, and so are the scales that they set."""
    sizes = [architecture.features, architecture.direct, 1]
    features, direct, intercept = weights["head.factor"].norm(dim=-1).split(sizes, dim=-1)
    scales: Weights = {
        "head_features": features,
        "head_inputs": direct,
        "head_intercept": intercept,
    }
    others = {"layer1": "ldr.weight1", "layer2": "ldr.weight2"}
    others |= {"noise": "noise", "deviation": "deviation"}
    scales |= {title: weights[name] for title, name in others.items() if name in weights}
    return {f"prior/{name}": x.square().mean().sqrt() for name, x in scales.items() if x.numel()}
