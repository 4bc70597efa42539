"""`inference.dynamics.move`, which explains it, in one kernel."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ldr.inference import dynamics
from ldr.inference.dynamics import LARGEST_MOMENTUM_UPDATE, State
from ldr.inference.kernels.cpu.jit import kernel


class _Chains(NamedTuple):
    """The tensors of a `State`."""

    position: np.ndarray
    momentum: np.ndarray
    mass: np.ndarray
    step_size: np.ndarray
    temperature: np.ndarray
    last_finite: np.ndarray
    divergences: np.ndarray


def move(
    state: State,
    log_posterior: Tensor,
    gradient: Tensor,
    optimisable: Tensor,
    rates: Tensor,
    noise: Tensor | None,
) -> State:
    """As `inference.dynamics.move`."""
    old = _Chains(*(field.numpy() for field in state[1:]))
    new = _Chains(*(field.copy() for field in old))
    given = log_posterior, gradient, optimisable, rates, gradient if noise is None else noise
    _move(old, new, noise is not None, *(x.numpy() for x in given))
    return State(state.step, *map(torch.from_numpy, new))


@kernel
def _move(
    old: _Chains,
    new: _Chains,
    sampling: bool,
    log_posterior: np.ndarray,
    gradient: np.ndarray,
    optimisable: np.ndarray,
    rates: np.ndarray,
    noise: np.ndarray,
) -> None:
    """`new` starts as a copy of `old`."""
    mass_rate, momentum_rate, step_rate = rates[0], rates[1], rates[2]
    size = gradient.shape[1]
    for c in range(len(gradient)):
        slope, step_size, square = gradient[c], old.step_size[c, 0], log_posterior[c]
        position, momentum, mass = new.position[c], new.momentum[c], new.mass[c]
        for i in range(size):
            square += slope[i] * slope[i]
        if not math.isfinite(square):
            for i in range(size):
                position[i], momentum[i] = old.last_finite[c, i], 0
            new.step_size[c, 0] = step_size / 2
            new.divergences[c, 0] += 1
            continue

        for i in range(size):
            new.last_finite[c, i] = position[i]
            mass[i] += mass_rate * (slope[i] * slope[i] - mass[i])
        if not sampling:
            for i in range(size):
                momentum[i] += momentum_rate * (slope[i] * optimisable[i] - momentum[i])
                root = math.sqrt(mass[i]) + dynamics.ADAM_EPSILON
                position[i] += step_size * step_rate * momentum[i] / root
            continue

        for i in range(size):
            scale = 1 / math.sqrt(max(mass[i], 1.0))
            update = min(max(slope[i] * scale, -LARGEST_MOMENTUM_UPDATE), LARGEST_MOMENTUM_UPDATE)
            before = momentum[i] + step_size * update
            momentum[i] = (1 - dynamics.FRICTION) * before + dynamics.NOISE_SCALE * noise[c, i]
            position[i] += 0.5 * scale * step_size * (before + momentum[i])
        temperature = 0.0
        for i in range(size):
            temperature += momentum[i] * momentum[i]
        temperature /= size
        growth = math.exp(step_rate * max(dynamics.TARGET_TEMPERATURE - temperature, -1.0))
        new.step_size[c, 0] = min(step_size * growth, dynamics.LARGEST_STEP)
        new.temperature[c, 0] += (1 - dynamics.DECAY) * (temperature - old.temperature[c, 0])
