"""Synthetic negatives: examples of a model's classes, against which a later class is fitted.

A head that saw only its own rows would say yes to everything. The training rows are gone, so the
model keeps made-up features: a class's mean, plus Gaussian noise with the spread within classes.
"""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ldr.fitted.final_pass import Solved, solve
from ldr.likelihoods.base import Weights
from ldr.nn.encoders import TanhEncoder
from ldr.nn.network import Network
from ldr.ragged.tasks import Indices, Tasks

_MOST, _MOST_OF_A_CLASS = 512, 64


class SyntheticNegatives(NamedTuple):
    """Made-up features under each draw, and the number of the class that each imitates."""

    features: Float[Tensor, "draws negatives k"]
    classes: Int[Tensor, " negatives"]

    @classmethod
    @torch.no_grad()
    def imitating(cls, network: Network, weights: Weights, members: Tasks) -> "SyntheticNegatives":
        """Classes are represented in proportion to their rows, as among a trained head's."""
        rng = np.random.default_rng(0)
        classes = rng.permutation(members.owners)[: min(members.most_negatives, _MOST)]
        chosen = members.first(_MOST_OF_A_CLASS * np.isin(np.arange(len(members)), classes))
        inputs = chosen.inputs_of(chosen.rows_of(chosen.order)).to(weights["head.mean"])
        features = network.row_features(weights, inputs).float().cpu()
        owners, sizes = torch.from_numpy(chosen.owners), torch.from_numpy(chosen.lengths)
        sums = features.new_zeros(len(features), len(members), features.shape[-1])
        means = sums.index_add_(1, owners, features) / sizes.clamp(min=1).unsqueeze(1)
        # A random mixture of the deviations from the means has their covariance.
        mixing = rng.standard_normal((len(classes), len(owners)), np.float32) / len(owners) ** 0.5
        noise = torch.from_numpy(mixing).to(features) @ (features - means[:, owners])
        return cls(means[:, classes] + noise, torch.from_numpy(classes))

    def without(self, classes: Indices) -> "SyntheticNegatives":
        """Those that imitate other classes."""
        kept = ~torch.isin(self.classes, torch.from_numpy(classes))
        return SyntheticNegatives(self.features[:, kept], self.classes[kept])

    def joined(self, newer: "SyntheticNegatives") -> "SyntheticNegatives":
        """Thinned evenly, if there are too many."""
        features = torch.cat([self.features, newer.features], 1)
        classes = torch.cat([self.classes, newer.classes])
        kept = torch.linspace(0, len(classes) - 1, min(len(classes), _MOST)).round().long()
        return SyntheticNegatives(features[:, kept], classes[kept])

    @torch.no_grad()
    def solve_against(self, network: Network, weights: Weights, samples: Tasks) -> Solved:
        """Each task's head, with all of these as further negative examples.

        They are features and not inputs, so each draw is solved as a model with no encoder.
        """
        given = network.row_features(weights, samples.inputs.to(weights["head.mean"]))
        features = torch.cat([given.float().cpu(), self.features], 1)
        size, count, tasks = features.shape[-1], len(self.classes), len(samples)
        linear = Network(TanhEncoder(size, 0, 0), size, network.inference)
        owners = np.r_[samples.owners, np.arange(tasks).repeat(count)]
        added = np.tile(len(samples.inputs) + np.arange(count), tasks)
        rows = np.r_[samples.rows_of(samples.order), added]
        labels = torch.cat([samples.labels[samples.order], samples.labels.new_zeros(len(added))])
        packed, evidence = [], []
        for draw, inputs in enumerate(features):
            prior = {name: weights[name][draw : draw + 1] for name in ("head.mean", "head.factor")}
            solved = solve(linear, prior, Tasks.group(inputs, labels, owners, tasks, rows))
            packed.append(solved.packed)
            evidence.append(solved.evidence)
        return Solved(torch.cat(packed, 1), np.concatenate(evidence, 1))
