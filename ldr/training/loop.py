"""Taking a run's steps."""

import math

from ldr.errors import LDRError
from ldr.inference.distributed import DistributedContext
from ldr.inference.dynamics import Schedule
from ldr.inference.graphs import CudaRecorder, Graphs
from ldr.memory import memory_advice
from ldr.nn.store import HeadSizes
from ldr.ragged.batch import Batch
from ldr.settings import ModuleSettings
from ldr.training import continuation, hardware
from ldr.training.datamodule import TaskDataModule
from ldr.training.monitor import Monitor
from ldr.training.run import Run
from ldr.training.step import Learner
from ldr.training.trajectory import Trajectory


class Loop:
    """What exists only while a run trains, from step `done` to step `steps`."""

    def __init__(
        self,
        run: Run,
        data: TaskDataModule,
        settings: ModuleSettings,
        context: DistributedContext,
        done: int,
        steps: float,
    ) -> None:
        if not math.isfinite(steps) or steps < 0:
            raise LDRError("The schedule needs an end. Give the Trainer max_steps or max_epochs.")
        draws = min(settings.draws, _affordable_draws(run, settings.megabytes))
        schedule = Schedule(
            steps=int(steps),
            sampled=settings.hyperposterior == "sampled",
            learning_rate=settings.learning_rate,
            draws=max(1, draws // len(run.position)),
        )
        earlier = continuation.laplace_prior(data.init, data.dataset, run.prior, run.position)
        self.learner = Learner(run.prior, schedule, earlier, context)
        if not done or run.trajectory.state.step != done:
            run.trajectory = Trajectory.starting_at(run.position)
        run.trajectory.continue_on(run.position, settings.seed)
        self.monitor = Monitor(self.learner, run.trajectory.state, len(data.dataset.train.labels))
        captured = settings.cuda_graphs and run.position.is_cuda and run.network.encoder.pure
        self._graphs = Graphs(CudaRecorder()) if captured else None
        self._run, self._seed = run, settings.seed

    def step(self, batch: Batch) -> int:
        """Returns the number of steps done."""
        run, context = self._run, self.learner.context
        position, trajectory, run.model = run.position, run.trajectory, None
        keys = self._seed, trajectory.state.step, context.rank
        with (
            hardware.seeded(run.network.encoder, position.device, *keys),
            memory_advice("in a training step", hardware.SMALLER_STEP),
        ):
            if batch.inputs.dtype != position.dtype:
                batch = batch.to(position.device, position.dtype)
            diagnostics = trajectory.advance(self.learner, batch, self._graphs)
        position.data = trajectory.state.last_finite
        self.monitor.add(trajectory.state, diagnostics, len(batch.inputs) * context.size)
        return trajectory.state.step


def _affordable_draws(run: Run, megabytes: float) -> int:
    """How many draws, each with a head for every task, fit the budget. One always does."""
    heads = run.structure["tasks"] * HeadSizes.of(run.network).numbers
    numbers = heads + run.prior.size + run.network.head_size**2
    return max(1, int(megabytes * 1e6 // (4 * numbers)))
