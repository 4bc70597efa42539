"""What n examples say about the rule: Opper and Haussler's eq. 1 to 3, and 7.

Every function draws `repeats` true rules, by default the family's number, and follows each one's
posterior with `particles` candidates. The same seed gives the same true rules in all of them.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from ldr.errors import LDRError
from ldr.progress import Progress
from ldr.theory.distances import Probe
from ldr.theory.estimate import Estimate, check_effort, grid
from ldr.theory.family import Family, check
from ldr.theory.population import Population, Potential

_GROWTH = 1 / 24
_TEST_POINTS = 4


def true_rules(
    family: Family, repeats: int | None, seed: int, particles: int
) -> tuple[Tensor, Generator]:
    """Check the arguments, and draw a rule for each repeat. The generator goes on from there."""
    check_effort(repeats, seed, particles)
    check(family)
    generator = Generator().manual_seed(seed)
    return family.sample_prior(repeats or family.repeats, generator), generator


def mutual_information(
    family: Family,
    n: int | Sequence[int],
    repeats: int | None = None,
    particles: int = 256,
    seed: int = 0,
    progress: Progress | None = None,
) -> Estimate:
    """I_n = E log p(y^n | theta*) / p(y^n), as the mean KL distance from posterior to prior."""
    counts, values, failures = grid("n", n), [], []
    truth, generator = true_rules(family, repeats, seed, particles)
    for population in _posteriors(family, truth, counts, particles, generator, progress):
        evidence, failed = population.log_mean()
        fit = _mean_fit(population)
        # The truth is a typical posterior draw. If it fits better, the candidates lost their way.
        lead = Estimate.of(population.potential[:, 0] - fit)
        failures.append(failed or lead.value > 0.05 + 4 * lead.stderr)
        values.append(fit - evidence)
    shape = (-1, *np.shape(n))
    samples = torch.stack(values, 1).reshape(shape)
    return Estimate.of(samples, np.reshape(failures, shape[1:]), "The mutual information")


def entropic_error(
    family: Family, n: int, repeats: int | None = None, particles: int = 256, seed: int = 0
) -> Estimate:
    """For t = 1, ..., n, the KL distance from the truth to the prediction after t - 1 examples.

    It is measured on fresh inputs. `Estimate(error.samples.sum(1))` estimates I_n another way.
    """
    (count,), errors, failures = grid("n", [n]), [], []
    truth, generator = true_rules(family, repeats, seed, particles)
    for population in _posteriors(family, truth, range(count), particles, generator):
        probe = Probe.draw(family, truth, _TEST_POINTS, generator)
        weighted = probe.under(population.theta) + population.weights().log().unsqueeze(-1)
        errors.append(probe.kl(weighted.logsumexp(2, keepdim=True), pooled=True).mean((1, 2)))
        failures.append(population.log_mean()[1])
    return Estimate.of(torch.stack(errors, 1), failures, "The entropic error")


def j_curve(
    family: Family,
    n: int,
    powers: Sequence[float],
    repeats: int | None = None,
    particles: int = 256,
    seed: int = 0,
) -> Estimate:
    """J(lambda) = -E log E_theta (p(y^n | theta) / p(y^n | theta*))^lambda, for each power."""
    if not len(powers) or min(powers) <= 0:
        raise LDRError(f"powers must be one or more positive numbers; got {powers!r}.")
    truth, generator = true_rules(family, repeats, seed, particles)
    (population,) = _posteriors(family, truth, grid("n", [n]), particles, generator)
    fit = population.potential
    ratio = (fit - fit[:, :1]).nan_to_num(neginf=0)  # a rule that is ruled out stays so
    tilted = [population.log_mean((power - 1) * ratio) for power in powers]
    samples = torch.stack([fit[:, 0] - evidence for evidence, _ in tilted], 1)
    return Estimate.of(samples, [failed for _, failed in tilted], "J(lambda)")


def _mean_fit(population: Population) -> Tensor:
    return (population.weights() * population.potential.nan_to_num(neginf=0)).sum(-1)


def _posteriors(
    family: Family,
    truth: Tensor,
    counts: Sequence[int],
    particles: int,
    generator: Generator,
    progress: Progress | None = None,
) -> Iterator[Population]:
    """One population, after each of these numbers of examples."""
    x = family.sample_inputs(len(truth), max(counts[-1], 1), generator).to(truth.dtype)
    y = family.sample_labels(truth, x, generator)
    population, seen = Population(family, len(truth), particles, generator, truth), 0

    def fit(rows: slice) -> Potential:
        return lambda theta, some: family.log_likelihood(theta, x[some, rows], y[some, rows]).sum(
            -1
        )

    for count in counts:
        while seen < count:
            end = min(seen + math.ceil(_GROWTH * seen or 1), count)
            population.absorb(fit(slice(seen)), fit(slice(seen, end)), end)
            seen = end
            if progress:
                progress(seen, counts[-1])
        yield population
