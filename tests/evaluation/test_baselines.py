"""The report's baselines, against closed forms, scikit-learn and simulated truths."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression

from ldr.evaluation.baselines import Baselines, mixed, screening
from ldr.evaluation.baselines.fitters import fitter
from ldr.evaluation.baselines.formulas import formulas
from ldr.evaluation.baselines.last_value import History
from ldr.evaluation.baselines.mixed import mixed_model
from ldr.evaluation.baselines.options import GroupedTrees, Linear, Option, Separate
from ldr.evaluation.baselines.rows import Rows
from ldr.evaluation.baselines.task_noise import losses_by_task
from ldr.evaluation.baselines.tuning import Setting
from ldr.likelihoods import LIKELIHOODS
from ldr.likelihoods.bernoulli import Bernoulli
from ldr.likelihoods.gaussian import Gaussian
from ldr.likelihoods.poisson import Poisson
from ldr.ragged.tasks import Tasks
from tests.outcomes import SETTINGS, simulate
from tests.support import prepared

NORMAL = formulas(Gaussian())


def rows_of(x, labels, owners, times=None, **extras):
    x, labels = (torch.tensor(np.asarray(values)).float() for values in (x, labels))
    extras = {name: torch.tensor(values) for name, values in extras.items()}
    tasks = Tasks.group(x, labels, owners, owners.max() + 1, extras=extras)
    return Rows.of(tasks, False, times)


def halves(rule, rng, tasks=6, rows=150):
    owners = np.tile(np.arange(tasks), 2 * rows)
    x = rng.normal(size=(len(owners), 2))
    both = rows_of(x, rule(x, owners), owners)
    return both[: tasks * rows], both[tasks * rows :]


def results(train, test, likelihood):
    return Baselines.tune(train, likelihood, False, 0, None).results(train, test, likelihood)


def test_tasks_that_disagree():
    rng = np.random.default_rng(0)
    train, test = halves(lambda x, task: rng.logistic(2 * x[:, 0] * (-1) ** task) > 0, rng)
    found = results(train, test, Bernoulli())
    assert list(found) == ["base_rate", "pooled", "separate", "mixed", "trees"]
    expected = np.empty(len(test))
    for task in range(6):
        own, asked = train[train.owners == task], test.owners == task
        alone = LogisticRegression().fit(own.inputs, own.labels)
        expected[asked] = alone.predict_proba(test[asked].inputs)[:, 1]
    for name, error in ("separate", 0.04), ("mixed", 0.04), ("trees", 0.08):
        assert np.abs(found[name].predictions - expected).mean() < error
    assert found["base_rate"].predictions == pytest.approx(train.labels.mean(), abs=1e-3)
    assert found["pooled"].losses.mean() == pytest.approx(np.log(2), abs=0.02)


def test_trees_find_a_shared_curve_and_its_noise_however_a_later_fold_is_encoded():
    rng = np.random.default_rng(0)
    train, test = halves(lambda x, task: np.abs(x[:, 0]) + rng.normal(0, 0.3, len(x)), rng)
    tuned = Baselines.tune(train, Gaussian(), False, 0, None)
    wider = np.c_[train.tasks.inputs, rng.normal(size=2 * len(train))]
    both = rows_of(wider, train.tasks.labels / 5, 5 - np.r_[train.owners, test.owners])
    found = tuned.results(both[: len(train)], both[len(train) :], Gaussian(scale=5.0))
    assert "trees" in found["pooled"].description
    for name in ("pooled", "trees"):
        assert found[name].losses.mean() == pytest.approx(stats.norm.entropy(scale=0.3), abs=0.1)


def test_new_tasks_get_the_spread_between_tasks():
    """An input names each task, so folds of rows would promise its intercept."""
    rng = np.random.default_rng(0)
    owners = np.arange(100).repeat(12)
    x, intercepts = np.c_[rng.normal(size=100)[owners], rng.normal(size=1200)], rng.normal(size=100)
    rows = rows_of(x, np.abs(x[:, 1]) + intercepts[owners] + rng.normal(0, 0.2, 1200), owners)
    found = results(rows[owners < 25], rows[owners >= 25], Gaussian())
    for baseline in found.values():
        assert baseline.losses.mean() < stats.norm.entropy(scale=1.2) + 0.35


@pytest.mark.parametrize("grouping", ["crossed", "nested"])
def test_the_mixed_model_is_the_gaussian_process_of_greatest_evidence(grouping):
    rng = np.random.default_rng(0)
    owners = rng.permutation(np.arange(48).repeat(8))
    levels = rng.integers(12, size=384) if grouping == "crossed" else owners % 12
    x = rng.normal(size=384).astype(np.float32)
    tasks, groups = (ids[:, None] == ids for ids in (owners, levels))
    parts = np.array([tasks, tasks * np.outer(x, x), groups, np.eye(384)])
    truth = np.tensordot([0.6, 0.3, 0.5, 0.2], parts, 1)
    y = 1 + 2 * x + np.linalg.cholesky(truth) @ rng.normal(size=384)
    old = (np.arange(384) < 290) & (owners < 42) & (levels > 0)

    def covariance(logs):
        return np.tensordot(np.exp(logs), parts, 1) + 100 * (1 + np.outer(x, x))

    def loss(logs):
        own = covariance(logs)[old][:, old]
        return np.linalg.slogdet(own)[1] + y[old] @ np.linalg.solve(own, y[old])

    whole = covariance(optimize.minimize(loss, np.full(4, -1.0), tol=1e-2).x)
    gain = np.linalg.solve(whole[old][:, old], whole[old][:, ~old]).T
    mean, variance = gain @ y[old], (whole[~old][:, ~old] - gain @ whole[old][:, ~old]).diagonal()
    rows = rows_of(x[:, None], y, owners, group0=levels - 1)
    losses, predictions = mixed_model(NORMAL, rows[old], rows[~old], correlated=False)
    assert np.abs(predictions - mean).mean() < 0.02
    expected = -stats.norm.logpdf(y[~old], mean, variance**0.5)
    for some in owners[~old] < 42, owners[~old] >= 42, levels[~old] == 0:
        assert losses[some].mean() == pytest.approx(expected[some].mean(), abs=0.06)


def test_a_new_tasks_count_is_averaged_over_its_intercept():
    rng = np.random.default_rng(0)
    owners = np.arange(600).repeat(5)
    counts = rng.poisson(np.exp(rng.normal(1, 0.8, 600))[owners])
    rows, new = rows_of(np.zeros((3000, 0)), counts, owners), owners >= 500
    losses, _ = mixed_model(formulas(Poisson()), rows[~new], rows[new], correlated=False)
    rates = np.exp(1 + 0.8 * special.ndtri(np.arange(0.5, 2000) / 2000))
    expected = -np.log(stats.poisson.pmf(counts[new, None], rates).mean(1))
    assert losses.mean() == pytest.approx(expected.mean(), abs=0.02)


def test_the_mixed_model_finds_slopes_among_tasks_that_lie_far_apart():
    def rule(x, task):
        return 1000 * task + task % 3 * x[:, 0] + x[:, 1] + rng.normal(size=len(x))

    rng = np.random.default_rng(0)
    losses, _ = mixed_model(NORMAL, *halves(rule, rng, tasks=12, rows=40), correlated=False)
    assert losses.mean() == pytest.approx(stats.norm.entropy(), abs=0.1)


def test_a_large_table_keeps_its_telling_slopes_and_every_tasks_rows(monkeypatch):
    monkeypatch.setattr(mixed, "FITTING_CELLS", 1)
    monkeypatch.setattr(screening, "_MOST_SLOPES", 1)
    rng = np.random.default_rng(0)
    owners, x, heads = np.tile(np.arange(200), 40), *(rng.normal(size=(n, 5)) for n in (8000, 200))
    z = x[:, 0] + heads[owners, 0] + heads[owners, 3] * x[:, 3]
    rows = rows_of(x, z + rng.normal(0, 0.3, 8000), owners)
    losses, _ = mixed_model(NORMAL, rows[:6000], rows[6000:], correlated=True)
    assert losses.mean() == pytest.approx(stats.norm.entropy(scale=0.3), abs=0.08)


def test_trees_see_a_grouping_without_finding_each_label_in_its_encoding():
    rng = np.random.default_rng(0)
    owners, levels = rng.integers(900, size=3000), rng.integers(40, size=3000)
    effects = rng.normal(size=40)[levels]
    rows = rows_of(np.zeros((3000, 1)), effects + rng.normal(0, 0.5, 3000), owners, group0=levels)
    for categories in (False, True):
        trees = GroupedTrees(4, 0, task=True, categories=categories)
        answers = trees.answers(fitter(Gaussian(), 0), rows[:2000], rows[2000:])
        assert np.std(answers - effects[2000:]) < 0.15


def test_each_task_gets_its_own_noise_and_a_tiny_one_the_usual():
    rng = np.random.default_rng(0)
    owners = np.r_[np.arange(40).repeat(60), 40]
    noise = np.exp(rng.normal(0, 0.7, 41))[owners]
    rows = rows_of(np.zeros((len(owners), 1)), noise, owners)
    held, errors = rng.normal(0, noise, (2, len(owners)))
    held[-1], errors[-1] = 0.0, 1.0
    losses = losses_by_task(rows, held, rows, errors)
    assert losses.mean() == pytest.approx(-stats.norm.logpdf(errors, 0, noise).mean(), abs=0.03)
    assert losses[-1] < 3


def test_the_last_value_is_the_mean_of_the_latest_earlier_labels():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"task": rng.integers(9, size=120), "time": rng.integers(6, size=120) / 2})
    frame["label"] = rng.normal(size=120)
    owners, times, labels = (frame[name].to_numpy() for name in frame)
    rows = rows_of(np.zeros((120, 1)), labels, owners, times)
    follows, asked = History(NORMAL, rows[:70], 100.0).before(rows)
    latest = frame[:70].groupby(["time", "task"], as_index=False).mean()
    ordered = frame.drop(columns="label").reset_index().sort_values("time")
    expected = pd.merge_asof(ordered, latest, on="time", by="task", allow_exact_matches=False)
    expected = expected.set_index("index")["label"].sort_index()
    assert follows.tolist() == expected.notna().tolist()
    found = asked.inputs[:, 0] + rows.labels[:70].mean()
    assert found == pytest.approx(expected.dropna().to_numpy(), abs=1e-3)


def test_the_last_value_of_a_random_walk_has_the_noise_of_one_step():
    rng = np.random.default_rng(0)
    walks = rng.normal(0, 3, 200) + rng.normal(0, 0.1, (4, 200)).cumsum(0)
    times, owners = np.indices(walks.shape).reshape(2, -1)
    rows = rows_of(np.zeros((800, 1)), walks.ravel(), owners, times.astype(float))
    train, test = rows[(times < 3) & (owners > 0)], rows[times == 3]
    found = results(train, test, Gaussian())
    losses, expected = found["last_value"].losses, -stats.norm.logpdf(walks[3], walks[2], 0.1)
    assert losses[1:].mean() == pytest.approx(expected[1:].mean(), abs=0.03)
    assert losses[0] == found["base_rate"].losses[0]


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_every_likelihood_has_a_mixed_model_and_a_last_value(name):
    frame, truth = simulate(name, np.random.default_rng(0), tasks=20, rows=25, inputs=1)
    frame["w"] = np.resize([1.0, 0.5, 1.5], len(frame))
    data = prepared(
        frame.drop(columns="split"), likelihood=name, weight="w", **SETTINGS.get(name, {})
    )
    rows = replace(Rows.of(data.train, False), times=np.arange(len(frame)) % 55 // 5.0)
    test, options = (frame["split"] == "test").to_numpy(), (Option(), Linear(), Separate())
    names = "base_rate", "pooled", "separate"
    settings = {name: Setting(x, np.zeros(0)) for name, x in zip(names, options, strict=True)}
    found = Baselines(False, 0, settings).results(rows[~test], rows[test], data.schema.likelihood)
    losses = {key: x.losses.mean() - truth["loss"][test].mean() for key, x in found.items()}
    assert -0.03 < losses["mixed"] < (0.5 if name == "student" else 0.15)
    assert losses["mixed"] < losses["last_value"] < losses["base_rate"] + 0.02
    assert all(np.isfinite(x.predictions).all() for x in found.values())
