"""The sampled predictive against Pyro's NUTS, which samples every head as well."""

import numpy as np
import pandas as pd
import pytest
import torch

from ldr.data.io.reader import read_table
from ldr.data.teacher import Teacher
from ldr.evaluation.scores import evaluate, score
from tests.outcomes import simulate
from tests.support import fit, prepared

pyro = pytest.importorskip("pyro")


def nuts(energy, size):
    pyro.set_rng_seed(0)
    kernel = pyro.infer.NUTS(potential_fn=energy, max_tree_depth=5)
    start = {"point": 0.3 * torch.randn(size)}
    chain = pyro.infer.MCMC(kernel, 300, 80, initial_params=start, disable_progbar=True)
    chain.run()
    return chain.get_samples()["point"]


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

    draws = torch.stack([logits(p, test).sigmoid().flatten() for p in nuts(energy, sum(sizes))])
    assert draws.mean(0).std() > 0.15  # there is something to agree on
    assert np.abs(ours["prediction"] - draws.mean(0).numpy()).mean() < 0.02
    assert np.abs(ours["std"] - draws.std(0).numpy()).mean() < 0.02


class LinearModel:
    """Eight tasks with one input and no LDR, as we fit them and as NUTS takes them.

    Where the rows pin the heads down, NUTS mixes well only if it samples them `centred`.
    """

    def __init__(self, name, centred=False):
        frame, _ = simulate(
            name, np.random.default_rng(3), tasks=8, rows=16, test_rows=16, inputs=1
        )
        self.fitted = fit(frame, 600, features=0, hidden=None, chains=8, draws=160).fitted
        dataset, self.likelihood = prepared(frame), self.fitted.schema.likelihood
        self.test_rows = frame[frame["split"] == "test"]
        self.ours = score(self.fitted, dataset.splits["test"], "test", False).rows
        self.train, self.test = (
            (torch.cat([part.inputs, part.inputs**0], 1).view(8, 16, 2), part.labels.view(8, 16))
            for part in (dataset.train, dataset.held_out["test"])
        )
        self.outputs, self.centred = self.likelihood.outputs, centred
        self.sizes = [2 * self.outputs, 2, 2, 2, 16 * self.outputs]

    def heads(self, point):
        """[tasks, outputs, 2]; and the prior's energy, less that of a standard normal point."""
        mean, means, scale, scales, u = point[: sum(self.sizes)].split(self.sizes)
        spread = torch.tensor([0.5, 1]) * (1.5 * scales + 0.7 * scale).exp()
        centre, u = 0.4 * means.exp() * mean.view(-1, 2), u.view(8, -1, 2)
        if not self.centred:
            return centre + spread * u, 0
        return u, ((((u - centre) / spread).square() - u.square()) / 2 + spread.log()).sum()

    def logits(self, point, x):
        """[tasks, rows, outputs]"""
        return x @ self.heads(point)[0].mT + torch.tensor(self.likelihood.base_logits).float()

    def sampled(self, distribution, further):
        """Each draw's distribution of the test labels."""

        def energy(sample):
            point, (x, labels) = sample["point"], self.train
            prior = point.square().sum() / 2 + self.heads(point)[1]
            return prior - distribution(point, x).log_prob(labels).sum()

        return [distribution(p, self.test[0]) for p in nuts(energy, sum(self.sizes) + further)]


@pytest.mark.slow
def test_student_matches_nuts():
    model = LinearModel("student", centred=True)
    assert model.likelihood.between == 1

    def distribution(point, x):
        noise, spread, freedom, own = point[-11:].split([1, 1, 1, 8])
        sigma = 0.7 * (1.5 * noise + 0.2 * spread.exp() * own).exp()
        centre = model.logits(point, x).squeeze(-1)
        return torch.distributions.StudentT(
            2.1 + 15 * (1.5 * freedom).exp(), centre, sigma[:, None]
        )

    draws, scale = model.sampled(distribution, 11), model.likelihood.scale

    def log_density(labels):
        """Under NUTS's predictive, in the labels' own units."""
        density = torch.stack([x.log_prob(labels).exp() for x in draws]).mean(0) / scale
        return density.flatten().log().numpy()

    means = torch.stack([x.mean for x in draws])
    mean = model.likelihood.observed(means.mean(0).flatten())
    uncertainty = scale * means.std(0).mean().item()
    assert np.abs(model.ours["prediction"] - mean.numpy()).mean() < uncertainty / 6

    # On labels drawn from NUTS's predictive, the mean gap in log loss is the KL divergence.
    labels = torch.stack([x.sample() for x in draws[::6]])
    rows = pd.concat([model.test_rows] * len(labels))
    rows["label"] = model.likelihood.observed(labels.double()).flatten().numpy()
    gaps = evaluate(model.fitted, read_table(rows)).rows["log_loss"] + log_density(labels)
    assert abs(gaps.mean()) < 0.02 and gaps.abs().mean() < 0.1

    held_out = model.ours["log_loss"] + log_density(model.test[1])
    freedom = model.fitted.weights["freedom"], torch.stack([x.df for x in draws])
    print(f"Median freedom: {freedom[0].median():.0f}, and {freedom[1].median():.0f} under NUTS.")
    print(f"KL divergence: {gaps.mean():.4f}. Test log loss above NUTS: {held_out.mean():.4f}.")
    assert abs(held_out.mean()) < 0.02 and held_out.abs().mean() < 0.1


@pytest.mark.slow
def test_categorical_matches_nuts():
    model = LinearModel("categorical")
    draws = model.sampled(lambda *x: torch.distributions.Categorical(logits=model.logits(*x)), 0)
    chances = torch.stack([x.probs.flatten(0, 1) for x in draws]).numpy()
    assert chances.mean(0).std(0).max() > 0.15  # there is something to agree on
    leading = chances[:, np.arange(128), model.ours["prediction"].astype(int)]
    assert np.abs(model.ours.filter(like="probability_") - chances.mean(0)).mean(axis=None) < 0.02
    assert np.abs(model.ours["std"] - leading.std(0)).mean() < 0.02
