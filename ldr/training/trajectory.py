"""Where the chains stand and what they have kept: all that resuming needs, besides the data."""

from typing import Any, Self

import torch
from torch import Tensor

from ldr.inference.dynamics import State
from ldr.inference.graphs import Graphs
from ldr.inference.step import Diagnostics, Learner, step
from ldr.model.batch import Batch


class Trajectory:
    def __init__(self, state: State, draws: list[Tensor], noise: Tensor | None = None) -> None:
        self.state, self.draws = state, draws
        self._noise = noise
        self._generator: torch.Generator | None = None

    def continue_on(self, position: Tensor, seed: int) -> None:
        """Take the device and dtype of `position`, which a checkpoint's need not have."""

        def moved(x: Tensor) -> Tensor:
            return x.to(position) if x.is_floating_point() else x.to(position.device)

        self.state = State(self.state.step, *map(moved, self.state[1:]))
        self.draws, noise = list(map(moved, self.draws)), self._noise_state()
        self._generator = torch.Generator(position.device).manual_seed(seed + 1)
        # Generators on different kinds of device have states of different sizes.
        if noise is not None and noise.shape == self._generator.get_state().shape:
            self._generator.set_state(noise.cpu())

    def advance(self, learner: Learner, batch: Batch, graphs: Graphs | None) -> Diagnostics:
        self.state, diagnostics = step(learner, self.state, batch, self._generator, graphs)
        if learner.schedule.keeps(self.state.step):
            self.draws = [*self.draws, self.state.refuge][-learner.schedule.draws :]
        return diagnostics

    def to_plain(self) -> dict[str, Any]:
        return {"state": self.state._asdict(), "draws": self.draws, "noise": self._noise_state()}

    @classmethod
    def from_plain(cls, saved: dict[str, Any]) -> Self:
        return cls(State(**saved["state"]), saved["draws"], saved["noise"])

    def _noise_state(self) -> Tensor | None:
        return self._generator.get_state() if self._generator else self._noise


class StepCounter(torch.optim.Optimizer):
    """Lightning counts steps by an optimiser's, and the weights are moved by the `Trajectory`."""

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if closure:
            closure()

    step.hooked = True  # type: ignore[attr-defined]  # or torch wraps it in its slow profiler
