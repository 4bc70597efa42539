"""Where the chains stand and what they have kept: all that resuming needs, besides the data."""

from typing import Any, Self

import torch
from torch import Tensor

from ldr.inference.dynamics import Schedule, State, initial_state
from ldr.inference.graphs import Graphs
from ldr.nn.prior import ModelPrior
from ldr.training.step import moved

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

        def placed(x: Tensor) -> Tensor:
            return x.to(position) if x.is_floating_point() else x.to(position.device)

        self.state = State(self.state.step, *map(placed, self.state[1:]))
        self.draws, noise = list(map(placed, self.draws)), self._noise_state()
        self._generator = torch.Generator(position.device).manual_seed(seed + 1)
        # Generators on different kinds of device have states of different sizes.
        if noise is not None and noise.shape == self._generator.get_state().shape:
            self._generator.set_state(noise.cpu())

    def advance(
        self,
        prior: ModelPrior,
        schedule: Schedule,
        value: Tensor,
        gradient: Tensor,
        graphs: Graphs | None,
    ) -> None:
        """Take a step up this log posterior, and keep a draw if one is due."""
        self.state = moved(prior, schedule, self.state, value, gradient, self._generator, graphs)
        if schedule.keeps(step := self.state.step) or schedule.keeps_for_now(step):
            # In the first steps of the burn-in, only the later half are worth having.
            most = schedule.draws if step > schedule.burn_in else min(schedule.draws, -(-step // 2))
            self.draws = [*self.draws, self.state.last_finite][-most:]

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
