"""What a run computes for each batch while it trains."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from jaxtyping import Float
from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from torch import Tensor

from ldr.errors import LDRError
from ldr.inference.arithmetic import tf32
from ldr.inference.dynamics import Schedule, State
from ldr.inference.graphs import CudaRecorder, Graphs
from ldr.memory import memory_advice
from ldr.nn.gradient import Diagnostics, weighted_evidence
from ldr.nn.store import HeadSizes
from ldr.ragged.batch import Batch
from ldr.settings import ModuleSettings
from ldr.training import continuation, defaults, hardware, step
from ldr.training.coordinates import Coordinates, FlatView
from ldr.training.datamodule import TaskDataModule
from ldr.training.jitter import Jitter
from ldr.training.monitor import Monitor
from ldr.training.run import Run
from ldr.training.trajectory import Trajectory

log = logging.getLogger(__name__)

ENDLESS = sys.maxsize
"""The steps of a run that only a callback ends."""

_LARGE_BACKBONE = 5_000_000


class Slope(NamedTuple):
    """Each chain's log posterior, and its gradient."""

    value: Float[Tensor, " c"]
    gradient: Float[Tensor, "c p"]


class Loop:
    """What exists only while a run trains."""

    def __init__(
        self, run: Run, data: TaskDataModule, settings: ModuleSettings, trainer: Trainer
    ) -> None:
        context, done = hardware.context(trainer), trainer.global_step
        if len(set(context.gather(data.dataset.train.offsets.tobytes()))) > 1:
            raise LDRError("Give every process all of the data. The module shares out the tasks.")
        if len(set(context.gather(repr(run.structure["architecture"])))) > 1:
            raise LDRError(
                "The processes chose different models. Give each the same data and settings; and "
                "if their processors differ, set grids=0 and let the heads see all inputs or none."
            )
        position, encoder = run.position.detach(), run.network.encoder
        schedule = _schedule(run, data, settings, trainer)
        if schedule.sampled and encoder.custom and run.prior.size > _LARGE_BACKBONE:
            log.warning(
                f"Sampling {run.prior.size:,} weights takes many copies of them. To fine-tune a "
                "large backbone, use hyperposterior=point."
            )
        earlier = continuation.laplace_prior(data.init, data.dataset, run.prior, position)
        self.learner = step.Learner(run.prior, schedule, earlier, context)
        self._tuned_prior = continuation.tuned_prior(data.init, data.dataset, encoder)
        new = not (run.batches or data.init)
        sample = map(data.stream.batch, range(data.stream.per_pass if new else 0))
        encoder.prepare(len(data.table), (batch.inputs.to(position) for batch in sample))

        data.stream.count = run.batches = run.batches if done else 0
        if not done or run.trajectory.state.step != done:
            run.trajectory = Trajectory.starting_at(position)
        run.trajectory.continue_on(position, settings.seed)
        self.rows = len(data.dataset.train.labels)
        self.monitor = Monitor(self.learner, run.trajectory.state, self.rows)
        captured = settings.cuda_graphs and position.is_cuda and encoder.pure
        self._graphs = Graphs(CudaRecorder()) if captured else None
        self.run, self._seed = run, settings.seed
        if isinstance(run.held, Coordinates):
            self.coordinates = FlatView(run.held)

    def log_posterior(self, batch: Batch, position: Tensor) -> Slope:
        """Over the batches of all the ranks, for an optimiser of ours that is stepped by hand."""
        with self._working_on(batch, position) as batch:
            found = self._evaluate(position, batch)
        value, gradient, diagnostics = step.averaged(self.learner.context, *found)
        self._note(diagnostics, batch)
        return Slope(value, gradient)

    def loss(self, batch: Batch) -> Float[Tensor, ""]:
        """For an optimiser: the negative log posterior for each row, summed over any restarts."""
        position = self.run.position if self._tuned_prior else self.coordinates.read()
        with self._working_on(batch, position) as batch:
            if self._tuned_prior:
                loss, diagnostics = self._loss_by_autograd(position, batch)
            else:  # compiled kernels and CUDA graphs give the gradient with the value
                value, gradient, diagnostics = self._evaluate(position, batch)
                factor = self._factor(diagnostics)
                loss = self.coordinates.attach((value * factor).sum(), gradient * factor[:, None])
        self._note(step.averaged(self.learner.context, diagnostics)[0], batch)
        return loss

    def move(self, schedule: Schedule, position: Tensor, slope: Slope) -> State:
        """Take the chains uphill from this position."""
        trajectory = self.run.trajectory
        trajectory.state = trajectory.state._replace(position=position)
        trajectory.advance(self.run.prior, schedule, *slope, self._graphs)
        self.monitor.state = trajectory.state
        return trajectory.state

    def end(self) -> None:
        """Say so, if the sampler was stopped too soon to have sampled."""
        schedule, done = self.learner.schedule, self.run.trajectory.state.step
        if schedule.sampled and done <= schedule.settled < schedule.steps:
            sampled = done > schedule.optimising
            log.warning(
                f"Training stopped at step {done:,}, within the sampler's burn-in of "
                f"{schedule.settled:,}. The draws are recent weights, and "
                + (
                    "may understate their uncertainty."
                    if sampled
                    else "have none of their uncertainty."
                )
            )

    @contextmanager
    def backward(self) -> Iterator[None]:
        """The conditions that the forward pass had."""
        with memory_advice("in a training step", hardware.SMALLER_STEP), self._arithmetic():
            yield

    @contextmanager
    def _working_on(self, batch: Batch, position: Tensor) -> Iterator[Batch]:
        encoder, keys = self.run.network.encoder, (self.run.batches, self.learner.context.rank)
        encoder.check_frozen()
        with (
            hardware.seeded(encoder, position.device, self._seed, *keys),
            memory_advice("in a training step", hardware.SMALLER_STEP),
        ):
            same = batch.inputs.dtype == position.dtype
            yield batch if same else batch.to(position.device, position.dtype)

    def _evaluate(self, position: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Diagnostics]:
        jitter = Jitter(self.run.prior, position, self._seed, self.run.batches)
        value, gradient, found = step.evaluate(self.learner, jitter.position, batch, self._graphs)
        return jitter.elbo(value), jitter.elbo_gradient(gradient), found

    def _loss_by_autograd(self, position: Tensor, batch: Batch) -> tuple[Tensor, Diagnostics]:
        assert self._tuned_prior
        backbone = self._tuned_prior.log_density()  # first, so that its gradient is made last
        jitter = Jitter(self.run.prior, position, self._seed, self.run.batches)
        with self._arithmetic():
            evidence, diagnostics = weighted_evidence(self.run.prior, jitter.position, batch)
        value = jitter.elbo(step.with_prior(self.learner, jitter.position, evidence)[0])
        return ((value + backbone) * self._factor(diagnostics)).sum(), diagnostics

    def _factor(self, diagnostics: Diagnostics) -> Float[Tensor, " c"]:
        """From a log posterior to the loss. NaN where a head failed, to spoil the gradient too."""
        return (0 * diagnostics.evidence).sub_(1 / self.rows)

    def _arithmetic(self) -> AbstractContextManager[None]:
        built_in = self._tuned_prior and not self.run.network.encoder.custom
        return tf32() if built_in else nullcontext()

    def _note(self, diagnostics: Diagnostics, batch: Batch) -> None:
        self.run.batches, self.run.model = self.run.batches + 1, None
        self.monitor.add(diagnostics, len(batch.inputs) * self.learner.context.size)


def _schedule(
    run: Run, data: TaskDataModule, settings: ModuleSettings, trainer: Trainer
) -> Schedule:
    steps, draws = trainer.estimated_stepping_batches, _affordable_draws(run, settings.megabytes)
    # With these the steps are only an upper bound, and a share of that could be the whole run.
    may_stop = any(isinstance(x, EarlyStopping | Timer) for x in trainer.callbacks)  # type: ignore[attr-defined]
    usual = defaults.steps(data.stream, run.network, trainer.world_size, run.sized_for)
    return Schedule(
        steps=int(steps) if 0 <= steps < math.inf else ENDLESS,
        sampled=not run.point,
        learning_rate=settings.learning_rate,
        draws=max(1, min(settings.draws, draws) // len(run.position)),
        expected_steps=usual if may_stop else None,
    )


def _affordable_draws(run: Run, megabytes: float) -> int:
    """How many draws, each with a head for every task, fit the budget. One always does."""
    heads = run.structure["tasks"] * HeadSizes.of(run.network).numbers
    effects = sum(run.network.effects.sizes) * run.network.likelihood.outputs
    numbers = heads + run.prior.size + run.network.head_size**2 + 3 * effects  # and variances
    return max(1, int(megabytes * 1e6 // (4 * numbers)))
