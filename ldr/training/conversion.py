"""Between a sampler's flat position and a point estimate's named parameters.

A run may go on under the other hyperposterior, and the first release kept every position flat.
"""

from typing import Any

import torch

from ldr.inference.dynamics import State
from ldr.nn.encoders.tuned import TunedEncoder
from ldr.nn.laplace_prior import LaplacePrior
from ldr.settings import ModuleSettings
from ldr.training.coordinates import joined
from ldr.training.run import Run
from ldr.training.trajectory import Trajectory


@torch.no_grad()
def as_set(run: Run, settings: ModuleSettings) -> Run:
    """The run in the form that the settings ask for, at the same weights."""
    if run.point == (settings.hyperposterior == "point"):
        return run
    other = Run(run.structure, run.given_network, settings, not run.point)
    other.sized_for, other.batches, other.model = run.sized_for, run.batches, run.model
    values = run.prior.values(run.position.cpu())
    if isinstance(run.network.encoder, TunedEncoder):
        values |= run.network.encoder.settled()[1]
    saved = {f"value.{name}": value for name, value in values.items()}
    other.start_at(LaplacePrior.restored(other.prior, saved, other.position).position, saved)
    _take_moments(run, other)
    return other


def of_checkpoint(checkpoint: dict[str, Any], run: Run, settings: ModuleSettings) -> Run:
    """`as_set` for the run of a checkpoint, which is rewritten to match."""
    if run.point == (settings.hyperposterior == "point"):
        return run
    tensors, holder = checkpoint["state_dict"], run.as_module()
    holder.load_state_dict({name: tensors.pop(name) for name in holder.state_dict()})
    if "batches" not in checkpoint["ldr"] and not run.trajectory.draws:
        # The first release's position stayed a step behind Adam, which goes on from its own.
        run.position.data = run.trajectory.state.position
    other = as_set(run, settings)
    tensors.update(other.as_module().state_dict())
    checkpoint.update(
        {key: [] for key in checkpoint.keys() & {"optimizer_states", "lr_schedulers"}}
    )
    return other


def _take_moments(run: Run, other: Run) -> None:
    """So that the schedule goes on from the same step. A block that `run` lacks starts at rest."""
    state, position = run.trajectory.state, other.position.detach()
    state = State(state.step, *(x.cpu() for x in state[1:]))
    at_rest = other.prior.split(torch.zeros_like(position))
    momentum, mass = (at_rest | run.prior.split(x) for x in (state.momentum, state.mass))
    state = state._replace(
        position=position,
        last_finite=position,
        momentum=joined(momentum[name] for name in at_rest),
        mass=joined(mass[name] for name in at_rest),
    )
    other.trajectory = Trajectory(state, [])
    encoder = other.network.encoder
    for restart, own in enumerate(encoder.tuned if isinstance(encoder, TunedEncoder) else ()):
        for name, parameter in own.items():
            other.moments[parameter] = {
                "spread": run.prior.blocks[name].spread,
                "momentum": momentum[name][restart],
                "mass": mass[name][restart],
            }
