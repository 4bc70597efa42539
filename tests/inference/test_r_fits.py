"""The Laplace evidence under each further likelihood is the log likelihood that R maximises.

The figures are from glmmTMB 1.1.14, ordinal 2025.12.29 and survival 3.8.12, with the inputs as
fixed effects and a random intercept for each task.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch

from ldr.inference.heads import Design, HeadInference
from ldr.likelihoods import likelihood_class
from ldr.likelihoods.ordinal import Ordinal
from ldr.ragged.tasks import Tasks
from tests.support import fit, shared


class Reference(NamedTuple):
    file: str
    log_likelihood: float
    effects: list  # the intercept first
    spread: float  # of the intercepts
    parameters: dict


CUTS = np.array([-1.6237, 1.5134, 4.2285, 6.0888])
# Under equal shares the second cut is fixed at logit(0.4), and the intercept makes up the rest.
WINE = [np.log(0.4 / 0.6) - CUTS[1], 3.0630, 1.8349]
EPIL = [1.8407, 0.8837, -0.3346, 0.4798, -0.1173, 0.3380]
FITS = {
    "binomial": Reference("cbpp", -92.0263, [-1.3985, -0.9923, -1.1287, -1.5803], 0.6423, {}),
    "negative_binomial": Reference("epil", -624.9571, EPIL, 0.4640, {"size": 7.4181}),
    "ordinal": Reference("wine", -81.5654, WINE, 1.1311, {"gaps": np.diff(CUTS)}),
    "weibull": Reference("lung", -1147.0544, [6.2749, -0.0123, 0.3821], 0, {"noise": 0.7541}),
    "lognormal": Reference("lung", -1158.7501, [6.4080, -0.0234, 0.5193], 0, {"noise": 1.0527}),
}


def tensor(values):
    return torch.tensor(np.array(values, float))


def evidence_function(name):
    frame = pd.read_csv(shared(f"lme4/{FITS[name].file}.csv"))
    likelihood, (owners, ids) = likelihood_class(name)(), pd.factorize(frame.pop("task"))
    labels = tensor(frame.pop("label"))
    if name == "ordinal":
        likelihood, labels = Ordinal(tuple("12345"), (0.19, 0.21, 0.21, 0.2, 0.19)), labels - 1
    extras = {key: tensor(frame.pop(key)) for key in ("trials", "event") if key in frame}
    inputs = tensor(np.c_[np.ones(len(frame)), pd.get_dummies(frame, drop_first=True)])
    tasks = Tasks.group(inputs, likelihood.standardise(labels), owners, len(ids), None, extras)
    batch, _ = tasks.batch(np.arange(len(ids)))
    inference, first = HeadInference(likelihood, "laplace", 10), torch.eye(inputs.shape[1])[0]

    def evidence(effects, spread, **parameters):
        weights = {"head.mean": effects, "head.factor": (spread * first.double()).diag()}
        weights = {key: value[None] for key, value in (weights | parameters).items()}
        design = Design.of(batch.by_task(batch.inputs[None]), weights)
        return inference.evidence(weights, design, batch.labels, batch.mask, batch.extras)[0].sum()

    return evidence


@pytest.mark.parametrize("name", FITS)
def test_maximising_the_evidence_finds_rs_fit(name):
    reference, evidence = FITS[name], evidence_function(name)
    given = {key: tensor(value) for key, value in reference.parameters.items()}
    at_rs = evidence(tensor(reference.effects), tensor(reference.spread), **given)
    assert at_rs.item() == pytest.approx(reference.log_likelihood, abs=0.01)

    effects, spread = tensor([1] + [0] * (len(reference.effects) - 1)), tensor(1)
    logs = {key: torch.zeros_like(value) for key, value in given.items()}
    free = [x.requires_grad_() for x in (effects, spread, *logs.values())]
    optimiser = torch.optim.LBFGS(free, max_iter=300, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        parameters = {key: value.exp() for key, value in logs.items()}
        value = -evidence(effects, spread * bool(reference.spread), **parameters)
        value.backward()
        return value.detach()

    optimiser.step(loss)
    assert -loss().item() == pytest.approx(reference.log_likelihood, abs=1e-3)
    np.testing.assert_allclose(effects.detach(), reference.effects, atol=2e-3)
    assert not reference.spread or abs(spread.item()) == pytest.approx(reference.spread, abs=2e-3)
    for key, value in given.items():
        torch.testing.assert_close(logs[key].exp(), value, atol=0, rtol=2e-3)


@pytest.mark.parametrize("name", ["weibull", "lognormal"])
def test_training_on_censored_times_reaches_the_same_maximum(name):
    settings = {"hyperprior": "flat", "hyperposterior": "point", "posterior": "laplace"}
    data = {"likelihood": name, "event": "event"}
    model = fit(
        shared("lme4/lung.csv"), 600, data, features=0, learning_rate=0.1, **settings
    ).fitted
    assert model.tasks["evidence"].sum() == pytest.approx(FITS[name].log_likelihood, abs=0.05)
    noise = model.schema.likelihood.scale * model.weights["noise"].item()
    assert noise == pytest.approx(FITS[name].parameters["noise"], abs=0.005)
