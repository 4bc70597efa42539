"""The head of a task that is too long for one batch, from one piece of its rows at a time.

Each piece is solved with the Gaussian that the other pieces leave as its prior, and is then
summed up by what it added to that Gaussian. When no piece changes any more, the head is exactly
that of all the rows together, for Laplace heads (Smola, Vishwanathan and Eskin, 2003) and for
variational ones (Bui, Nguyen, Swaroop and Turner, 2018).
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ldr.inference.heads import Fit, HeadInference, Heads
from ldr.model.architecture import Weights
from ldr.model.batch import Batch

_MOST_SWEEPS = 20
_TOLERANCE = 0.01  # nats that a sweep moved the head; it leaves far less


def fit_in_pieces(
    inference: HeadInference,
    weights: Weights,
    piece: Callable[[int], Batch],
    count: int,
    start: Heads | None = None,
) -> Fit:
    """As `inference.fit` on the batches `piece(0)` to `piece(count - 1)`, were they one."""
    if count == 1:
        return inference.fit(weights, piece(0), start)
    quick = replace(inference, posterior="laplace")  # the first sweep need only come close
    heads, evidence, residual = quick.fit(weights, piece(0), start)
    prior = start or _standard(heads)
    sites = [_natural(heads) - _natural(prior)]
    for number in range(1, count):
        earlier, (heads, gained, _) = heads, quick.fit(weights, piece(number), heads)
        sites.append(_natural(heads) - _natural(earlier))
        evidence = evidence + gained
    if inference.likelihood.quadratic:  # each update was exact
        return Fit(heads, evidence, residual)

    for _ in range(_MOST_SWEEPS):
        before, evidence = heads, -_log_normaliser(prior)
        for number in range(count):
            others = _natural(heads) - sites[number]
            cavity = _gaussian(others, heads.anchor)
            heads, gained, residual = inference.fit(weights, piece(number), cavity)
            sites[number] = _natural(heads) - others
            evidence += gained + _log_normaliser(cavity) - _log_normaliser(heads)
        moved = _squared_length(heads.mean - before.mean, heads) / 2
        if not (moved > _TOLERANCE).any():
            break
    return Fit(heads, evidence + _log_normaliser(heads), residual + moved * (moved > _TOLERANCE))


def _standard(like: Heads) -> Heads:
    identity = torch.diag_embed(torch.ones_like(like.mean))
    return Heads.of(torch.zeros_like(like.mean), identity, like.anchor)


def _natural(heads: Heads) -> Tensor:
    """[H, H mean], which add when Gaussians are multiplied."""
    precision = heads.factor @ heads.factor.mT
    return torch.cat([precision, precision @ heads.mean.unsqueeze(-1)], dim=-1)


def _gaussian(natural: Tensor, anchor: Tensor) -> Heads:
    factor, info = torch.linalg.cholesky_ex(natural[..., :-1])
    mean = torch.cholesky_solve(natural[..., -1:], factor).squeeze(-1)
    return Heads.of(mean.masked_fill(info.unsqueeze(-1) != 0, torch.nan), factor, anchor)


def _squared_length(vector: Tensor, heads: Heads) -> Tensor:
    return (vector.unsqueeze(-2) @ heads.factor).square().sum((-2, -1))


def _log_normaliser(heads: Heads) -> Tensor:
    half_logdet = heads.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return _squared_length(heads.mean, heads) / 2 - half_logdet
