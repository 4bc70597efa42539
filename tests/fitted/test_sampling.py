"""Joint draws against dense algebra and against `predict`; and the LDR's features."""

import numpy as np
import pandas as pd
import pytest
import torch

import ldr
from ldr.likelihoods import LIKELIHOODS
from ldr.nn import sampling
from tests.export.support import example, trained
from tests.support import fitted, gaussian, grouped, table

DRAWS = 40_000
ROWS = table(tasks=14, seed=1).drop(columns="split")


def features(model, rows):
    """[draws, rows, k], in NumPy from the saved weights."""
    x = model.schema.inputs(model.schema.read(rows)).double().numpy()
    w = {name: weight.double().numpy() for name, weight in model.weights.items()}
    hidden = np.tanh(x @ w["ldr.weight1"] + w["ldr.bias1"][:, None])
    return x, w, np.tanh(hidden @ w["ldr.weight2"] + w["ldr.bias2"][:, None])


def assert_moments(draws, mean, covariance):
    std = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((draws.mean(axis=1) - mean) / std, 0, atol=0.025)
    np.testing.assert_allclose((np.cov(draws) - covariance) / np.outer(std, std), 0, atol=0.035)


@pytest.mark.parametrize("numbers", [sampling._BATCH_NUMBERS, 1], ids=["one batch", "row by row"])
def test_draws_have_the_mean_and_covariance_of_gaussian_process_regression(numbers, monkeypatch):
    monkeypatch.setattr(sampling, "_BATCH_NUMBERS", numbers)
    model = gaussian()
    seen = table(numeric=True).query("split == 'train'")
    rows = ROWS[:9].assign(task=["t0", "t1", "new", "t0", "other", "new", "t1", "t0", "t2"])
    both, units = pd.concat([rows, seen]), model.schema.likelihood
    x, w, phi = features(model, both)
    same = both["task"].to_numpy()[:, None] == both["task"].to_numpy()
    y, means, covariances = (seen["label"].to_numpy() - units.centre) / units.scale, [], []
    for draw, own in enumerate(phi):
        f = np.c_[own, x, np.ones(len(x))]
        prior, root = f @ w["head.mean"][draw], f @ w["head.factor"][draw]
        k = root @ root.T * same
        gain = np.linalg.solve(k[9:, 9:] + w["noise"][draw] ** 2 * np.eye(len(y)), k[9:, :9]).T
        means.append(prior[:9] + gain @ (y - prior[9:]))
        covariances.append(k[:9, :9] - gain @ k[9:, :9])
    covariance = np.mean(covariances, 0) + np.cov(np.transpose(means), bias=True)
    found = (model.sample(rows, DRAWS, seed=0) - units.centre) / units.scale
    assert_moments(found, np.mean(means, 0), covariance)


@pytest.mark.parametrize("sharing", ["hard", "soft", "none"])
def test_draws_of_a_probability_have_the_mean_std_and_interval_of_predict(sharing):
    model, rows = fitted(sharing=sharing), ROWS[::25]
    found, expected = model.sample(rows, 10_000, seed=0), model.predict(rows)
    assert found.index.equals(rows.index) and list(found.columns[:2]) == [0, 1]
    ends = found.quantile([0.05, 0.95], axis=1).T
    summary = np.c_[found.mean(axis=1), found.std(axis=1), ends]
    np.testing.assert_allclose(summary, expected.iloc[:, 1:5], atol=0.02)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_draws_of_any_likelihood_are_centred_on_its_prediction(name):
    model, rows = example(name)
    rows = rows[rows["task"] != "new"][:5]
    found, expected = model.sample(rows, 3000, seed=0), model.predict(rows)
    if (
        levels := expected.filter(like="probability_")
        .columns.str.removeprefix("probability_")
        .tolist()
    ):
        for level in levels:
            mean = found[level].mean(axis=1)
            np.testing.assert_allclose(mean, expected[f"probability_{level}"], atol=0.02)
    elif "median" in model.schema.likelihood.prediction:
        np.testing.assert_allclose(found.median(axis=1), expected["prediction"], rtol=0.15)
    else:
        errors = (found.mean(axis=1) - expected["prediction"]) / found.sem(axis=1)
        assert errors.abs().max() < 4.5


def test_rows_share_the_uncertainty_of_a_level_whether_it_is_known_or_not():
    model = trained(
        grouped()[0], {"groups": ["item"], "likelihood": "gaussian", "ignore": ["school"]}
    )
    rows = pd.DataFrame({"task": 0, "x": 0.5, "item": [3, 3, 90, 90, 91]})
    found = model.sample(rows, DRAWS, seed=0).to_numpy()
    np.testing.assert_allclose(found[[0, 2]], found[[1, 3]])
    assert model.sample(rows[:0], 3).shape == (0, 3)
    units, weights = model.schema.likelihood.scale, model.weights
    prior = float(weights["effects.scales"][:, -1].square().mean()) * units**2
    assert np.var(found[2] - found[4]) == pytest.approx(2 * prior, rel=0.04)
    noise = float(weights["noise"].square().mean()) * units**2
    np.testing.assert_allclose(found.var(1) + noise, model.predict(rows)["std"] ** 2, rtol=0.03)


def test_a_wide_table_and_classes_have_draws_for_each_task():
    rows = table(numeric=True).drop(columns=["task", "split"]).eval("b = 1000 * x1")
    model = trained(rows, {"labels": ["label", "b"]})
    found = model.sample(rows[:4], 3000, seed=0)
    for task, expected in model.predict_tasks(rows[:4]).items():
        assert ((found[task].mean(axis=1) - expected) / found[task].sem(axis=1)).abs().max() < 4.5
    assert model.sample(rows[:4], 2, tasks=["B"]).columns.tolist() == [("b", 0), ("b", 1)]

    found = trained(rows, {"classes": "colour"}).sample(rows[:4], 5)
    np.testing.assert_allclose(found["red"] + found["green"] + found["blue"], 1)


def test_only_a_seed_repeats_the_draws_and_the_global_generators_are_left_alone():
    record, state = ROWS.iloc[0].to_dict(), torch.get_rng_state()
    first, again, *others = (fitted().sample(record, 3, seed) for seed in (5, 5, 6, None, None))
    assert first.shape == (1, 3) and first.equals(again) and state.equal(torch.get_rng_state())
    assert len({x.iloc[0, 0] for x in (first, *others)}) == 4
    assert fitted().sample(ROWS[:0], 3).shape == (0, 3)


def test_thompson_sampling_finds_each_new_tasks_best_arm(rng):
    model, arms = fitted(), ROWS[:2].assign(x1=[-2, 2], x2=0, colour="blue")
    offers = pd.concat([arms.assign(task=f"new{i}") for i in range(20)], ignore_index=True)
    offers["best"] = (offers["x1"] > 0) == (offers.index % 4 < 2)
    shares = []
    for seed in range(25):
        draw = model.sample(offers, draws=1, seed=seed)[0]
        chosen = offers.loc[draw.groupby(offers["task"]).idxmax()]
        reward = rng.random(20) < np.where(chosen["best"], 0.9, 0.1)
        model = model.adapt(chosen.assign(label=reward.astype(int)), mode="append")
        shares.append(chosen["best"].mean())
    assert shares[0] < 0.85 < np.mean(shares[-5:])


def test_embed_gives_the_features_of_one_draw_and_needs_no_task():
    rows = ROWS[5:50:3]
    phi = features(fitted(), rows)[2]
    found = fitted().embed(rows[["x1", "x2", "colour"]])
    assert found.index.equals(rows.index) and list(found) == ["feature_0", "feature_1"]
    np.testing.assert_allclose(found, phi[0])
    np.testing.assert_allclose(fitted().adapt(rows).embed(rows, draw=-1), phi[-1])


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: fitted().sample(ROWS, 0), "draws must be"),
        (lambda: fitted().sample(ROWS, 2.5), "draws must be"),
        (lambda: fitted().sample(ROWS, seed=-1), "seed must be"),
        (lambda: fitted().sample(ROWS, tasks=["t1"]), "names its own task"),
        (lambda: fitted().embed(ROWS, draw=9), "draw must be"),
        (lambda: fitted(sharing="none").embed(ROWS), "sharing=none"),
        (lambda: trained(ROWS, features=0, hidden=None).embed(ROWS), "no LDR"),
    ],
)
def test_mistakes_are_named(work, message):
    with pytest.raises(ldr.LDRError, match=message):
        work()
