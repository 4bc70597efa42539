"""Holding tasks out of training, and going on from an earlier run."""

import numpy as np
import pandas as pd
import pytest
import torch

import ldr
from ldr.data.io.reader import read_table
from ldr.evaluation.scores import evaluate
from ldr.nn.laplace_prior import empirical_fisher
from ldr.training import continuation
from ldr.training.step import log_posterior
from tests.support import fit, log_loss, small_learner, table

FRAME = table(tasks=30, rows=24)
LATER = FRAME["task"].isin([f"t{i}" for i in range(24, 30)])


@pytest.mark.parametrize(
    ("setting", "count"), [(0.2, 6), ("0.1", 3), (4, 4), (["t1", "t7"], 2), (0, 0)]
)
def test_held_out_tasks_touch_nothing(setting, count):
    data = ldr.TaskDataModule(FRAME, holdout_tasks=setting)
    apart = data.dataset.holdout.tasks.unique()
    without = ldr.TaskDataModule(FRAME[~FRAME["task"].isin(apart)]).dataset
    assert len(apart) == count and data.dataset.schema == without.schema
    assert data.dataset.task_ids == without.task_ids and len(data.dataset.splits["test"]) == 6 * (
        30 - count
    )
    assert torch.equal(data.dataset.train.inputs, without.train.inputs)


@pytest.mark.parametrize(
    ("setting", "message"),
    [(30, "leaves none"), (1.5, "a share below one"), (["u"], "'u'"), ("unseen", "every task has")],
)
def test_a_bad_holdout_is_refused(setting, message):
    with pytest.raises(ldr.LDRError, match=message):
        ldr.TaskDataModule(FRAME, holdout_tasks=setting)


def test_the_curve_runs_from_the_priors_loss_to_that_of_adapting():
    frame = table(tasks=20, rows=21, numeric=True)
    module = fit(frame, data={"holdout_tasks": 8})
    model, data = module.fitted, module.trainer.datamodule
    curve = data.holdout_curve(model).set_index("examples")
    rows = frame[~frame["task"].isin(model.tasks.index)]
    assert (
        curve.index.tolist() == [0, 1, 2, 4, 8, 16]
        and (curve["log_loss"].diff().dropna() < 0).all()
    )
    for count, subject in ((0, model), (16, model.adapt(rows))):
        losses = evaluate(subject, read_table(rows)).by_task["log_loss"]
        assert curve.loc[count, "log_loss"] == pytest.approx(losses.mean(), abs=1e-5)
        assert curve.loc[count, "stderr"] == pytest.approx(losses.sem(), abs=1e-5)


def test_classes_start_at_chance():
    names = np.repeat(np.arange(12), 5)
    x = np.random.default_rng(0).normal(size=(12, 6))[names] + 0.05 * np.random.default_rng(
        1
    ).normal(size=(60, 6))
    arrays = {"x": x, "name": names, "split": np.where(names < 8, "train", "test")}
    module = fit(arrays, steps=10, data={"classes": "name", "holdout_tasks": "unseen"})
    curve = module.trainer.datamodule.holdout_curve(module.fitted)
    assert curve.loc[0, ["log_loss", "accuracy"]].tolist() == pytest.approx([np.log(4), 0.25])
    assert curve["examples"].tolist() == [0, 1, 2] and curve["accuracy"].iloc[-1] > 0.9


def test_the_information_is_the_sum_of_the_tasks_squared_gradients():
    learner, state, tasks = small_learner([5, 9, 7])
    position, prior = state.position, learner.prior
    each = [
        log_posterior(learner, position, tasks.batch(np.array([i]))[0])[1] + position
        for i in range(3)
    ]
    singly = [tasks.batch(np.array([i]), weight=3.0)[0] for i in range(3)]
    expected = torch.cat(each).square().sum(0, keepdim=True)
    torch.testing.assert_close(
        empirical_fisher(prior, position, singly), expected, atol=1e-5, rtol=1e-3
    )
    together = empirical_fisher(prior, position, [tasks.batch(np.arange(3))[0]] * 60)
    assert together.sum() == pytest.approx(expected.sum(), rel=0.25)


@pytest.fixture(scope="module")
def earlier():
    return fit(FRAME[~LATER], steps=80, hyperposterior="point").fitted


def test_a_later_run_starts_where_the_earlier_one_ended(earlier):
    earlier.save("run")
    rescaled = FRAME[LATER].rename(columns={"task": "site"}).eval("x1 = 3 * x1")
    data = {"init": "run", "task": "site"}
    still = fit(
        rescaled, steps=1, data=data, hyperposterior="point", learning_rate=0.0, covariance="full"
    ).fitted
    assert still.schema.features == earlier.schema.features
    torch.testing.assert_close(still.weights, earlier.weights)
    with pytest.raises(ldr.LDRError, match="its hidden is 6, not 7"):
        fit(FRAME, data={"init": earlier}, hidden=7)


def test_absent_tasks_are_remembered_and_present_ones_do_not_count_twice(earlier, caplog):
    misleading = FRAME[LATER].iloc[:48]
    misleading = misleading.assign(x2=np.random.default_rng(0).normal(size=48))
    later = fit(misleading, data={"init": earlier}, hyperposterior="point").fitted
    assert "24 tasks of the earlier run have fewer training rows" in caplog.text
    alone = fit(misleading, hyperposterior="point").fitted
    old = FRAME[~LATER]
    assert log_loss(later, old) < log_loss(earlier, old.assign(task="new")) + 0.03
    assert log_loss(later, old) < log_loss(alone, old) - 0.05
    assert later.laplace_prior()["rows"] == 24 * 18 + 36
    whole = fit(pd.concat([old, misleading]), steps=1, data={"init": earlier})
    assert whole.fitted.laplace_prior()["rows"] == 24 * 18 + 36
    dataset = whole.trainer.datamodule.dataset
    counted = continuation.laplace_prior(earlier, dataset, whole.prior, whole.position)
    assert not counted.information.any()


def test_adapted_rows_and_a_few_new_ones_do_not_erase_what_was_learned(earlier, caplog):
    rows = pd.concat([FRAME[LATER], FRAME.iloc[:2]])
    later = fit(rows, steps=1, data={"init": earlier.adapt(FRAME[LATER])}).fitted
    assert later.laplace_prior()["rows"] == 30 * 18 and "24 tasks" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ignore": ["x1"]}, "data.ignore differs"),
        ({"positive": 0}, "data.positive differs"),
        ({"holdout_tasks": ["t0", "t29"]}, "'t0', which init has seen"),
        ({"holdout_tasks": 7}, "there are 6"),
    ],
)
def test_what_a_later_run_cannot_follow_is_refused(earlier, settings, message):
    with pytest.raises(ldr.LDRError, match=message):
        ldr.TaskDataModule(FRAME, init=earlier, **settings)
