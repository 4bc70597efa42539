"""A task that is solved chunk by chunk, against the same task solved whole."""

import numpy as np
import pytest
import torch

from ldr.fitted import final_pass
from ldr.nn.network import Network
from ldr.ragged.tasks import Tasks
from tests.support import small_learner


@pytest.mark.parametrize("updating", [False, True])
@pytest.mark.parametrize("rule", ["noisy", "separable", "rare"])
@pytest.mark.parametrize(
    "head", [("laplace", "bernoulli"), ("variational", "bernoulli"), ("laplace", "gaussian")]
)
def test_chunks_give_the_whole_tasks_head_and_evidence(head, rule, updating, monkeypatch):
    learner, state, tasks = small_learner([1500, 4], *head, chains=2)
    x, noise = tasks.inputs[:, 0], torch.randn(1504)
    labels = {"noisy": x + noise > 0, "separable": x > 0, "rare": noise > 2.5}[rule].float()
    order = np.r_[tasks.order[:1500][labels[tasks.order[:1500]].argsort()], tasks.order[1500:]]
    tasks = Tasks(tasks.inputs, labels, order, tasks.offsets)  # sorted by label
    weights = learner.prior.weights(state.position)

    def start(group):
        batch = tasks.first(np.array([3, 3])).batch(group)[0].to("cpu", torch.float64)
        return learner.prior.network.fit({k: w.double() for k, w in weights.items()}, batch).heads

    whole = final_pass.solve(learner.prior.network, weights, tasks, start if updating else None)
    sizes, fit = [], Network.fit
    monkeypatch.setattr(final_pass, "_BATCH_ROWS", 256)
    monkeypatch.setattr(
        Network, "fit", lambda *given: sizes.append(len(given[2].inputs)) or fit(*given)
    )
    chunks = final_pass.solve(learner.prior.network, weights, tasks, start if updating else None)
    assert max(sizes) <= 256
    np.testing.assert_allclose(chunks.evidence, whole.evidence, atol=0.01)
    torch.testing.assert_close(chunks.packed, whole.packed, atol=0.02, rtol=0.01)
