import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from ldr.data.io.reader import read_table
from ldr.evaluation import diagnostics, intervals
from ldr.evaluation.comparison import Comparison, Method, _gains, compare
from ldr.evaluation.intervals import Interval
from ldr.evaluation.scores import evaluate
from tests.support import fit, fitted, table

FRAME = table(rows=40)


@pytest.fixture(scope="module")
def model():
    return fit(FRAME, steps=100).fitted


def compared(model, frame, **settings):
    found = read_table(frame)
    return compare(model, found, evaluate(model, found, **settings))


def test_the_interval_of_a_mean_is_students_and_repeated_rows_do_not_narrow_it(rng):
    values = pd.Series(rng.normal(size=30))
    expected = stats.t.interval(0.9, 29, values.mean(), values.sem())
    assert intervals.mean(values, values.index)[1:] == pytest.approx(expected)
    thrice = pd.concat([values] * 3)
    assert intervals.mean(thrice, thrice.index)[1:] == pytest.approx(expected)


def test_the_interval_of_an_auc_is_the_bootstraps(rng):
    labels = pd.Series(rng.random(400) < 0.25).astype(float)
    scores = (labels + rng.normal(size=400)).round(1)
    samples = rng.integers(400, size=(500, 400))
    areas = [roc_auc_score(labels.to_numpy()[i], scores.to_numpy()[i]) for i in samples]
    value, *ends = intervals.auc(
        pd.DataFrame({"label": labels, "prediction": scores, "row": labels.index})
    )
    assert value == pytest.approx(roc_auc_score(labels, scores))
    assert ends == pytest.approx(np.quantile(areas, [0.05, 0.95]), abs=0.008)


def test_one_task_that_is_really_worse_is_found_among_many_that_lose_by_chance(rng):
    tasks = pd.Series(np.repeat(np.arange(300), 20))
    found = _gains(rng.normal(0, 0.5, len(tasks)) - 0.7 * (tasks == 7), tasks)
    assert (found["gain"] < 0).sum() > 100 and list(found.index[found["worse"]]) == [7]


def test_one_unlucky_row_does_not_condemn_a_task_of_two():
    gains = pd.Series(np.random.default_rng(1).normal(0, 0.2, 2000))
    gains[0] = -5.0
    found = _gains(gains, pd.Series(np.arange(2000) // 2))
    assert found["gain"].idxmin() == 0 and not found["worse"].any()


def test_the_baselines_never_see_a_test_label(model):
    flipped = FRAME.assign(label=FRAME["label"].mask(FRAME["split"] == "test", 1 - FRAME["label"]))
    right, wrong = compared(model, FRAME), compared(model, flipped)
    for name in ("pooled", "separate"):
        assert right.methods[name].auc.value == pytest.approx(1 - wrong.methods[name].auc.value)
    assert right.caveat is None and right.on_sharing.startswith(("Sharing helped", "It is unclear"))
    assert wrong.on_sharing.startswith("Sharing did not help")
    assert wrong.verdict.startswith("The model predicts worse")


@pytest.mark.parametrize(
    ("gap", "said"),
    [
        ((0.02, 0.01, 0.03), "predicts better than the best of the other methods, a mixed model"),
        ((0.002, -0.01, 0.01), "Too close to call: the model is ahead of"),
        ((-0.002, -0.01, 0.01), "Too close to call: the model is behind"),
    ],
)
def test_the_verdict_is_on_the_best_baseline_and_sharing_on_the_best_that_does_not_share(gap, said):
    def method(description, *excess):
        return Method(description, *[None] * 5, Interval(*excess))

    methods = {
        "separate": method("one each", 0.1, 0.05, 0.15),
        "mixed": method("a mixed model", *gap),
    }
    found = Comparison(methods, pd.DataFrame(), None, shared=True)
    assert said in found.verdict
    assert found.on_sharing == "Sharing helped: log loss is 0.10 lower than with one each."


def test_it_says_why_there_are_no_baselines(model):
    test = FRAME[FRAME["split"] == "test"]
    assert "no training rows" in compared(model, test).caveat
    assert "no training rows" in compared(model, test.drop(columns="split")).caveat
    assert "not trained on" in compared(model, FRAME, every_row=True).caveat
    assert list(compared(model, test).methods) == ["ldr"]
    assert "may be unfair" in compared(model, table(seed=1)).caveat


def test_tasks_that_the_model_never_saw_are_new_to_the_baselines_too():
    frame = table(numeric=True)
    frame["label"] += 1000 * np.arange(12).repeat(20) * (frame["task"] != "t11")
    found = compared(fit(frame[:200], steps=30).fitted, frame)
    new = found.by_task.set_index("task").loc[["t10", "t11"]]
    assert new["separate_log_loss"].equals(new["base_rate_log_loss"]) and not new["worse"].any()
    known = found.by_task["separate_log_loss"][:10]
    assert found.caveat is None and known.mean() < stats.norm.entropy(scale=5) + 0.6


def test_a_file_with_some_of_the_classes_gets_no_baselines():
    frame = table().drop(columns=["task", "label"])
    model = fit(frame, 3, {"classes": "colour"}).fitted
    assert "all the classes" in compared(model, frame[frame["colour"] == "red"]).caveat


def test_tasks_without_test_rows_do_not_make_the_others_in_sample(model):
    some = FRAME[(FRAME["split"] == "train") | (FRAME["task"] == "t0")]
    assert not evaluate(model, read_table(some)).overall["in_sample"]


def test_test_rows_are_in_sample_if_the_run_ignored_the_split():
    model = fit(FRAME.drop(columns="split"), steps=3).fitted
    assert evaluate(model, read_table(FRAME)).overall["in_sample"]


def test_distances_in_the_task_map_are_those_between_predictions():
    frame = table(numeric=True)
    model, probe = fitted(numeric=True), frame.head(40)
    places = diagnostics.task_map(model, model.schema.inputs(read_table(probe)))
    means = model.predict_tasks(probe)
    expected = ((means["t0"] - means["t5"]) ** 2).mean() ** 0.5
    assert np.linalg.norm(places.loc["t0"] - places.loc["t5"]) == pytest.approx(expected)


def test_one_shared_curve_uses_one_feature(rng):
    frame = table(tasks=30, numeric=True)
    slopes = rng.normal(size=30).repeat(20)
    frame["label"] = slopes * np.tanh(2 * frame["x1"]) + rng.normal(0, 0.05, len(frame))
    model = fit(frame, 200, {"likelihood": "gaussian"}, features=4, direct_inputs=0).fitted
    variances = diagnostics.feature_variances(model, diagnostics.probe(model, read_table(frame)))
    assert diagnostics.features_in_use(variances) == 1
    noise = model.weights["noise"].square().mean().item()
    assert variances.sum() * noise == pytest.approx(1, abs=0.25)  # the labels are standardised
