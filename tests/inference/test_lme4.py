"""With the inputs as features, the Laplace evidence is lme4's log likelihood."""

import numpy as np
import pandas as pd
import pytest
import torch

from ldr.ragged.tasks import Tasks
from tests.support import fit, network, shared

# The file, its inputs, the log likelihood, the mean with the intercept last, the head weights
# that vary, their covariance, and the noise variance; all from lme4 1.1-31, or glmmTMB 1.1.14.
CONTRACEPTION = ("contraception", ["age", "urban"])
FITS = {
    "intercept": (
        *CONTRACEPTION,
        -1250.19625,
        [0.009018, 0.653275, -0.703260],
        [2],
        [[0.191530]],
        None,
    ),
    "slope": (
        *CONTRACEPTION,
        -1242.01329,
        [0.009255, 0.741591, -0.720445],
        [1, 2],
        [[0.671004, -0.396727], [-0.396727, 0.355373]],
        None,
    ),
    "poisson": (
        "epil",
        ["lbase", "treated", "lage", "V4", "lbase_treated"],
        -665.4744,
        [0.8835, -0.3342, 0.4809, -0.1598, 0.3389, 1.8328],
        [5],
        [[0.5011**2]],
        None,
    ),
    "gaussian": (
        "sleepstudy",
        ["days"],
        -875.96967,
        [10.4673, 251.4051],
        [0, 1],
        [[32.6818, 11.0551], [11.0551, 565.477]],
        654.946,
    ),
}
LIKELIHOODS = {"contraception": "bernoulli", "epil": "poisson", "sleepstudy": "gaussian"}


def tensor(values):
    return torch.tensor(np.array(values), dtype=torch.float64)


def evidence_function(name, columns, varying):
    frame = pd.read_csv(shared(f"lme4/{name}.csv"))
    owners, ids = pd.factorize(frame["task"])
    tasks = Tasks.group(tensor(frame[columns]), tensor(frame["label"]), owners, len(ids))
    batch, _ = tasks.batch(np.arange(len(ids)))
    d = len(columns)
    linear = network(d, 0, 0, d, LIKELIHOODS[name], posterior="laplace", solver_steps=10)
    embed = torch.eye(d + 1, dtype=torch.float64)[:, varying]

    def evidence(mean, root, noise):
        weights = {"head.mean": mean, "head.factor": embed @ root.tril() @ embed.T, "noise": noise}
        return linear.evidence({key: w[None] for key, w in weights.items()}, batch)[0].sum()

    return evidence, tasks.labels.std() if linear.likelihood.quadratic else tensor(0.5)


@pytest.mark.parametrize("case", FITS)
def test_evidence_at_the_parameters_of_lme4(case):
    name, columns, expected, mean, varying, covariance, noise = FITS[case]
    evidence, _ = evidence_function(name, columns, varying)
    value = evidence(
        tensor(mean), torch.linalg.cholesky(tensor(covariance)), tensor(noise or 1).sqrt()
    )
    assert value.item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("case", FITS)
def test_maximising_the_evidence_finds_them(case):
    name, columns, expected, mean, varying, covariance, noise = FITS[case]
    evidence, unit = evidence_function(name, columns, varying)
    free = [tensor(x).requires_grad_() for x in (np.zeros(len(mean)), np.eye(len(varying)), 0)]
    optimiser = torch.optim.LBFGS(free, max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = -evidence(unit * free[0], unit * free[1], unit * free[2].exp())
        value.backward()
        return value.detach()

    optimiser.step(loss)
    assert -loss().item() == pytest.approx(expected, abs=1e-3)
    root = unit * free[1].detach().tril()
    np.testing.assert_allclose(unit * free[0].detach(), mean, rtol=1e-3)
    np.testing.assert_allclose(root @ root.T, covariance, rtol=2e-3)
    if noise:
        assert (unit * free[2].exp()).item() ** 2 == pytest.approx(noise, rel=1e-3)


def test_training_with_a_flat_hyperprior_reaches_the_same_maximum():
    settings = {"covariance": "full", "hyperprior": "flat", "hyperposterior": "point"}
    data = {"likelihood": "auto_gaussian"}
    model = fit(shared("lme4/sleepstudy.csv"), 500, data, features=0, **settings).fitted
    assert model.tasks["evidence"].sum() == pytest.approx(-875.96967, abs=1e-3)
    typical = model.predict(pd.DataFrame({"task": "new", "days": [0, 1]}))["prediction"]
    np.testing.assert_allclose(typical, [251.4051, 251.4051 + 10.4673], atol=0.05)
