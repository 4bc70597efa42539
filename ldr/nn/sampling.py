"""Joint draws from the posterior of what a model predicts.

One draw has one set of shared weights, one head for each task and one effect for each level, so
rows that share any of these vary together.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ldr.inference.gaussians import Heads
from ldr.likelihoods.base import Weights
from ldr.likelihoods.extras import Extras, group_key, group_keys
from ldr.nn.network import Network
from ldr.nn.predictor import Predictor
from ldr.ragged.batch import Batch
from ldr.ragged.buckets import sweep
from ldr.ragged.tasks import Indices, Tasks

_BATCH_NUMBERS = 1 << 22


def sample(
    predictor: Predictor, tasks: Tasks, owners: Indices, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """[examples, values, draws], where task i has a head of its own, like the head `owners[i]`.

    The values are the probabilities of the label's levels, or else the prediction alone. Levels
    that the model lacks are numbered on from those that it has.
    """
    likelihood, stored = predictor.network.likelihood, predictor.heads.draws
    # The saved draws of the shared weights are used in turn, and as evenly as can be.
    chosen = rng.permutation(stored)[:draws].tolist()
    repeats = math.ceil(draws / len(chosen))
    kept = rng.permutation(len(chosen) * repeats)[:draws]
    weights = {name: weight[chosen] for name, weight in predictor.weights.items()}
    network = predictor.network_for(len(tasks.order) * repeats)
    levels = _Levels(network, weights, tasks.extras, repeats, rng)

    results = np.empty((len(tasks.labels), max(len(likelihood.columns) - 4, 1), draws))
    row_numbers = len(chosen) * likelihood.outputs * (network.latent_size + repeats)
    slots = max(_BATCH_NUMBERS // row_numbers, 1)
    for group in sweep(tasks.lengths, slots, network.latent_size):
        posterior = predictor.heads.select(owners[group], predictor.device).under(chosen)
        posterior, _ = network.inference.apart(posterior)
        heads = _draw_heads(network, posterior, repeats, rng)
        chunks = math.ceil(tasks.lengths[group].max() / slots)  # of one task, if more than one
        for number in range(chunks):
            part = tasks if chunks == 1 else tasks.chunk(group[0], number, chunks)
            batch, examples = part.batch(group if chunks == 1 else np.zeros(1, np.int64))
            batch = batch._replace(tasks=torch.from_numpy(owners[group]))
            batch = batch.to(predictor.device, torch.float64)
            offset, matrix, _ = network.design(weights, levels.known(batch), posterior)
            logits = offset.unsqueeze(-1) + matrix @ heads + levels.errors(batch)
            results[examples] = _values(network, weights, batch, logits)[..., kept].cpu().numpy()
    return results


def _draw_heads(
    network: Network, posterior: Heads, repeats: int, rng: np.random.Generator
) -> Float[Tensor, "c heads n repeats"]:
    mean = posterior.mean.unsqueeze(-1)
    if network.inference.posterior == "map":
        return mean.expand(-1, -1, -1, repeats)
    noise = torch.from_numpy(rng.standard_normal((*mean.shape[:-1], repeats))).to(mean)
    return mean + torch.linalg.solve_triangular(posterior.factor.mT, noise, upper=True)


class _Levels:
    """What the saved draws leave out of the groupings' effects, drawn once for each level."""

    def __init__(
        self,
        network: Network,
        weights: Weights,
        extras: Extras,
        repeats: int,
        rng: np.random.Generator,
    ) -> None:
        self._effects, self._weights = network.effects, weights
        self._uncertain = bool(self._effects.levels) and network.inference.posterior != "map"
        given = [int(extras[key].numpy().max(initial=-1)) + 1 for key in group_keys(extras)]
        counts = tuple(map(max, given, self._effects.levels))
        self._with_new = replace(self._effects, levels=counts)
        self._shape = len(weights["head.mean"]), network.likelihood.outputs, repeats
        self._seed = int(rng.integers(1 << 63))

    def known(self, batch: Batch) -> Batch:
        """With -1 for the levels that the model lacks."""
        counts = {group_key(i): count for i, count in enumerate(self._effects.levels)}
        levels = {k: batch.extras[k].where(batch.extras[k] < n, -1) for k, n in counts.items()}
        return batch._replace(extras={**batch.extras, **levels})

    def errors(self, batch: Batch) -> Float[Tensor, "c heads m repeats"] | float:
        """What they add to each logit."""
        if not self._uncertain:
            return 0.0
        variances = self._effects.variances(self._weights, self.known(batch))
        terms = zip(variances, self._with_new.level_slots(batch), strict=True)
        return sum(variance.sqrt().unsqueeze(-1) * self._normals(x) for variance, x in terms)

    def _normals(self, slots: Tensor) -> Float[Tensor, "c heads m repeats"]:
        """Seeded by the slot, so that a level has the same ones in every batch."""
        distinct, places = slots.unique(return_inverse=True)
        generators = (np.random.default_rng([self._seed, slot]) for slot in distinct.tolist())
        normals = np.stack([rng.standard_normal(self._shape) for rng in generators])
        by_row = torch.from_numpy(normals).to(slots.device)[places]
        return by_row.permute(2, 0, 3, 1, 4).flatten(1, 2)


def _values(
    network: Network, weights: Weights, batch: Batch, logits: Float[Tensor, "c heads m repeats"]
) -> Float[Tensor, "rows values draws"]:
    """What would be predicted if these logits were known to be the true ones."""
    likelihood, real, repeats = network.likelihood, batch.mask.bool(), logits.shape[-1]
    by_row = logits.unflatten(1, (-1, likelihood.outputs)).movedim(2, -1)[:, real]
    extras = {name: x[real].repeat_interleave(repeats) for name, x in batch.extras.items()}
    values = []
    for draw, own in enumerate(by_row):
        mean = own.reshape(1, -1, *likelihood.base_logits.shape)
        parameters = {name: weights[name][draw, None] for name in likelihood.parameters}
        predictive = network.inference.predictive(parameters, mean, torch.zeros_like(mean), extras)
        found = predictive.probabilities
        found = found if found.shape[1] else predictive.mean.unsqueeze(1)
        values.append(found.unflatten(0, (-1, repeats)).mT)
    return torch.cat(values, -1)
