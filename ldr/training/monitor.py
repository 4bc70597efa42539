"""Gathers diagnostics on the device, and reads them back only when it is time to log."""

import time

import torch
from lightning import Trainer

from ldr.errors import LDRError
from ldr.inference.dynamics import State
from ldr.likelihoods.base import Weights
from ldr.likelihoods.extras import group_key
from ldr.nn.effects import SCALES
from ldr.nn.gradient import Diagnostics
from ldr.nn.network import Network
from ldr.training.step import Learner

_PATIENCE = 20
_LAYERS = {"layer1": "ldr.weight1", "layer2": "ldr.weight2"}


def is_logging_step(trainer: Trainer, step: int) -> bool:
    """Diagnostics are read back, and so checked, even if the Trainer logs nothing."""
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return step % (interval or 50) == 0


def publish(trainer: Trainer, step: int, scalars: dict[str, float]) -> None:
    """To callbacks and loggers, as `log_dict` would. That takes as long as ten small steps."""
    tensors = {name: torch.tensor(value) for name, value in scalars.items()}
    trainer.callback_metrics.update(tensors)
    trainer.logged_metrics.update(tensors)
    for logger in trainer.loggers if trainer.log_every_n_steps else ():  # type: ignore[attr-defined]
        logger.log_metrics(scalars | {"epoch": trainer.current_epoch}, step - 1)
        logger.save()


class Monitor:
    """Averages a run's diagnostics, and stops it if its loss stays non-finite."""

    def __init__(self, learner: Learner, state: State, training_rows: int) -> None:
        self._learner, self._rows = learner, training_rows
        self.state = state
        """Of the chains, which a user's optimiser never moves."""
        self._divergences, self._bad_steps = state.divergences, 0
        self._restart()

    def add(self, diagnostics: Diagnostics, rows: int) -> None:
        """Note a batch of so many rows."""
        self._steps.append(diagnostics)
        self._seen += rows

    def flush(self, position: torch.Tensor, step: int) -> dict[str, float]:
        """Averages since the last call. Raises if the loss has stayed non-finite."""
        state, prior = self.state, self._learner.prior
        self._check_finite(step)
        evidence, residual, failures = (torch.cat(x) for x in zip(*self._steps, strict=True))
        values = {
            "train/evidence_per_row": evidence.nanmean() / self._rows,
            "solver/residual": residual.nanmean(),
            "solver/cholesky_failures": failures.sum(),
            "dynamics/divergences": state.divergences.sum(),
            **_prior_scales(prior.network, prior.weights(position)),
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

    @property
    def steady(self) -> bool:
        """Whether most of the steps since the last flush, and those just before, were finite."""
        return not self._bad_steps and 2 * self._not_finite() <= len(self._steps)

    def _restart(self) -> None:
        self._steps: list[Diagnostics] = []
        self._seen, self._started = 0, time.perf_counter()

    def _not_finite(self) -> int:
        """The worst chain's steps since the last flush."""
        if not self._steps:
            return 0
        losses = (~torch.stack([step.evidence for step in self._steps]).isfinite()).sum(0)
        return int(max(losses.max(), (self.state.divergences - self._divergences).max()))

    def _check_finite(self, step: int) -> None:
        recent = self._not_finite()
        self._divergences = self.state.divergences
        self._bad_steps = self._bad_steps + recent if 2 * recent >= len(self._steps) else 0
        if self._bad_steps >= min(_PATIENCE, self._learner.schedule.steps):
            raise LDRError(
                f"The loss was not finite in {self._bad_steps} recent steps, so training stopped "
                f"at step {step}. Any checkpoint from before then is kept. Try a lower "
                "learning_rate, or full precision."
            )


def _prior_scales(network: Network, weights: Weights) -> dict[str, torch.Tensor]:
    """Root mean squares, in the units of the encoded labels."""
    groups = weights["head.factor"].norm(dim=-1).split([network.features, network.direct, 1], -1)
    scales = dict(zip(("head_features", "head_inputs", "head_intercept"), groups, strict=True))
    scales |= {title: weights[name] for title, name in _LAYERS.items() if name in weights}
    scales |= {name: weight for name, weight in weights.items() if "." not in name}
    if network.effects:
        terms = [f"grid{i}" for i in range(len(network.effects.grids))]
        terms += map(group_key, range(len(network.effects.levels)))
        terms += [f"inner_grid{i}" for i in range(len(network.effects.inner))]
        scales |= dict(zip(terms, weights[SCALES].unbind(1), strict=True))
    return {f"prior/{name}": x.square().mean().sqrt() for name, x in scales.items() if x.numel()}
