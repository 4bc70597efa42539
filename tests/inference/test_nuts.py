"""The sampled predictive against Pyro's NUTS, which samples every head as well."""

import numpy as np
import pytest
import torch

from ldr.data.corpus import prepare
from ldr.data.reader import read_table
from ldr.data.schema import Roles
from ldr.data.teacher import Teacher
from tests.support import fit

pyro = pytest.importorskip("pyro")


def test_the_sampled_predictive_matches_nuts():
    frame, _ = Teacher(tasks=8, rows=16, test_rows=16, inputs=2, hidden=3, features=2).sample(0)
    shape = {"hidden": 3, "features": 2, "direct_inputs": 0}
    module = fit(frame, steps=1000, chains=4, draws=200, **shape)
    ours = module.fitted.predict(frame[frame["split"] == "test"])

    corpus, prior = prepare(read_table(frame), Roles()), module.prior
    train, test = (tasks.inputs.view(8, 16, 2) for tasks in (corpus.train, corpus.held_out["test"]))
    signs = 2 * corpus.train.labels.view(8, 16) - 1

    def logits(point, x):
        w = {k: v[0] for k, v in prior.weights(point[None, : prior.size]).items()}
        hidden = torch.tanh(x @ w["ldr.weight1"] + w["ldr.bias1"])
        features = torch.tanh(hidden @ w["ldr.weight2"] + w["ldr.bias2"])
        heads = w["head.mean"] + point[prior.size :].view(8, 3) @ w["head.factor"].T
        return (features * heads[:, None, :2]).sum(-1) + heads[:, 2:]

    def energy(sample):
        fit = torch.nn.functional.logsigmoid(signs * logits(sample["point"], train)).sum()
        return sample["point"].square().sum() / 2 - fit

    pyro.set_rng_seed(0)
    kernel = pyro.infer.NUTS(potential_fn=energy, max_tree_depth=5)
    start = {"point": 0.3 * torch.randn(prior.size + 8 * 3)}
    chain = pyro.infer.MCMC(kernel, 350, 100, initial_params=start, disable_progbar=True)
    chain.run()
    draws = torch.stack([logits(p, test).sigmoid().flatten() for p in chain.get_samples()["point"]])
    assert draws.mean(0).std() > 0.15  # there is something to agree on
    assert np.abs(ours["prediction"] - draws.mean(0).numpy()).mean() < 0.02
    assert np.abs(ours["std"] - draws.std(0).numpy()).mean() < 0.02
