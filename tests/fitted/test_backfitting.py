"""The groupings' effects and scales, against dense Gaussian algebra, lme4 and simulated truths."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, stats

import ldr
from ldr.fitted.backfitting import LevelPrior, backfit, slopes
from ldr.nn.effects import SCALES, VALUES
from tests.support import fit, grouped, shared

GROUPS = {"groups": ["item", "school"], "likelihood": "gaussian"}
LINEAR = {"features": 0, "hidden": None, "hyperposterior": "point", "draws": 24}
MIXED_MODEL = LINEAR | {"covariance": "full", "hyperprior": "flat", "posterior": "laplace"}


def indicators(model, frame, group):
    levels = model.group_effects.loc[group].index
    return (frame[group].astype(str).to_numpy()[:, None] == np.array(levels)).astype(float)


class Exact:
    """The Gaussian process that a linear model's shared weights imply, in the label's units."""

    def __init__(self, model, frame):
        self.model, self.frame, label = model, frame, model.schema.likelihood
        self.weights = {
            name: x[0].double().numpy() * label.scale for name, x in model.weights.items()
        }
        self.noise = self.weights["noise"] ** 2
        self.inverse = np.linalg.inv(self.kernel(frame, frame) + self.noise * np.eye(len(frame)))
        self.solved = self.inverse @ (frame["label"].to_numpy() - self.mean(frame))

    def features(self, rows):
        return np.c_[self.model.schema.inputs(self.model.schema.read(rows)), np.ones(len(rows))]

    def mean(self, rows):
        return self.model.schema.likelihood.centre + self.features(rows) @ self.weights["head.mean"]

    def kernel(self, first, second):
        def same(column):
            return first[column].to_numpy()[:, None] == second[column].to_numpy()

        left, right = (self.features(x) @ self.weights["head.factor"] for x in (first, second))
        groups = (same(name) * scale**2 for name, scale in self.model.group_scales.items())
        return same("task") * (left @ right.T) + sum(groups)

    def effects(self, group):
        variance = self.model.group_scales[group] ** 2
        crossing = variance * indicators(self.model, self.frame, group).T
        left = variance - np.einsum("lr,rs,ls->l", crossing, self.inverse, crossing)
        return crossing @ self.solved, np.sqrt(left)

    def predict(self, rows):
        crossing = self.kernel(rows, self.frame)
        prior = self.kernel(rows, rows).diagonal() + self.noise
        left = prior - np.einsum("lr,rs,ls->l", crossing, self.inverse, crossing)
        return self.mean(rows) + crossing @ self.solved, np.sqrt(left)


@pytest.fixture(scope="module")
def linear():
    frame, _ = grouped()
    return fit(frame, 300, GROUPS, **LINEAR).fitted, frame


def test_effects_are_the_exact_posteriors(linear):
    model, exact = linear[0], Exact(*linear)
    for group in GROUPS["groups"]:
        (mean, std), found = exact.effects(group), model.group_effects.loc[group]
        np.testing.assert_allclose(found["effect"], mean, atol=0.02)
        np.testing.assert_allclose(found["std"], std, rtol=0.1)


@pytest.mark.parametrize(
    "change", [{}, {"task": 99}, {"item": 99}, {"task": 99, "school": 99}], ids=str
)
def test_predictions_are_the_exact_ones_for_known_and_new_tasks_and_levels(linear, change):
    model, frame = linear
    rows = frame.iloc[::7].assign(x=lambda rows: -rows["x"], **change)
    found, (mean, std) = model.predict(rows), Exact(*linear).predict(rows)
    np.testing.assert_allclose(found["prediction"], mean, atol=0.02)
    np.testing.assert_allclose(found["std"], std, rtol=0.05)
    for group in GROUPS["groups"]:
        assert (found[f"known_level_{group}"] == (group not in change)).all()


def test_adapting_to_a_new_group_gives_its_exact_posterior(linear):
    model, frame = linear
    new = frame[frame["school"] == 0].assign(
        school=99, task=lambda x: x["task"] + 100, label=lambda x: x["label"] + 2
    )
    adapted = model.adapt(new)
    mean, std = Exact(adapted, pd.concat([frame, new])).effects("school")
    found = adapted.group_effects.loc["school", "99"]
    assert found["effect"] == pytest.approx(mean[-1], abs=0.05)
    assert found["std"] == pytest.approx(std[-1], rel=0.25)


def test_a_task_too_long_for_a_batch_gives_nearly_the_same_effects(monkeypatch):
    frame, _ = grouped(tasks=6, rows=600, schools=3)
    model = fit(frame, 30, GROUPS, **LINEAR).fitted
    tasks = ldr.TaskDataModule(frame, **GROUPS).dataset.train
    weights = model.weights | {VALUES: 0 * model.weights[VALUES]}
    monkeypatch.setattr(slopes, "_BATCH_ROWS", 256)
    found = backfit(model.network, weights, tasks, LevelPrior(torch.ones(28, dtype=bool)))
    torch.testing.assert_close(found.weights[VALUES], model.weights[VALUES], atol=0.02, rtol=0)


@pytest.mark.parametrize("factor", [0.3, 3.0])
def test_a_scale_that_the_levels_contradict_is_mended(factor):
    frame, truth = grouped(tasks=300, items=400)
    model = fit(frame, 150, GROUPS, **LINEAR).fitted
    tasks, wrong = ldr.TaskDataModule(frame, **GROUPS).dataset.train, torch.tensor([factor, 1])
    weights = model.weights | {SCALES: wrong * model.weights[SCALES]}
    prior = LevelPrior(torch.ones(408, dtype=bool), fixed_scales=False)
    found = backfit(model.network, weights, tasks, prior).weights[SCALES][0]
    assert found[0] * model.schema.likelihood.scale == pytest.approx(truth["item"].std(), rel=0.15)
    assert found[1] == weights[SCALES][0, 1]


def components(model):
    label = model.schema.likelihood
    task, noise = (label.scale * model.weights[k].mean().item() for k in ("head.factor", "noise"))
    return [task, *model.group_scales, noise]


def test_scales_maximise_the_exact_likelihood():
    frame = grouped(tasks=30, rows=6, items=15, schools=10)[0].drop(columns="x")
    same = [frame[[x]].to_numpy() == frame[x].to_numpy() for x in ("task", "item", "school")]

    def loss(x):
        covariance = np.tensordot(np.exp(2 * x[1:]), [*same, np.eye(len(frame))], 1)
        return -stats.multivariate_normal(np.full(len(frame), x[0]), covariance).logpdf(
            frame["label"]
        )

    expected = np.exp(optimize.minimize(loss, np.zeros(5)).x[1:])
    found = components(fit(frame, 800, GROUPS, **MIXED_MODEL).fitted)
    np.testing.assert_allclose(found, expected, rtol=0.05)


@pytest.mark.parametrize(
    ("name", "group", "expected"),
    [
        ("penicillin", "sample", [0.8456, 1.7707, 0.5499]),
        ("pastes", "batch", [2.9041, 1.0951, 0.8234]),
    ],
)
def test_the_mixed_model_has_lme4s_variance_components(name, group, expected):
    data = {"groups": [group], "likelihood": "gaussian"}
    model = fit(pd.read_csv(shared(f"lme4/{name}.csv")), 2400, data, **MIXED_MODEL).fitted
    np.testing.assert_allclose(np.square(components(model)), np.square(expected), rtol=0.05)


@pytest.mark.parametrize("binary", [False, True], ids=["student", "bernoulli"])
def test_sampled_intervals_cover_the_levels_effects(binary):
    frame, truth = grouped(tasks=300, items=400, schools=60, noise=0 if binary else 1)
    if binary:
        frame["label"] = np.random.default_rng(1).logistic(frame["label"]) > 0
    model = fit(frame, 600, {"groups": list(truth)}, draws=12).fitted
    found = model.group_effects
    true = [truth[group][int(level)] for group, level in found.index]
    assert 0.85 <= ((found["lower"] < true) & (true < found["upper"])).mean() <= 0.95
    np.testing.assert_allclose(model.group_scales, [x.std() for x in truth.values()], rtol=0.2)
