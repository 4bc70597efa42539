import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from ldr.data.io.reader import read_table
from ldr.fitted.ledger import Ledger
from ldr.planning import check, correction, rows
from ldr.planning.check import Check, Step
from ldr.planning.forecast import MULTIPLES, Forecast, forecast
from ldr.ragged.tasks import Tasks
from ldr.settings import BatchSettings, TrainerSettings
from ldr.training.refit import refit
from tests.support import fit, grouped, table


def refitted(model, tasks, steps=3, progress=None):
    trainer = TrainerSettings(max_steps=steps, accelerator="cpu")
    return refit(model, tasks, trainer, BatchSettings(), progress=progress)


def known(model, frame):
    return rows.known_tasks(model, read_table(frame))


def test_subsamples_take_their_share_of_tasks_of_every_size(rng):
    owners = np.repeat(np.arange(3002), np.r_[np.tile([1, 2, 8], 1000), 800, 800])
    tasks = Tasks.group(torch.zeros(len(owners), 1), torch.zeros(len(owners)), owners, 3002)
    found = pd.DataFrame(check.subsamples(tasks, rng)._asdict())
    assert not (found["aside"] & found["half_rows"]).any()
    shares = found.groupby(tasks.lengths[owners]).mean()
    assert shares.to_numpy() == pytest.approx(np.tile([1 / 4, 3 / 8, 1 / 2], (4, 1)), abs=0.04)
    assert (found["half_tasks"].groupby(owners).nunique() == 1).all()


@pytest.mark.parametrize("shared_rows", [None, np.array([2, 0, 0, 1, 2])], ids=["long", "wide"])
def test_a_part_keeps_each_example_whole(shared_rows):
    labels = torch.arange(5.0) if shared_rows is None else torch.tensor(shared_rows).float()
    inputs, owners = torch.arange(5.0)[:, None], np.array([2, 0, 2, 1, 0])
    tasks = Tasks.group(inputs, labels, owners, 3, shared_rows, {"weight": -labels})
    part, numbers = rows.part(tasks, tasks.owners != 1)
    assert numbers.tolist() == [0, 2] and part.labels.tolist() == labels[[1, 4, 0, 2]].tolist()
    assert part.inputs[part.rows_of(part.order), 0].equal(part.labels)
    assert part.extras["weight"].equal(-part.labels)


def test_the_tables_of_an_adapted_run_are_pooled_with_their_labels():
    first, second = grouped()[0], grouped(seed=1, tasks=44, rows=3)[0]
    model = fit(first, 2, {"groups": ["item"]}).fitted.adapt(second)
    pooled = rows.topped_up(model, known(model, first), known(model, second))
    assert (pooled.digests() == model.tasks["digest"]).all() and pooled.rows is None


def wide():
    return table(1, 60).drop(columns="task").eval("other = x1 > 0").astype({"other": int})


@pytest.mark.parametrize(
    ("frame", "data", "settings"),
    [
        (grouped()[0].assign(w=2), {"groups": ["item"], "weight": "w"}, {"direct_inputs": 1}),
        (wide(), {"labels": ["label", "other"]}, {"sharing": "soft", "covariance": "full"}),
        (table(), {}, {"backbone": torch.nn.Linear(5, 2), "hidden": None}),
    ],
    ids=["groups", "wide", "own"],
)
def test_a_refit_on_all_the_rows_is_the_run_again(frame, data, settings):
    model = fit(frame, 3, data, **settings).fitted
    again = refitted(model, known(model, frame))
    assert again.settings == model.settings
    assert again.network.to_json() == model.network.to_json()
    for name, weight in model.weights.items():
        torch.testing.assert_close(again.weights[name], weight, atol=1e-4, rtol=1e-3)


def test_refits_measure_a_mixed_models_closed_form_in_silence(caplog):
    """With an intercept for each task, the loss is log(1 + 1 / (m + noise^2 / spread^2)) / 2."""
    rng, task = np.random.default_rng(0), np.repeat(np.arange(600), 8)
    frame = pd.DataFrame({"task": task, "label": rng.normal(rng.normal(0, 2, 600)[task])})
    settings = {"features": 0, "hidden": None, "hyperposterior": "point", "draws": 24}
    model = fit(frame, 60, {"likelihood": "gaussian"}, **settings).fitted
    real, sizes = known(model, frame), []

    def noisy(done, total):
        logging.getLogger("ldr.training").warning("It has not converged.")

    def trained(tasks, progress):
        sizes.append((len(tasks), len(tasks.labels)))
        return refitted(model, tasks, 60, progress)

    quick = forecast(model, real, backwards=True)
    found = check.measure(model, real, quick, trained, progress=noisy)
    assert sizes == [(600, 3600), (600, 1800), (300, 1800), (300, 1800)]
    assert "converged" not in caplog.text
    exact = (np.log1p(1 / 6.25) - np.log1p(1 / 3.25)) / 2
    assert found.rows.predicted == pytest.approx(exact, rel=0.05)
    assert found.rows.measured == pytest.approx(exact, abs=3 * found.rows.error)
    # The variance of a log likelihood ratio is about twice its mean.
    assert found.rows.error == pytest.approx((-2 * exact / 1200) ** 0.5, rel=0.35)
    assert (found.tasks.predicted, found.tasks.measured) == pytest.approx((0, 0), abs=0.005)


def test_what_stands_in_the_way_of_refits_is_named(monkeypatch):
    frame = table(12, 40)
    model = fit(frame, 2, backbone=torch.nn.Linear(5, 2), hidden=None).fitted
    real = known(model, frame)
    assert check.obstacle(model, real) is None
    assert "only 50%" in check.obstacle(model, real.first(real.lengths // 2))
    tuned = replace(model, settings=model.settings | {"hyperposterior": "point"})
    assert "as it was tuned" in check.obstacle(tuned, real)
    saved = model.laplace_prior() | {"rows": torch.tensor(1000)}
    assert "init" in check.obstacle(replace(model, laplace_prior=saved.copy), real)
    four = Ledger.of(list(model.tasks.index[:4]), model.tasks[:4])
    assert "has 120" in check.obstacle(replace(model, ledger=four), real)
    monkeypatch.setattr(check, "_MOST_ROWS", 100)
    assert "too much data" in check.obstacle(model, real)


def shared_only(measured, error):
    """Twice the tasks should bring -0.5, and the step that is checked -1."""
    times = np.array(MULTIPLES, float)
    quick = Forecast(20, 10, [], 0 * times[None], 1 / np.outer(times, times)[None], *[None] * 3)
    return correction.corrected(quick, Check(Step(0, -1, measured, error), Step(0, 0, 0, 9), 100))


@pytest.mark.parametrize(("measured", "error"), [(-2.5, 0.1), (-0.4, 0.1), (-2.5, 5)])
def test_the_correction_is_bayes_rule(measured, error):
    factors = np.linspace(0.01, 12, 10_000)
    spread = np.hypot(error, correction._DRIFT * (1 - measured) / 2)
    prior = stats.lognorm.pdf(factors, correction._SHARED_ERROR)
    mass = (prior * stats.norm.pdf(measured, -factors, spread)).cumsum()
    found = shared_only(measured, error).change(2, 1)
    assert found.value == pytest.approx(-np.interp(0.5, mass / mass[-1], factors) / 2, rel=0.02)
    assert found.lower < found.value < found.upper


def test_a_noisy_check_widens_the_interval_and_a_wild_one_leaves_it_in_order():
    sure, noisy, wild = (shared_only(*step) for step in [(-1, 0.01), (-1, 1), (30, 0.001)])
    assert np.ptp(sure.change(2, 1)) < np.ptp(noisy.change(2, 1)) / 2
    value, lower, upper = wild.change(2, 1)
    assert lower < value < upper and wild.change(1, 1) == (0, 0, 0)
