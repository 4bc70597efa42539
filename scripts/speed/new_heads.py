"""Solving new tasks' heads to convergence, as `adapt` and the final pass do under each draw."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from ldr.fitted.final_pass import solve
from ldr.inference.heads import HeadInference
from ldr.likelihoods.bernoulli import Bernoulli
from ldr.nn.encoders import TanhEncoder
from ldr.nn.network import Network
from ldr.ragged.tasks import Tasks
from speed.timing import Figure, in_turn, seconds

_HEADS, _ROWS, _FEATURES, _ROUNDS = 10_000, 16, 16, 5


def new_heads(device: str) -> Iterator[Figure]:
    """Both get the same features and a N(0, I) prior. scikit-learn finds only the mode."""
    rng = np.random.default_rng(0)
    features = np.tanh(rng.standard_normal((_HEADS, _ROWS, _FEATURES), np.float32))
    logits = features @ rng.standard_normal((_HEADS, _FEATURES, 1))
    labels = (rng.logistic(logits[..., 0]) > 0).astype(np.float32)
    labels[:, :2] = 0, 1  # scikit-learn refuses a task with one class
    parts = iter(np.array_split(np.arange(_HEADS), _ROUNDS))

    def loop() -> None:
        """A share of the heads in each round."""
        for task in next(parts):
            LogisticRegression().fit(features[task], labels[task])

    flat = torch.from_numpy(features).flatten(0, 1), torch.from_numpy(labels).flatten()
    tasks, size = Tasks.group(*flat, np.arange(_HEADS).repeat(_ROWS), _HEADS), _FEATURES + 1
    weights = {"head.mean": torch.zeros(1, size), "head.factor": torch.eye(size)[None]}
    weights = {name: weight.to(device) for name, weight in weights.items()}
    bare, posteriors = TanhEncoder(_FEATURES, 0, 0), ("laplace", "variational")
    networks = (Network(bare, _FEATURES, HeadInference(Bernoulli(), name)) for name in posteriors)
    works = [partial(solve, network, weights, tasks) for network in networks]
    for work in works:  # which loads the kernels
        work()
    share, *ours = in_turn(_ROUNDS, *(partial(seconds, work) for work in (loop, *works)))
    for name, time in zip(posteriors, ours, strict=True):
        beside, ratio = f"{_ROUNDS * share:.3g} s in scikit-learn", _ROUNDS * share / time
        yield Figure(f"10,000 {name} heads", f"{time:.3g} s", beside, f"{ratio:.0f}x faster")
