"""Between a sampler's flat position and a point estimate's named parameters.

A run may go on under the other hyperposterior, and the first release kept every position flat.
"""

from dataclasses import replace
from typing import Any

import torch

from ldr.inference.dynamics import State
from ldr.nn.encoders.tuned import TunedEncoder
from ldr.nn.laplace_prior import LaplacePrior
from ldr.settings import ModuleSettings
from ldr.training import private
from ldr.training.coordinates import joined
from ldr.training.run import Run
from ldr.training.trajectory import Trajectory


@torch.no_grad()
def as_set(run: Run, settings: ModuleSettings) -> Run:
    """The run in the form that the settings ask for, at the same weights."""
    if run.point == (settings.hyperposterior == "point"):
        return run
    network = replace(run.network, encoder=run.given_encoder)
    other = Run(run.structure, network, settings, not run.point)
    other.sized_for, other.batches, other.model = run.sized_for, run.batches, run.model
    # A flat position stays a step behind its chain, which is where an optimiser goes on from.
    ahead = not run.point and run.trajectory.state.step
    values = run.prior.values((run.trajectory.state.position if ahead else run.position).cpu())
    if isinstance(run.network.encoder, TunedEncoder):
        values |= run.network.encoder.settled()[1]
    saved = {f"value.{name}": value for name, value in values.items()}
    other.start_at(LaplacePrior.restored(other.prior, saved, other.position).position, saved)
    if other.point:
        _take_moments(run, other)
    return other


def of_checkpoint(checkpoint: dict[str, Any], run: Run, settings: ModuleSettings) -> Run:
    """`as_set` for the run of a checkpoint, which is rewritten to match."""
    if run.point == (settings.hyperposterior == "point"):
        return run
    tensors, holder = checkpoint["state_dict"], run.as_module()
    holder.load_state_dict({name: tensors.pop(name) for name in holder.state_dict()})
    other = as_set(run, settings)
    tensors.update(other.as_module().state_dict())
    checkpoint.update(
        {key: [] for key in checkpoint.keys() & {"optimizer_states", "lr_schedulers"}}
    )
    private.count_steps_for_any_optimisation(checkpoint)
    return other


def _take_moments(flat: Run, point: Run) -> None:
    state = flat.trajectory.state
    state = State(state.step, *(x.cpu() for x in state[1:]))
    momentum, mass = flat.prior.split(state.momentum), flat.prior.split(state.mass)
    position = point.position.detach()
    state = state._replace(
        position=position,
        last_finite=position,
        momentum=joined(momentum[name] for name in point.prior.blocks),
        mass=joined(mass[name] for name in point.prior.blocks),
    )
    point.trajectory = Trajectory(state, [])
    encoder = point.network.encoder
    for restart, own in enumerate(encoder.tuned if isinstance(encoder, TunedEncoder) else ()):
        for name, parameter in own.items():
            point.moments[parameter] = {
                "spread": flat.prior.blocks[name].spread,
                "momentum": momentum[name][restart],
                "mass": mass[name][restart],
            }
