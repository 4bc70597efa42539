"""Where the chains stand and what they have kept: all that resuming needs, besides the data."""

from typing import Any, Self

import torch
from torch import Tensor

from ldr.inference.dynamics import State, initial_state
from ldr.inference.graphs import Graphs
from ldr.nn.gradient import Diagnostics
from ldr.ragged.batch import Batch
from ldr.training.step import Learner, step

# Checkpoints keep the name that the first release gave the last finite position.
_SAVED_FIELDS = [{"last_finite": "refuge"}.get(name, name) for name in State._fields]


class Trajectory:
    """The chains' state, the positions kept as draws, and the state of their noise."""

    def __init__(self, state: State, draws: list[Tensor], noise: Tensor | None = None) -> None:
        self.state, self.draws = state, draws
        self._noise = noise
        self._generator: torch.Generator | None = None

    @classmethod
    def starting_at(cls, position: Tensor) -> Self:
        """Before its first step."""
        return cls(initial_state(position.detach().clone()), [])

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
        """Take a step, and keep a draw if one is due."""
        self.state, diagnostics = step(learner, self.state, batch, self._generator, graphs)
        if learner.schedule.keeps(self.state.step):
            self.draws = [*self.draws, self.state.last_finite][-learner.schedule.draws :]
        return diagnostics

    def to_plain(self) -> dict[str, Any]:
        """For a checkpoint."""
        state = dict(zip(_SAVED_FIELDS, self.state, strict=True))
        return {"state": state, "draws": self.draws, "noise": self._noise_state()}

    @classmethod
    def from_plain(cls, saved: dict[str, Any]) -> Self:
        """The inverse of `to_plain`."""
        return cls(
            State(*(saved["state"][name] for name in _SAVED_FIELDS)), saved["draws"], saved["noise"]
        )

    def _noise_state(self) -> Tensor | None:
        return self._generator.get_state() if self._generator else self._noise


class StepCounter(torch.optim.Optimizer):
    """Lightning counts steps by an optimiser's, and the weights are moved by the `Trajectory`."""

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if closure:
            closure()

    step.hooked = True  # type: ignore[attr-defined]  # or torch wraps it in its slow profiler
