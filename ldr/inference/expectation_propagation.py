"""The head of a task that is too long for one batch, by expectation propagation over chunks.

Each chunk of rows is solved with the cavity, the Gaussian that the other chunks leave, as its
prior. Its site is what it added to that Gaussian. When no site changes any more, the head is
exactly that of all the rows together, for Laplace heads (Smola, Vishwanathan and Eskin, 2003) and
for variational ones (Bui, Nguyen, Swaroop and Turner, 2018).
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ldr.inference.gaussians import Heads
from ldr.inference.heads import Fit, HeadInference

_MOST_SWEEPS = 20
_TOLERANCE = 0.01  # nats that a sweep moved the head; it leaves far less


def fit_in_chunks(
    inference: HeadInference,
    fit_chunk: Callable[[HeadInference, int, Heads | None], Fit],
    count: int,
    prior: Heads | None = None,
) -> Fit:
    """The fit of `count` chunks together, where `fit_chunk` solves one of them under a prior."""
    if count == 1:
        return fit_chunk(inference, 0, prior)
    quick = replace(inference, posterior="laplace")  # the first sweep need only come close
    heads, evidence, residual = fit_chunk(quick, 0, prior)
    prior = prior or _standard(heads)
    sites = [_natural(heads) - _natural(prior)]
    for number in range(1, count):
        earlier = heads
        heads, gained, _ = fit_chunk(quick, number, earlier)
        sites.append(_natural(heads) - _natural(earlier))
        evidence = evidence + gained
    if inference.likelihood.quadratic:  # each update was exact
        return Fit(heads, evidence, residual)

    for _ in range(_MOST_SWEEPS):
        before, evidence = heads, -_log_normaliser(prior)
        for number in range(count):
            others = _natural(heads) - sites[number]
            cavity = _gaussian(others, heads.linearisation)
            heads, gained, residual = fit_chunk(inference, number, cavity)
            sites[number] = _natural(heads) - others
            evidence += gained + _log_normaliser(cavity) - _log_normaliser(heads)
        moved = _squared_length(heads.mean - before.mean, heads) / 2
        if not (moved > _TOLERANCE).any():
            break
    return Fit(heads, evidence + _log_normaliser(heads), residual + moved * (moved > _TOLERANCE))


def _standard(like: Heads) -> Heads:
    identity = torch.diag_embed(torch.ones_like(like.mean))
    return Heads.of(torch.zeros_like(like.mean), identity, like.linearisation)


def _natural(heads: Heads) -> Tensor:
    """[H, H mean], which add when Gaussians are multiplied."""
    precision = heads.factor @ heads.factor.mT
    return torch.cat([precision, precision @ heads.mean.unsqueeze(-1)], dim=-1)


def _gaussian(natural: Tensor, linearisation: Tensor) -> Heads:
    factor, info = torch.linalg.cholesky_ex(natural[..., :-1])
    mean = torch.cholesky_solve(natural[..., -1:], factor).squeeze(-1)
    return Heads.of(mean.masked_fill(info.unsqueeze(-1) != 0, torch.nan), factor, linearisation)


def _squared_length(vector: Tensor, heads: Heads) -> Tensor:
    return (vector.unsqueeze(-2) @ heads.factor).square().sum((-2, -1))


def _log_normaliser(heads: Heads) -> Tensor:
    half_logdet = heads.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return _squared_length(heads.mean, heads) / 2 - half_logdet
