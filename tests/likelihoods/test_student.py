"""Unequal noise, wild labels and odd units, on 30 tasks of 30 rows with a linear truth."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special, stats

import ldr
from ldr.data.io.reader import read_table
from ldr.evaluation.scores import evaluate, in_units_of
from ldr.likelihoods.mixture import NormalMixture
from ldr.likelihoods.predictive import Predictive
from ldr.nn import Student
from tests.outcomes import linear
from tests.support import fit


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def problem(rng):
    """The rows, their true centres, standard normal noise, and which are of the first six tasks."""
    frame, z = linear(rng, test_rows=100)
    return frame, 2 * z, rng.standard_normal(len(z)), frame["task"].to_numpy() < 6


def trained(frame, **data):
    return fit(frame, 800, data, features=0, hidden=None).fitted


def on_test_rows(model, frame):
    rows = evaluate(model, read_table(frame)).rows.assign(task=lambda x: x["task"].astype(int))
    covered = rows["label"].between(rows["lower"], rows["upper"])
    return rows.assign(covered=covered, error=rows["label"] - rows["prediction"])


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def test_quiet_and_noisy_tasks_are_both_covered_and_a_new_one_gets_the_prior(problem):
    frame, z, noise, six = problem
    frame["label"] = z + np.where(six, 3, 0.1) * noise
    rows = on_test_rows(model := trained(frame), frame)
    assert rows.groupby(rows["task"] < 6)["covered"].mean().between(0.85, 0.95).all()
    assert rows["log_loss"].mean() < 0.05  # the truth scores -0.2
    quiet, new, noisy = (model.predict(frame.assign(task=x))["std"].mean() for x in (9, "new", 0))
    assert quiet < 0.2 < new and noisy > 2


def test_a_wild_label_changes_little(problem, caplog):
    frame, z, noise, _ = problem
    frame["label"] = z + 0.2 * noise
    clean = on_test_rows(trained(frame), frame)
    frame.loc[3, "label"] = 9999
    wild = on_test_rows(trained(frame), frame)
    assert rms(wild["error"]) == pytest.approx(rms(clean["error"]), rel=0.02)
    assert 0.85 < wild["covered"].mean() < 0.95 and "row 4: '9999.0'" in caplog.text


def test_tasks_in_other_units_are_learned_and_spoil_no_others(problem, caplog):
    frame, z, noise, six = problem
    frame["label"] = (z + 0.2 * noise) * np.where(six, 1000, 1)
    model = trained(frame)
    assert "'0', '1', '2', '3', '4', '5' vary about" in caplog.text
    by_task = on_test_rows(model, frame).groupby("task")
    errors = by_task["error"].agg(rms)
    assert (errors < by_task["label"].agg(rms)).all()
    np.testing.assert_allclose(errors, np.where(errors.index < 6, 200, 0.2), rtol=0.4)

    # A new task can bring such units too, and a corrected one gives them up.
    first = frame[frame["task"] == 0]
    new = model.adapt(first.assign(task=99)).predict(first.assign(task=99))
    np.testing.assert_allclose(new["prediction"], model.predict(first)["prediction"], atol=1)
    corrected = model.adapt(first.assign(label=first["label"] / 1000), "replace")
    corrected.save("run")
    assert ldr.load("run").predict(first)["std"].max() < 0.5
    assert (
        ldr.load("run")
        .predict(frame[frame["task"] > 0])
        .equals(model.predict(frame[frame["task"] > 0]))
    )


def test_vast_offsets_leave_the_intervals_right(problem, rng):
    frame, z, noise, _ = problem
    frame["label"] = z + 0.5 * noise + rng.normal(0, 1e4, 30)[frame["task"]]
    rows = on_test_rows(model := trained(frame), frame)
    assert 0.85 < rows["covered"].mean() < 0.95 and rms(rows["error"]) < 0.6
    assert model.predict(frame.assign(task="new"))["std"].mean() == pytest.approx(1e4, rel=0.5)


def test_each_column_of_a_wide_table_has_its_own_units(problem, rng):
    frame, _, noise, _ = problem
    frame = frame.drop(columns="task")[:1300]
    a, b, c = frame[["x0", "x1", "x1"]].to_numpy().T + 0.3 * noise[:3900].reshape(3, -1)
    frame = frame.assign(a=500 + 80 * a, b=0.05 * b)
    model = trained(frame, labels=["a", "b"]).adapt(frame.assign(c=-7e6 + 1e4 * c), labels=["c"])
    std = model.predict(frame).filter(like="std").mean()
    np.testing.assert_allclose(std, 0.3 * np.array([80, 0.05, 1e4]), rtol=0.15)
    assert rms(model.predict_tasks(frame)["b"] - 0.05 * frame["x1"]) < 0.005


def test_units_that_rest_on_few_labels_draw_a_warning_and_are_taken_anew(problem, caplog):
    frame, _, noise, _ = problem
    frame = frame.drop(columns="task").assign(a=frame["x0"] + 0.3 * noise, b=frame["x0"] - noise)[
        :390
    ]
    model, later = (
        fit(frame, 60, {"labels": ["a", "b"]}).fitted,
        frame.assign(c=50 + 10 * frame["a"]),
    )
    early = model.adapt(later[:2].assign(c=[50, 50.1]), labels=["c"])
    assert "the centre and scale of 'c' come from very few labels" in caplog.text
    expected = model.adapt(later, labels=["c"]).schema.likelihood.own["c"]
    for again in (
        early.adapt(later, "replace").schema,
        model.adapt(later[:8], labels=["c"]).adapt(later).schema,  # a file that has grown
        ldr.TaskDataModule(later, init=early).dataset.schema,
        in_units_of(replace(model, schema=early.schema), read_table(later)).schema,
    ):
        assert again.likelihood.own["c"] == expected


def test_tied_labels_do_not_drive_the_noise_to_zero(problem):
    frame, z, _, six = problem
    frame["label"] = np.where(six, z.round(), 0)
    assert trained(frame).predict(frame)["std"].min() > 0.2  # rounding alone gives 0.29


def test_it_learns_heavy_tails_and_how_far_noise_levels_differ(rng):
    frame, z = linear(rng, tasks=60, rows=100, test_rows=0, inputs=1)
    noise = np.exp(0.5 * stats.norm.ppf((np.arange(60) + 0.5) / 60))[frame["task"]]
    model = trained(frame.assign(label=z + 0.3 * noise * rng.standard_t(4, len(z))))
    found = {name: model.weights[name].mean().item() for name in Student().parameters}
    found["noise"] *= model.schema.likelihood.scale
    assert found == pytest.approx({"noise": 0.3, "noise_spread": 0.5, "freedom": 4.2}, rel=0.25)


@pytest.mark.parametrize("freedom", [2.2, 6, 300])
@pytest.mark.parametrize(("variance", "spread"), [(0, 0.01), (0.05, 0.15), (4, 0.15), (0.3, 0.7)])
@pytest.mark.parametrize("draws", [1, 24])
def test_the_predictive_is_the_integral_over_the_logit_and_the_noise(
    freedom, variance, spread, draws
):
    given = {"noise": 0.5, "noise_spread": spread, "freedom": freedom}
    weights = {name: torch.full((draws,), x, dtype=torch.float64) for name, x in given.items()}
    labels = np.array([1, 1.5, 3, 40 if spread < 0.5 and freedom < 10 else 3.5])
    logits = (torch.full((draws, 4), x, dtype=torch.float64) for x in (1, variance))
    found = Predictive(Student(), NormalMixture(*logits), weights)

    nodes, masses = special.roots_hermitenorm(150)
    masses = np.outer(masses, masses) / masses.sum() ** 2
    each = stats.t(freedom, 1 + variance**0.5 * nodes[:, None], 0.5 * np.exp(spread * nodes))
    exact = np.log([(masses * each.pdf(y)).sum() for y in labels])
    np.testing.assert_allclose(found.log_prob(torch.tensor(labels)), exact, atol=0.01, rtol=0.03)
    levels = [(masses * each.cdf(end[0].item())).sum() for end in found.interval()]
    np.testing.assert_allclose(levels, [0.05, 0.95], atol=0.002)
    assert found.std[0].item() ** 2 == pytest.approx(variance + (masses * each.var()).sum())
