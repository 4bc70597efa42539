import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ldr
from ldr.nn import store
from tests.support import fit, table

COLUMNS = ["prediction", "std", "lower", "upper"]


def environment(numeric):
    """Thirty tasks to train on, and the rows of two more."""
    frame = table(tasks=32, rows=48, numeric=numeric).drop(columns="split")
    new = frame["task"].isin(["t30", "t31"])
    return frame[~new], frame[new]


OLD, NEW = environment(numeric=False)


@pytest.fixture(scope="module")
def model():
    return fit(OLD, steps=120).fitted


@pytest.fixture(scope="module")
def gaussian():
    return fit(environment(numeric=True)[0], 120, {"likelihood": "gaussian"}).fitted


def difference(one, other, frame):
    return (one.predict(frame)[COLUMNS] - other.predict(frame)[COLUMNS]).abs().max().max()


def test_a_new_task_is_learned_and_no_other_prediction_moves(model):
    support, query = NEW.iloc[::2], NEW.iloc[1::2]
    adapted = model.adapt(pd.concat([support, NEW.iloc[:5].assign(task="t3")]))
    others = OLD[OLD["task"] != "t3"]
    assert adapted.predict(others).equals(model.predict(others))
    before, after = model.predict(query), adapted.predict(query)
    assert not before["known_task"].any() and after["known_task"].all()
    assert (after["std"] < before["std"]).mean() > 0.8
    assert adapted.report["status"].to_dict() == {"t30": "new", "t31": "new", "t3": "updated"}
    assert adapted.tasks.loc[["t3", "t30"], "rows"].tolist() == [53, 24] and len(model.tasks) == 30


def test_a_gaussian_head_and_its_evidence_are_those_of_dense_algebra(gaussian):
    rows = environment(numeric=True)[1].query("task == 't30'")
    adapted = gaussian.adapt(rows.iloc[:7]).adapt(rows.iloc[7:20])
    x = gaussian.schema.inputs(gaussian.schema.read(rows)).double().numpy()
    label, means, evidence = gaussian.schema.likelihood, [], []
    for draw in range(gaussian.heads.draws):
        w = {name: weight[draw].double().numpy() for name, weight in gaussian.weights.items()}
        phi = np.tanh(
            np.tanh(x @ w["ldr.weight1"] + w["ldr.bias1"]) @ w["ldr.weight2"] + w["ldr.bias2"]
        )
        f = label.scale * np.c_[phi, x, np.ones(len(x))]
        mean, kernel = (
            label.centre + f @ w["head.mean"],
            f @ w["head.factor"] @ (f @ w["head.factor"]).T,
        )
        covariance = kernel[:20, :20] + (label.scale * w["noise"]) ** 2 * np.eye(20)
        error = rows["label"].to_numpy()[:20] - mean[:20]
        solved = np.linalg.solve(covariance, error)
        means.append(mean + kernel[:, :20] @ solved)
        evidence.append(-0.5 * (error @ solved + np.linalg.slogdet(2 * np.pi * covariance)[1]))
    np.testing.assert_allclose(adapted.predict(rows)["prediction"], np.mean(means, 0), atol=1e-3)
    assert adapted.tasks.loc["t30", "evidence"] == pytest.approx(np.mean(evidence), abs=1e-3)
    again = adapted.adapt(rows.iloc[:20], mode="replace")
    assert again.report.loc["t30", "evidence"] == pytest.approx(np.mean(evidence), abs=1e-3)


def test_two_binary_updates_are_close_to_one(model):
    halves = model.adapt(NEW.iloc[::2]).adapt(NEW.iloc[1::2])
    whole = model.adapt(NEW)
    assert (halves.predict(NEW)["prediction"] - whole.predict(NEW)["prediction"]).abs().max() < 0.03
    assert halves.tasks["digest"].equals(whole.tasks["digest"])


@pytest.mark.parametrize("settings", [{}, {"posterior": "map"}, {"sharing": "soft"}], ids=str)
def test_replacing_a_task_by_its_own_rows_gives_trainings_head(settings):
    frame = table(tasks=6)
    trained = fit(frame, steps=12, **settings).fitted
    spoilt = trained.adapt(frame.assign(label=1 - frame["label"]))
    assert difference(trained, spoilt, frame) > 0.02
    restored = spoilt.adapt(frame.sample(frac=1), mode="replace")
    assert difference(trained, restored, frame) < 1e-3 and not len(restored.ledger.submissions)
    pd.testing.assert_frame_equal(restored.tasks, trained.tasks, atol=1e-3)


def test_the_same_rows_are_noticed_in_any_order_and_after_saving(model, caplog):
    first, second = NEW.iloc[:20], NEW.iloc[20:40]
    model.adapt(first).adapt(second).save("run")
    twice = ldr.load("run")
    for rows in (first, second.iloc[::-1], NEW.iloc[:40], OLD[OLD["task"] == "t0"]):
        again = twice.adapt(rows)
        assert again.report["status"].tolist() == ["unchanged"]
        assert again.predict(rows).equals(twice.predict(rows)) and again.tasks.equals(twice.tasks)
    assert caplog.text.count("submitted before") == 4


def test_a_file_that_grows_counts_each_row_once(model):
    grown = model.adapt(NEW.iloc[:20]).adapt(NEW.iloc[:30]).adapt(NEW.iloc[:40])
    assert "count those once" in grown.report["warning"].item()
    assert difference(grown, model.adapt(NEW.iloc[:40]), NEW) == 0


@pytest.mark.parametrize("numeric", [False, True])
def test_an_outlier_draws_a_warning_and_a_typical_task_does_not(numeric, model, gaussian, caplog):
    rows = environment(numeric)[1]
    shuffled = np.random.default_rng(0).permutation(rows["label"])
    cases = {
        "typical": rows.query("task == 't30'"),
        "flipped": rows.query("task == 't31'").eval(f"label = {100 if numeric else 1} - label"),
        "unrelated": rows.assign(label=shuffled),
        "far": rows.eval("x1 = 50 + x1"),
    }
    frame = pd.concat([part.assign(task=name) for name, part in cases.items()])
    with caplog.at_level(logging.WARNING):
        report = (gaussian if numeric else model).adapt(frame).report
    assert report.loc["typical", "warning"] == "" and report.loc["typical", "surprise"] < 0
    assert all(word in report.loc[word, "warning"] for word in ("flipped", "unrelated", "far"))
    assert "Task 'flipped' does not look like the others" in caplog.text


@pytest.mark.parametrize("label", [0, 1])
def test_rows_of_one_class_pull_the_head_toward_it(model, label):
    change = model.adapt(NEW.assign(label=label)).predict(NEW)["prediction"].mean()
    assert (change - model.predict(NEW)["prediction"].mean()) * (2 * label - 1) > 0.1


def test_only_labelled_training_rows_are_learned(model):
    rows = NEW.assign(split=["train", "test"] * 48)
    rows.loc[rows["task"] == "t31", "label"] = None
    adapted = model.adapt(rows)
    assert adapted.report["status"].to_dict() == {"t30": "new", "t31": "no rows"}
    assert difference(adapted, model.adapt(NEW.iloc[:48:2]), NEW) == 0
    assert adapted.predict(NEW).groupby("task")["known_task"].all().tolist() == [True, False]


def test_heads_land_in_the_right_chunks(model, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_BYTES", 4 * model.heads.chunks[0]()[0].nbytes)
    heads = store.HeadStore.holding(model.network, model.heads.chunks[0]())
    rows = pd.concat([OLD.assign(task=OLD["task"] + "b").iloc[:500], NEW.assign(task="t9")])
    replace(model, heads=heads).adapt(rows).save("run")
    assert len(ldr.load("run").heads.chunks) == 11
    assert difference(ldr.load("run"), model.adapt(rows), pd.concat([rows, OLD])) == 0


def test_mistakes_are_named(model):
    with pytest.raises(ldr.LDRError, match="mode must be one of update, replace"):
        model.adapt(NEW, mode="add")
    with pytest.raises(ldr.LDRError, match="no labelled training rows"):
        model.adapt(NEW.assign(split="test"))
    with pytest.raises(ldr.LDRError, match="not one of the two training labels"):
        model.adapt(NEW.assign(label=2))
    with pytest.raises(ldr.LDRError, match="sharing=none"):
        fit(table(tasks=2), steps=2, sharing="none").fitted.adapt(NEW)
