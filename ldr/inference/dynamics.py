"""How the shared weights move: Adam toward the mode, then underdamped Langevin dynamics.

Positions are whitened by their prior, so no constant here depends on the data's units.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

_OPTIMISING, _BURN_IN = 0.1, 0.3  # shares of a sampler's steps
FRICTION = 0.01  # the share of the momentum that a step replaces with noise
NOISE_SCALE = math.sqrt(FRICTION * (2 - FRICTION))  # the noise that keeps its variance at one
DECAY, _ADAM_DECAY = 0.99, 0.9  # of running means
ADAM_EPSILON = 1e-8
# A target of exactly one would shrink the step for ever.
TARGET_TEMPERATURE = 1.1
# How fast the mass and the step size adapt. After the burn-in they only follow slow drift.
_ADAPTING, _SETTLED = (0.01, 0.02), (0.002, 0.005)
_FIRST_STEP = 0.1
LARGEST_STEP = 0.15  # twice this biases the scales, before the temperature shows it
LARGEST_MOMENTUM_UPDATE = 20.0


class State(NamedTuple):
    """Of every chain, after so many steps."""

    step: int
    position: Float[Tensor, "c p"]
    momentum: Float[Tensor, "c p"]
    mass: Float[Tensor, "c p"]
    """The running mean of the squared gradient."""
    step_size: Float[Tensor, "c 1"]
    temperature: Float[Tensor, "c 1"]
    """The running mean of the kinetic temperature: near one when the sampler is accurate."""
    last_finite: Float[Tensor, "c p"]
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
    expected_steps: int | None = None
    """If the run may be stopped early, the length for which the sampler's start is laid out."""

    @property
    def optimising(self) -> int:
        """The steps that Adam takes."""
        return math.ceil(_OPTIMISING * self._expected) if self.sampled else self.steps

    @property
    def settled(self) -> int:
        """The steps after which the sampler's positions are fit to be draws."""
        return math.ceil(_BURN_IN * self._expected)

    @property
    def _expected(self) -> int:
        return min(self.steps, self.expected_steps or self.steps)

    @property
    def burn_in(self) -> int:
        """The steps before any draw is kept for good, Adam's included."""
        return math.ceil(_BURN_IN * self.steps)

    def keeps(self, step: int) -> bool:
        """Whether the position after `step` steps is a draw. They are evenly spaced to the end."""
        if not self.sampled or step <= self.burn_in:
            return False
        done, span = step - self.burn_in, self.steps - self.burn_in
        return done * self.draws // span > (done - 1) * self.draws // span

    def keeps_for_now(self, step: int) -> bool:
        """Whether it stands in for a draw, in case the run is stopped before they are all there.

        Their spacing doubles, so that the last `draws` of them lie in the later half of the steps.
        """
        displaced = self.steps - self.burn_in >= self.draws  # in a run that goes to its end
        spacing = 1 << max((step // (2 * self.draws)).bit_length() - 1, 0)
        return self.sampled and displaced and step <= self.burn_in and step % spacing == 0


def initial_state(position: Float[Tensor, "c p"]) -> State:
    """At rest."""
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
    mover: Callable[..., State] | None = None,
) -> State:
    """Move uphill. A chain that has diverged goes back a step, at rest and with shorter steps.

    All that depends on the step's number is settled here, so `mover`, which stands in for
    `move`, is a function of tensors.
    """
    step, noise = state.step, None
    if step >= schedule.optimising:
        noise = torch.empty_like(gradient).normal_(generator=generator)
    if step == schedule.optimising:  # Adam's momentum is in other units
        state = state._replace(momentum=torch.empty_like(gradient).normal_(generator=generator))
    rates = rates_at(schedule, step, gradient)
    arguments = state._replace(step=0), log_posterior, gradient, optimisable, rates, noise
    return (mover or move)(*arguments)._replace(step=step + 1)


def rates_at(schedule: Schedule, step: int, like: Tensor) -> Float[Tensor, " 3"]:
    """How fast the mass and the momentum follow the gradient in this step, and the step size."""
    return _rates(schedule, like.device, like.dtype)[min(step, schedule.steps - 1)]


@lru_cache(maxsize=4)
def _rates(schedule: Schedule, device: torch.device, dtype: torch.dtype) -> Tensor:
    step = torch.arange(schedule.steps, dtype=torch.float64).unsqueeze(1)
    decays = step.new_tensor([DECAY, _ADAM_DECAY])
    averaging = (1 - decays) / (1 - decays ** (step + 1))  # free of start-up bias
    cosine = (1 + torch.cos(math.pi * step / schedule.optimising)) / 2
    rates = torch.cat([averaging, cosine * schedule.learning_rate / _FIRST_STEP], dim=1)
    for start, (mass, size) in ((schedule.optimising, _ADAPTING), (schedule.settled, _SETTLED)):
        rates[max(start, schedule.optimising) :] = step.new_tensor([mass, 0, size])
    return rates.to(device, dtype)


def move(
    state: State,
    log_posterior: Tensor,
    gradient: Tensor,
    optimisable: Tensor,
    rates: Tensor,
    noise: Tensor | None,
) -> State:
    """One step of Adam or, given `noise`, of the sampler. The `rates` are this step's."""
    square, (mass_rate, momentum_rate, step_rate) = gradient.square(), rates.unbind()
    good = (log_posterior.unsqueeze(-1) + square.sum(-1, keepdim=True)).isfinite()
    moved = state._replace(mass=torch.lerp(state.mass, square, mass_rate))
    if noise is None:
        moved = _adam(moved, gradient * optimisable, momentum_rate, step_rate)
    else:
        moved = _langevin(moved, gradient, noise, step_rate)
    return state._replace(
        position=torch.where(good, moved.position, state.last_finite),
        momentum=torch.where(good, moved.momentum, 0.0),
        mass=torch.where(good, moved.mass, state.mass),
        step_size=torch.where(good, moved.step_size, state.step_size / 2),
        temperature=torch.where(good, moved.temperature, state.temperature),
        last_finite=torch.where(good, state.position, state.last_finite),
        divergences=state.divergences + ~good,
    )


def _adam(state: State, gradient: Tensor, momentum_rate: Tensor, step_rate: Tensor) -> State:
    momentum = torch.lerp(state.momentum, gradient, momentum_rate)
    rate = state.step_size * step_rate  # lower after a divergence
    position = torch.addcdiv(state.position, rate * momentum, state.mass.sqrt() + ADAM_EPSILON)
    return state._replace(position=position, momentum=momentum)


def _langevin(state: State, gradient: Tensor, noise: Tensor, step_rate: Tensor) -> State:
    """One BAOAB step with a diagonal mass; momenta are in units of sqrt(mass).

    In equilibrium the mean squared gradient is the mean curvature plus the batch noise, so as
    a mass it keeps both in check. What noise remains raises the kinetic temperature, the mean
    squared momentum, and that sets the step size.
    """
    scale = state.mass.clamp(min=1).rsqrt_()  # the prior alone has curvature one
    update = (gradient * scale).clamp_(-LARGEST_MOMENTUM_UPDATE, LARGEST_MOMENTUM_UPDATE)
    before = torch.addcmul(state.momentum, state.step_size, update)
    after = torch.add((1 - FRICTION) * before, noise, alpha=NOISE_SCALE)
    position = torch.addcmul(state.position, scale * state.step_size, before + after, value=0.5)

    temperature = after.square().mean(-1, keepdim=True)
    room = (TARGET_TEMPERATURE - temperature).clamp(min=-1)
    step_size = state.step_size * torch.exp(step_rate * room)
    return state._replace(
        position=position,
        momentum=after,
        step_size=step_size.clamp(max=LARGEST_STEP),
        temperature=torch.lerp(state.temperature, temperature, 1 - DECAY),
    )
