"""Opper and Haussler's bounds on the mutual information, and the local dimension.

All rest on F(t) = -E log E_theta exp(-t D(theta*, theta)) for a distance D. The arguments are
those of `mutual_information`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ldr.errors import LDRError
from ldr.progress import Progress
from ldr.theory.distances import Probe
from ldr.theory.estimate import Estimate, grid
from ldr.theory.family import Family
from ldr.theory.information import true_rules
from ldr.theory.population import Population

_FEWEST_INPUTS = 4
_FIRST, _RATIO = 0.02, 1.08


class _Point(NamedTuple):
    t: float
    value: Tensor
    """F(t) for each repeat."""
    failed: bool
    population: Population


def lower_bound(
    family: Family,
    n: int | Sequence[int],
    repeats: int | None = None,
    particles: int = 128,
    seed: int = 0,
    progress: Progress | None = None,
) -> Estimate:
    """F(n) under the Hellinger distance (eq. 8)."""
    path = _temper(family, "hellinger", grid("n", n), repeats, particles, seed, progress)
    return _at(list(path), n, "The lower bound")


def upper_bound(
    family: Family,
    n: int | Sequence[int],
    repeats: int | None = None,
    particles: int = 128,
    seed: int = 0,
    progress: Progress | None = None,
) -> Estimate:
    """F(n) under the KL distance (eq. 4 with Q = P), which for deterministic rules is infinite.

    For those, Q flips each label with a probability e, and e is chosen to give the least bound.
    With t = n log((1 - e) / e) that is F(t) - n log(1 - e), under the Hellinger distance.
    """
    counts, effort = grid("n", n), (repeats, particles, seed, progress)
    if not family.deterministic:
        return _at(list(_temper(family, "kl", counts, *effort)), n, "The upper bound")
    path = list(
        _temper(family, "hellinger", [counts[-1] * math.log(3 + counts[-1]) * 1.5], *effort)
    )
    best = []
    for count in counts:
        bounds = [
            p._replace(value=p.value + count * math.log1p(math.exp(-p.t / count))) for p in path
        ]
        best.append(min(bounds, key=lambda point: float(point.value.mean()))._replace(t=count))
    return _at(best, n, "The upper bound")


def local_dimension(
    family: Family,
    radius: float = 1e-3,
    repeats: int | None = None,
    particles: int = 128,
    seed: int = 0,
    progress: Progress | None = None,
) -> Estimate:
    """d = log(V' / V) / log(r' / r) for the prior's mass V within a Hellinger distance r of theta*.

    The two balls have about `radius` and ten times that. Baxter's dimension (eq. 24) is twice d.
    """
    if not 0 < radius <= 0.1:
        raise LDRError(f"radius must be above 0 and at most 0.1; got {radius!r}.")
    stops, balls, failed = [0.1 / radius, 1 / radius], [], False
    for t, value, ran_out, population in _temper(
        family, "hellinger", stops, repeats, particles, seed, progress
    ):
        if t in stops:
            # Undoing the tilt exp(-t D) inside the ball leaves its mass under the prior.
            exponents, weights = -population.potential, population.weights()
            edge = (weights * exponents).sum(-1, keepdim=True)
            inside = torch.where(exponents <= edge, weights * exponents.exp(), 0).sum(-1)
            balls.append(torch.stack([inside.log() - value, (edge[:, 0] / t).log()]))
            failed |= ran_out
    volume, size = balls[0] - balls[1]
    return Estimate.of(volume / size, failed, "The local dimension")


def _at(path: list[_Point], n: int | Sequence[int], what: str) -> Estimate:
    points = [point for point in path if point.t in np.atleast_1d(n)]
    samples = torch.stack([point.value for point in points], 1).reshape(-1, *np.shape(n))
    return Estimate.of(samples, np.reshape([point.failed for point in points], np.shape(n)), what)


def _temper(
    family: Family,
    kind: str,
    stops: Sequence[float],
    repeats: int | None,
    particles: int,
    seed: int,
    progress: Progress | None,
) -> Iterator[_Point]:
    """F on a fine grid of t that includes the `stops`."""
    truth, generator = true_rules(family, repeats, seed, particles)
    exact, probe, cost = getattr(family, f"exact_{kind}"), None, 1
    if exact(truth[:, None], truth[:, None]) is None:
        # Noiseless rules differ on only about one input in t.
        inputs = max(family.probe_inputs, int(8 * stops[-1]) * family.deterministic)
        probe = Probe.draw(family, truth, inputs, generator)
        cost = probe.truth[:, 0].numel()

    def terms(theta: Tensor, some: slice) -> Tensor:
        if probe is None:
            return exact(truth[some, None], theta).unsqueeze(-1)
        own = probe.rows(some)
        return getattr(own, kind)(own.under(theta))

    def distance(theta: Tensor, some: slice) -> Tensor:
        return terms(theta, some).mean(-1)

    def telling_inputs(theta: Tensor, some: slice) -> Tensor:
        each = terms(theta, some).double().abs()
        return (each.sum(-1).square() / each.square().sum(-1)).nan_to_num(0)

    steps = _FIRST * _RATIO ** np.arange(math.log(stops[-1] / _FIRST, _RATIO))
    first, *later = np.union1d(steps, stops).tolist()
    population, t = Population(family, len(truth), particles, generator, None), first
    population.potential = -t * population.evaluate(distance, cost)
    for done, following in enumerate([*later, None], 1):
        log_mean, failed = population.log_mean()
        if t in stops and probe is not None and probe.x.shape[1] > 1:
            # Rules that the inputs cannot tell from the truth would make F level off.
            telling = population.weights() * population.evaluate(telling_inputs, cost)
            failed = failed or bool(telling.sum(-1).mean() < _FEWEST_INPUTS)
        yield _Point(t, -log_mean, failed, population)
        if progress:
            progress(done, len(later) + 1)
        if following is not None:
            population.refresh(lambda theta, some, t=t: -t * distance(theta, some), cost)  # type: ignore[misc]
            population.potential, t = population.potential * (following / t), following
