"""How the shared weights move: Adam toward the mode, then underdamped Langevin dynamics.

Positions are whitened by their prior, so no constant here depends on the data's units.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

_OPTIMISING, _BURN_IN = 0.1, 0.3  # shares of a sampler's steps
_FRICTION = 0.01  # the share of the momentum that a step replaces with noise
_MEMORY = 0.99
# A target of exactly one would shrink the step for ever.
_TARGET_TEMPERATURE = 1.1
# How fast the mass and the step size adapt. After the burn-in they only follow slow drift.
_ADAPTING, _SETTLED = (0.01, 0.02), (0.002, 0.005)
_FIRST_STEP = 0.1
_LARGEST_STEP = 0.15  # twice this biases the scales, before the temperature shows it
_LARGEST_KICK = 20.0


class State(NamedTuple):
    step: int
    position: Float[Tensor, "c p"]
    momentum: Float[Tensor, "c p"]
    mass: Float[Tensor, "c p"]
    """The running mean of the squared gradient."""
    step_size: Float[Tensor, "c 1"]
    temperature: Float[Tensor, "c 1"]
    """The running mean of the squared momentum: near one when the sampler is accurate."""
    refuge: Float[Tensor, "c p"]
    """The last position at which the loss was finite."""
    divergences: Int[Tensor, "c 1"]


@dataclass(frozen=True)
class Schedule:
    """Optimise, then sample. A point estimate only optimises, and keeps its last position."""

    steps: int
    sampled: bool
    learning_rate: float
    draws: int = 1
    """From each chain."""

    @property
    def optimising(self) -> int:
        return math.ceil(_OPTIMISING * self.steps) if self.sampled else self.steps

    @property
    def burn_in(self) -> int:
        return math.ceil(_BURN_IN * self.steps)

    def rate(self, step: int) -> float:
        return self.learning_rate * (1 + math.cos(math.pi * step / self.optimising)) / 2

    def keeps(self, step: int) -> bool:
        """Whether the position after `step` steps is a draw. They are evenly spaced to the end."""
        if not self.sampled or step <= self.burn_in:
            return False
        done, span = step - self.burn_in, self.steps - self.burn_in
        return done * self.draws // span > (done - 1) * self.draws // span


def initial_state(position: Float[Tensor, "c p"]) -> State:
    one = torch.ones_like(position[:, :1])
    momentum, mass = torch.zeros_like(position), torch.zeros_like(position)
    return State(0, position, momentum, mass, _FIRST_STEP * one, one, position, 0 * one.long())


def advance(
    state: State,
    schedule: Schedule,
    log_posterior: Float[Tensor, " c"],
    gradient: Float[Tensor, "c p"],
    optimisable: Float[Tensor, " p"],
    generator: torch.Generator | None,
) -> State:
    """Move uphill. A chain that has diverged goes back a step, at rest and with shorter steps."""
    square = gradient.square()
    good = (log_posterior.unsqueeze(-1) + square.sum(-1, keepdim=True)).isfinite()
    if state.step < schedule.optimising:
        moved = _adam(state, schedule, gradient * optimisable, square)
    else:
        moved = _langevin(state, schedule, gradient, square, generator)
    return State(
        step=state.step + 1,
        position=torch.where(good, moved.position, state.refuge),
        momentum=torch.where(good, moved.momentum, 0.0),
        mass=torch.where(good, moved.mass, state.mass),
        step_size=torch.where(good, moved.step_size, state.step_size / 2),
        temperature=torch.where(good, moved.temperature, state.temperature),
        refuge=torch.where(good, state.position, state.refuge),
        divergences=state.divergences + ~good,
    )


def _average(mean: Tensor, value: Tensor, count: int, memory: float) -> Tensor:
    """An exponential average of `count` earlier values and this one, free of start-up bias."""
    return torch.lerp(mean, value, (1 - memory) / (1 - memory ** (count + 1)))


def _adam(state: State, schedule: Schedule, gradient: Tensor, square: Tensor) -> State:
    mass = _average(state.mass, square, state.step, _MEMORY)
    momentum = _average(state.momentum, gradient, state.step, 0.9)
    rate = state.step_size * (schedule.rate(state.step) / _FIRST_STEP)  # lower after a divergence
    position = torch.addcdiv(state.position, rate * momentum, mass.sqrt() + 1e-8)
    return state._replace(position=position, momentum=momentum, mass=mass)


def _langevin(
    state: State,
    schedule: Schedule,
    gradient: Tensor,
    square: Tensor,
    generator: torch.Generator | None,
) -> State:
    """One BAOAB step with a diagonal mass; momenta are in units of sqrt(mass).

    In equilibrium the mean squared gradient is the mean curvature plus the batch noise, so as
    a mass it keeps both in check. What heat remains shows in the momenta, and sets the step size.
    """
    mass_rate, step_rate = _ADAPTING if state.step < schedule.burn_in else _SETTLED
    mass = torch.lerp(state.mass, square, mass_rate)
    scale = mass.clamp(min=1).rsqrt()  # the prior alone has curvature one
    noise = torch.empty_like(gradient).normal_(generator=generator)
    momentum = state.momentum
    if state.step == schedule.optimising:  # Adam's momentum is in other units
        momentum = torch.empty_like(noise).normal_(generator=generator)
    kick = (gradient * scale).clamp(-_LARGEST_KICK, _LARGEST_KICK)
    before = torch.addcmul(momentum, state.step_size, kick)
    after = (1 - _FRICTION) * before + math.sqrt(_FRICTION * (2 - _FRICTION)) * noise
    position = torch.addcmul(state.position, scale * (state.step_size / 2), before + after)

    heat = after.square().mean(-1, keepdim=True)
    step_size = state.step_size * torch.exp(step_rate * (_TARGET_TEMPERATURE - heat).clamp(min=-1))
    return state._replace(
        position=position,
        momentum=after,
        mass=mass,
        step_size=step_size.clamp(max=_LARGEST_STEP),
        temperature=torch.lerp(state.temperature, heat, 1 - _MEMORY),
    )
