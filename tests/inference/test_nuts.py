"""The sampled predictive against Pyro's NUTS, which samples every head as well."""

import numpy as np
import pytest
import torch

from ldr.data.teacher import Teacher
from tests.support import fit, prepared

pyro = pytest.importorskip("pyro")


@pytest.mark.slow
def test_the_sampled_predictive_matches_nuts():
    frame, _ = Teacher(tasks=8, rows=16, test_rows=16, inputs=2, hidden=3, features=2).sample(0)
    shape = {"hidden": 3, "features": 2, "direct_inputs": 0}
    module = fit(frame, steps=600, chains=16, draws=320, **shape)
    ours = module.fitted.predict(frame[frame["split"] == "test"])

    dataset = prepared(frame)
    train, test = (
        tasks.inputs.view(8, 16, 2) for tasks in (dataset.train, dataset.held_out["test"])
    )
    signs = 2 * dataset.train.labels.view(8, 16) - 1
    sizes = [6, 3, 6, 2, 4, 2, 3, 2, 3, 2, 8 * 3]
    unit, group = torch.tensor([0.5**0.5, 0.5**0.5, 1]), torch.tensor([0, 0, 1])
    typical = torch.tensor(
        [0, 0, dataset.schema.likelihood.base_logit(dataset.train.labels.numpy())]
    )

    def logits(point, x):
        """The model as docs/method.md states it, from standard normal coordinates."""
        w1, b1, w2, b2, layers, relevance, mean, means, scale, scales, u = point.split(sizes)
        s = (torch.special.log_ndtr(layers) / -np.log(2)).rsqrt()
        x = x * (s[0] / 2**0.5 * (0.5 * relevance).exp())
        hidden = torch.tanh(x @ w1.view(2, 3) + 0.5 * s[1] * b1)
        features = torch.tanh(hidden @ (s[2] / 3**0.5 * w2.view(3, 2)) + 0.3 * s[3] * b2)
        spread = (1.5 * scales[group] + 0.7 * scale).exp()
        heads = typical + unit * (0.4 * means[group].exp() * mean + spread * u.view(8, 3))
        return (features * heads[:, None, :2]).sum(-1) + heads[:, 2:]

    def energy(sample):
        fit = torch.nn.functional.logsigmoid(signs * logits(sample["point"], train)).sum()
        return sample["point"].square().sum() / 2 - fit

    pyro.set_rng_seed(0)
    kernel = pyro.infer.NUTS(potential_fn=energy, max_tree_depth=5)
    start = {"point": 0.3 * torch.randn(sum(sizes))}
    chain = pyro.infer.MCMC(kernel, 300, 80, initial_params=start, disable_progbar=True)
    chain.run()
    draws = torch.stack([logits(p, test).sigmoid().flatten() for p in chain.get_samples()["point"]])
    assert draws.mean(0).std() > 0.15  # there is something to agree on
    assert np.abs(ours["prediction"] - draws.mean(0).numpy()).mean() < 0.02
    assert np.abs(ours["std"] - draws.std(0).numpy()).mean() < 0.02
