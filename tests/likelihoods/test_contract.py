"""What must hold of every likelihood in the registry, so that a new one is tested by its line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats

import ldr
from ldr.cli import main
from ldr.inference.heads import POSTERIORS, HeadInference
from ldr.inference.regression import pose
from ldr.likelihoods import LIKELIHOODS, likelihood_class, likelihood_from_json
from ldr.likelihoods.base import Likelihood
from ldr.likelihoods.mixture import NormalMixture
from tests.inference.kernels.problems import assert_same


@pytest.fixture(params=LIKELIHOODS)
def likelihood(request):
    return likelihood_class(request.param)()


def medians(likelihood):
    priors = likelihood.parameters.items()
    return {name: torch.tensor([prior.median], dtype=torch.float64) for name, prior in priors}


def simulated(likelihood, z):
    labels = likelihood.sample(z.view(1, -1), medians(likelihood), torch.default_generator)
    return labels.view_as(z)


def log_prob(likelihood, z, labels):
    targets, constant = likelihood.targets(labels, torch.ones_like(labels), medians(likelihood))
    return (targets.weight * likelihood.log_prob(z, targets) + constant).view_as(z)


def test_it_is_saved_and_read_under_its_name(likelihood):
    assert likelihood_class(likelihood.name) is type(likelihood)
    assert likelihood_from_json(**json.loads(json.dumps(likelihood.to_json()))) == likelihood


def test_each_formula_is_the_derivative_of_the_one_before(likelihood):
    z = torch.linspace(-6, 6, 50, dtype=torch.float64, requires_grad=True)
    labels = simulated(likelihood, z.detach().flip(0))
    targets, _ = likelihood.targets(labels, torch.ones_like(labels), medians(likelihood))

    def slope(formula):
        return torch.autograd.grad((formula(z, targets) + 0 * z).sum(), z)[0]

    torch.testing.assert_close(likelihood.residual(z, targets), slope(likelihood.log_prob))
    torch.testing.assert_close(likelihood.curvature(z, targets), -slope(likelihood.residual))
    torch.testing.assert_close(likelihood.curvature_slope(z, targets), slope(likelihood.curvature))
    assert (likelihood.curvature(z, targets) >= 0).all()


def test_its_samples_have_its_density_and_its_moments(likelihood, rng):
    z, weights = torch.full((40_000,), 0.7, dtype=torch.float64), medians(likelihood)
    labels = simulated(likelihood, z)
    assert likelihood.supports(labels).all()
    # A ratio of two normalised densities has the mean one, and the score's variance is Fisher's.
    ratios = (log_prob(likelihood, z + 0.2, labels) - log_prob(likelihood, z, labels)).exp()
    assert ratios.mean().item() == pytest.approx(1, abs=0.01)
    information = likelihood.information(z[None], weights).mean().item()
    score = (log_prob(likelihood, z + 0.01, labels) - log_prob(likelihood, z - 0.01, labels)) / 0.02
    assert score.var().item() == pytest.approx(information, rel=0.05)
    mean, _ = likelihood.moments(NormalMixture(z[None, :1], 0 * z[None, :1]), weights)
    assert labels.mean().item() == pytest.approx(mean.item(), abs=0.03)


@pytest.mark.parametrize(("mean", "std"), [(-2, 0.01), (0.5, 1), (4, 0.3), (1, 2.5)])
def test_the_predictive_density_is_the_integral_over_the_logit(likelihood, mean, std):
    labels = simulated(likelihood, mean + std * torch.tensor([-2, 0, 2], dtype=torch.float64))
    z = torch.linspace(mean - 9 * std, mean + 9 * std, 20_001, dtype=torch.float64)
    each = [log_prob(likelihood, z, label.expand_as(z)).exp().numpy() for label in labels]
    exact = np.log(integrate.simpson(each * stats.norm.pdf(z, mean, std), x=z.numpy()))
    logits = NormalMixture(*(torch.full_like(labels, x)[None] for x in (mean, std**2)))
    for log_density in (type(likelihood).log_density, Likelihood.log_density):
        found = log_density(likelihood, logits, medians(likelihood), labels)
        np.testing.assert_allclose(found[0], exact, atol=1e-4)


@pytest.mark.parametrize("posterior", ["laplace", "variational"])
@pytest.mark.parametrize("shape", [(40, 12, 5), (20, 3, 9), (2, 300, 4)])
def test_the_kernels_solve_it_as_torch_does(likelihood, posterior, shape):
    design = torch.randn(1, *shape, dtype=torch.float64) / shape[2] ** 0.5
    offset, mask = torch.randn_like(design[..., 0]), (torch.rand(shape[:2]) < 0.8).double()
    labels = simulated(likelihood, offset[0] + 3 * design[0].sum(-1))
    problem, _ = pose(likelihood, offset, design, labels, mask, medians(likelihood))
    compiled = HeadInference(likelihood, posterior).solver_on(torch.device("cpu"))
    assert_same(compiled(problem, 3), POSTERIORS[posterior](problem, 3), problem, 1e-6)


def test_from_training_to_the_report(likelihood):
    # The tasks differ in length, so that batches have padding.
    task, x = torch.randint(12, (480,)), torch.randn(480, dtype=torch.float64)
    z = x + torch.randn(12, dtype=torch.float64)[task]
    labels, test = simulated(likelihood, z), np.arange(480) >= 300
    rows = {"task": task, "x": x, "label": labels, "split": np.where(test, "test", "train")}
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    brief = "model=linear hyperposterior=point trainer.max_steps=100 trainer.accelerator=cpu"
    for line in (
        f"train data.path=rows.csv likelihood={likelihood.name} {brief} out=run",
        "predict run=run data.path=rows.csv out=p.csv",
        "adapt run=run data.path=rows.csv mode=replace out=adapted",
        "evaluate run=adapted data.path=rows.csv out=report",
        "plan run=run out=plan",
    ):
        assert main(line.split()) == 0, line
    assert ldr.load("adapted").schema.likelihood.name == likelihood.name
    metrics = json.loads(Path("report/metrics.json").read_text())
    oracle = -log_prob(likelihood, z, labels)[test].mean().item()
    assert metrics["log_loss"] == pytest.approx(oracle, abs=0.1)
    assert metrics["log_loss"] < metrics["methods"]["pooled"]["log_loss"]["value"]
    assert "<img" in Path("report/report.html").read_text(encoding="utf-8")
    answers = pd.read_csv("p.csv")
    assert (answers["lower"] <= answers["upper"]).all() and (answers["std"] > 0).all()
