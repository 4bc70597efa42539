"""The sampler and the default optimiser, as `torch.optim.Optimizer`s.

The state of their chains is the run's `Trajectory`, which a checkpoint holds beside its draws.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, cast

import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from ldr.errors import LDRError
from ldr.inference.dynamics import ADAM_EPSILON, Schedule, rates_at
from ldr.nn.encoders.module import spread
from ldr.training.loop import Loop
from ldr.training.run import Run

_USE_POINT = "Use hyperposterior='point', which is an ordinary module."


class _Dynamics(Optimizer):
    """Its `lr` is in prior standard deviations."""

    loop: Loop
    """Set when training starts, since only then is the schedule known."""

    def __init__(self, parameters: Iterable[nn.Parameter], learning_rate: float) -> None:
        super().__init__(parameters, {"lr": learning_rate, "learning_rate": learning_rate})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A run that is resumed with another `learning_rate` takes the new one."""
        super().load_state_dict(state_dict)
        if self.param_groups[0].get("learning_rate") != self.defaults["learning_rate"]:
            self.param_groups[0].update(self.defaults)


class Langevin(_Dynamics):
    """Adam toward the mode, then underdamped Langevin dynamics. See `inference.dynamics`."""

    def step(self, closure: Callable[[], Tensor]) -> Tensor:  # type: ignore[override]
        """The closure gives each chain's negative log posterior, and leaves its gradient."""
        (group,) = self.param_groups
        (position,) = group["params"]
        if group["lr"] != group["learning_rate"]:
            raise LDRError(f"The sampler sets its own step size, so lr cannot change. {_USE_POINT}")
        if position.grad is not None:
            raise LDRError(f"The sampler follows the model's posterior, and no loss. {_USE_POINT}")
        loss = closure()
        gradient, position.grad = cast(Tensor, position.grad), None
        position.data = self.loop.move(self.loop.learner.schedule, -loss, -gradient).last_finite
        return loss


class PriorAdam(_Dynamics):
    """Adam, with steps in prior standard deviations that shrink to zero along half a cosine.

    After a gradient that is not finite, the coordinates go back a step and all steps are halved.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """From the gradients of the negative log posterior for each row."""
        loss = closure() if closure else None
        loop, coordinates = self.loop, self.loop.coordinates
        flat = set(map(id, coordinates.parameters.values()))
        # The run ends where its loss is known to be finite, and so does not take its last move.
        last = loop.run.trajectory.state.step + 1 == loop.learner.schedule.steps
        for group in () if last else self.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in flat and parameter.grad is not None:
                    self._move(parameter, self._schedule(group))
        position, gradient = coordinates.read(), coordinates.gradient().mul_(-loop.rows)
        value = position.new_zeros(len(position))  # the gradient shows a loss that is not finite
        moved = loop.move(self._schedule(self.param_groups[0]), value, gradient, position)
        coordinates.write(moved.last_finite if last else moved.position)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Without the profiler's record, which takes a twentieth of a small step."""
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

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
        mass_rate, momentum_rate, step_rate = rates_at(
            schedule, chains.step, torch.empty(0)
        ).tolist()
        assert parameter.grad is not None
        gradient = (
            parameter.grad.to_dense().nan_to_num(0, 0, 0).mul_(-self.loop.rows * own["spread"])
        )
        own["momentum"].lerp_(gradient, momentum_rate)
        own["mass"].lerp_(gradient.square_(), mass_rate)
        root = torch.sqrt(own["mass"], out=gradient).add_(ADAM_EPSILON)
        direction = torch.div(own["momentum"], root, out=root)
        parameter.addcmul_(direction, chains.step_size.min(), value=step_rate * own["spread"])


def check_trainer(trainer: Trainer, sampled: bool) -> None:
    """Before Lightning's own check, whose advice does not apply."""
    if sampled and trainer.gradient_clip_val:
        raise LDRError(f"Clipped gradients would bias the sampler's draws. {_USE_POINT}")
    if sampled and trainer.accumulate_grad_batches != 1:
        raise LDRError(
            "The sampler takes a step for each batch, and cannot accumulate gradients. Raise the "
            "data's batch_rows, or use hyperposterior='point'."
        )


def attach(trainer: Trainer, loop: Loop, given_backbone: object) -> None:
    """Refuse optimisers that cannot train this run, and tell ours of the loop."""
    if loop.run.point:
        _check_parameters(trainer, loop.run, given_backbone)
    elif [type(x) for x in trainer.optimizers] != [Langevin] or trainer.lr_scheduler_configs:
        raise LDRError(f"The sampler takes no optimiser or scheduler of yours. {_USE_POINT}")
    elif trainer.lightning_module.automatic_optimization:
        raise LDRError(f"The sampler needs automatic_optimization off. {_USE_POINT}")
    for optimiser in trainer.optimizers:
        if isinstance(optimiser, _Dynamics):
            optimiser.loop = loop


def detach(trainer: Trainer) -> None:
    """Let go of the loop and of the last gradients."""
    for optimiser in trainer.optimizers:
        vars(optimiser).pop("loop", None)
        optimiser.zero_grad()


def drop_bad_gradients(optimiser: Optimizer) -> None:
    """Zero what is not finite, unless the optimiser can recover from it."""
    for group in () if isinstance(optimiser, _Dynamics) else optimiser.param_groups:
        for gradient in (parameter.grad for parameter in group["params"]):
            if gradient is not None and not gradient.is_sparse:
                gradient.nan_to_num_(0, 0, 0)


def _check_parameters(trainer: Trainer, run: Run, given_backbone: object) -> None:
    held = {
        x for each in trainer.optimizers for group in each.param_groups for x in group["params"]
    }
    given = given_backbone.parameters() if isinstance(given_backbone, nn.Module) else ()
    copied = held.isdisjoint(run.network.encoder.exposed().parameters()) and held.intersection(
        given
    )
    if copied or held.isdisjoint(run.as_module().parameters()):
        raise LDRError(
            "Make your optimiser in configure_optimizers, from self.parameters() or "
            "self.backbone.parameters(). What is trained is a copy of the backbone that you gave."
        )
