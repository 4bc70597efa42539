"""Stand-ins for a model's classes, against which a class that is added later is set.

A head that saw only its own rows would say yes to everything. The training rows are gone, so the
model keeps made-up features: a class's mean, plus Gaussian noise with the spread within classes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ldr.data.tasks import Indices, Tasks
from ldr.inference.heads import HeadInference
from ldr.model.architecture import Architecture, Weights
from ldr.model.network import row_features

_MOST, _MOST_OF_A_CLASS = 512, 64


class Rivals(NamedTuple):
    features: Float[Tensor, "draws rivals k"]
    classes: Int[Tensor, " rivals"]

    def without(self, classes: Indices) -> "Rivals":
        kept = ~torch.isin(self.classes, torch.from_numpy(classes))
        return Rivals(self.features[:, kept], self.classes[kept])

    def joined(self, newer: "Rivals") -> "Rivals":
        """Thinned evenly, if there are too many."""
        classes = torch.cat([self.classes, newer.classes])
        kept = torch.linspace(0, len(classes) - 1, min(len(classes), _MOST)).round().long()
        return Rivals(torch.cat([self.features, newer.features], 1)[:, kept], classes[kept])


@torch.no_grad()
def make(architecture: Architecture, weights: Weights, members: Tasks) -> Rivals:
    """Classes are represented in proportion to their rows, as among a trained head's negatives."""
    rng = np.random.default_rng(0)
    classes = rng.permutation(members.owners)[: min(members.contrasts, _MOST)]
    chosen = members.first(_MOST_OF_A_CLASS * np.isin(np.arange(len(members)), classes))
    inputs = chosen.inputs[chosen.rows_of(chosen.order)].to(weights["head.mean"].device)
    features = row_features(architecture, weights, inputs).cpu()
    owners, sizes = torch.from_numpy(chosen.owners), torch.from_numpy(chosen.lengths).clamp(min=1)
    means = features.new_zeros(len(features), len(members), features.shape[-1])
    means = means.index_add_(1, owners, features) / sizes.unsqueeze(1)
    mixing = rng.standard_normal((len(classes), len(owners)), np.float32) / len(owners) ** 0.5
    noise = torch.from_numpy(mixing).to(features) @ (features - means[:, owners])
    return Rivals(means[:, classes] + noise, torch.from_numpy(classes))


@torch.no_grad()
def contests(
    inference: HeadInference, weights: Weights, samples: Tasks, rivals: Rivals
) -> list[tuple[HeadInference, Weights, Tasks]]:
    """For each draw, the tasks with the rivals as further negatives, as a model with no LDR."""
    own = row_features(inference.architecture, weights, samples.inputs)
    size, count = own.shape[-1], len(rivals.classes)
    bare = replace(inference, architecture=Architecture(size, 0, 0, size))
    tasks = np.r_[samples.owners, np.repeat(np.arange(len(samples)), count)]
    rows = np.r_[
        samples.rows_of(samples.order), np.tile(own.shape[1] + np.arange(count), len(samples))
    ]
    labels = torch.cat(
        [samples.labels[samples.order], samples.labels.new_zeros(count * len(samples))]
    )
    return [
        (
            bare,
            {name: weights[name][draw : draw + 1] for name in ("head.mean", "head.factor")},
            Tasks.group(inputs, labels, tasks, len(samples), rows),
        )
        for draw, inputs in enumerate(torch.cat([own, rivals.features], 1))
    ]
