"""The sampler and the default optimiser, as `torch.optim.Optimizer`s.

The state of their chains is the run's `Trajectory`, which a checkpoint holds beside its draws.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ldr.errors import LDRError
from ldr.inference.dynamics import ADAM_EPSILON, Schedule, rates_at
from ldr.nn.encoders.module import spread
from ldr.training.loop import Loop, Slope

USE_POINT = "Use hyperposterior='point', which is an ordinary module."
NO_LOSS = f"The sampler follows the model's posterior, and no loss. {USE_POINT}"


class Dynamics(Optimizer, ABC):
    """Its `lr` is in prior standard deviations."""

    loop: Loop
    """Set when training starts, since only then is the schedule known."""

    def __init__(self, parameters: Iterable[nn.Parameter], learning_rate: float) -> None:
        super().__init__(parameters, {"lr": learning_rate, "learning_rate": learning_rate})

    @abstractmethod
    def position(self) -> Tensor:
        """Where a closure is to evaluate the log posterior."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A run that is resumed with another `learning_rate` takes the new one."""
        super().load_state_dict(state_dict)
        if self.param_groups[0].get("learning_rate") != self.defaults["learning_rate"]:
            self.param_groups[0].update(self.defaults)


class Langevin(Dynamics):
    """Adam toward the mode, then underdamped Langevin dynamics. See `inference.dynamics`."""

    def step(self, closure: Callable[[], Slope]) -> Slope:  # type: ignore[override]
        """Like L-BFGS it needs a closure, since the chains stand a move ahead of the parameter."""
        loop, (group,) = self.loop, self.param_groups
        (parameter,) = group["params"]
        if group["lr"] != group["learning_rate"]:
            raise LDRError(f"The sampler sets its own step size, so lr cannot change. {USE_POINT}")
        if parameter.grad is not None:
            raise LDRError(NO_LOSS)
        if not parameter.requires_grad:
            raise LDRError(f"The sampler cannot freeze its position. {USE_POINT}")
        position, slope = self.position(), closure()
        parameter.data = loop.move(loop.learner.schedule, position, slope).last_finite
        return slope

    def position(self) -> Tensor:
        return self.loop.run.trajectory.state.position


class PriorAdam(Dynamics):
    """Adam, with steps in prior standard deviations that shrink to zero along half a cosine.

    After a gradient that is not finite, the coordinates go back a step and all steps are halved.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """From the gradients of the loss, unless the closure gives the log posterior's `Slope`."""
        slope = loss = closure() if closure else None
        loop, coordinates, position = self.loop, self.loop.coordinates, self.position()
        # The run ends where its loss is known to be finite, and so does not take its last move.
        last = loop.run.trajectory.state.step + 1 == loop.learner.schedule.steps
        if isinstance(slope, Slope):
            slope = Slope(slope.value, coordinates.unless_frozen(slope.gradient))
        else:
            # A loss that is not finite shows in its gradient.
            slope = Slope(torch.zeros_like(position[:, 0]), -loop.rows * coordinates.gradient())
            flat = set(coordinates.parameters.values())
            for group in () if last else self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None and parameter not in flat:
                        self._move(parameter, self._schedule(group))
        moved = loop.move(self._schedule(self.param_groups[0]), position, slope)
        coordinates.write(moved.last_finite if last else moved.position)
        return loss

    def position(self) -> Tensor:
        return self.loop.coordinates.read()

    def _schedule(self, group: dict[str, Any]) -> Schedule:
        usual = self.loop.learner.schedule
        same = group["lr"] == usual.learning_rate
        return usual if same else replace(usual, learning_rate=group["lr"])

    @torch.no_grad()
    def _move(self, parameter: nn.Parameter, schedule: Schedule) -> None:
        """The coordinates' step for a tensor in its own units, in place, as it may be large."""
        chains, own = self.loop.run.trajectory.state, self.state[parameter]
        if "mass" not in own:
            moments = {name: torch.zeros_like(parameter) for name in ("momentum", "mass")}
            saved = self.loop.run.moments.pop(parameter, {})
            own |= {"spread": spread(parameter), **moments}
            own |= {k: x.to(parameter) if isinstance(x, Tensor) else x for k, x in saved.items()}
        rates = rates_at(schedule, chains.step, torch.empty(0))
        mass_rate, momentum_rate, step_rate = rates.tolist()
        assert parameter.grad is not None
        gradient = parameter.grad.to_dense().nan_to_num(0, 0, 0)
        gradient *= -self.loop.rows * own["spread"]  # of the log posterior, in prior s.d.
        own["momentum"].lerp_(gradient, momentum_rate)
        own["mass"].lerp_(gradient.square_(), mass_rate)
        root = torch.sqrt(own["mass"], out=gradient).add_(ADAM_EPSILON)
        direction = torch.div(own["momentum"], root, out=root)
        parameter.addcmul_(direction, chains.step_size.min(), value=step_rate * own["spread"])
