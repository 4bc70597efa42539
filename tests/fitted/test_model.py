"""What `predict` promises."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, special, stats

from ldr.errors import LDRError
from tests.support import fit, fitted, table

COLUMNS = ["task", "prediction", "std", "lower", "upper", "known_task"]


@pytest.fixture(scope="module", params=["hard", "soft", "none"])
def model(request):
    return fitted(sharing=request.param)


def test_one_row_out_for_each_row_in_and_in_order(model):
    frame = table().drop(columns=["label", "split"]).sample(frac=1, random_state=0)
    frame.iloc[::7, 0] = "new"
    result = model.predict(frame)
    assert list(result) == COLUMNS and result.index.equals(frame.index)
    assert list(result["task"]) == list(frame["task"])
    assert list(result["known_task"]) == list(frame["task"] != "new")
    assert result["prediction"].between(result["lower"], result["upper"]).mean() > 0.95
    assert list(model.predict(frame.iloc[:0])) == COLUMNS


def test_a_row_has_one_answer_alone_in_any_batch_and_with_columns_reordered(model):
    frame = table()
    together = model.predict(pd.concat([frame] + [frame.iloc[:20]] * 40))
    for row in (0, 77):
        alone = model.predict(frame.iloc[[row], ::-1])
        pd.testing.assert_frame_equal(alone, together.iloc[[row]], atol=1e-8)


def test_a_missing_feature_is_named(model):
    with pytest.raises(LDRError, match="no column 'x2'"):
        model.predict(table().drop(columns="x2"))


def features_and_prior(model, frame):
    """For model=linear with one draw: the heads' inputs, and their prior's mean and covariance."""
    x = frame[["x1"]].to_numpy()
    train = frame["split"] == "train"
    x = np.column_stack([(x - x[train].mean()) / x[train].std(), np.ones(len(x))])
    mean, factor = (model.weights[k][0].double().numpy() for k in ("head.mean", "head.factor"))
    return x, mean, factor @ factor.T


def linear(frame):
    settings = {"features": 0, "covariance": "full", "hyperposterior": "point"}
    return fit(frame, data={"features": ["x1"], "likelihood": "auto_gaussian"}, **settings).fitted


def test_gaussian_predictions_equal_the_closed_form_in_the_labels_units():
    frame = table(numeric=True)
    model = linear(frame)
    x, mean, covariance = features_and_prior(model, frame)
    labels = frame.loc[frame["split"] == "train", "label"]
    centre, scale = labels.mean(), labels.std(ddof=0)
    own = (frame["task"] == "t3").to_numpy()
    x, y, seen = x[own], frame["label"][own].to_numpy(), (frame["split"][own] == "train").to_numpy()
    prior = centre + scale * x @ mean
    joint = scale**2 * (x @ covariance @ x.T + model.weights["noise"].item() ** 2 * np.eye(len(x)))
    gain = np.linalg.solve(joint[seen][:, seen], joint[seen][:, ~seen]).T
    expected = stats.norm(
        prior[~seen] + gain @ (y - prior)[seen],
        np.sqrt(np.diag(joint[~seen][:, ~seen] - gain @ joint[seen][:, ~seen])),
    )
    result = model.predict(frame[own][~seen])[["prediction", "std", "lower", "upper"]]
    np.testing.assert_allclose(
        result.T, [expected.mean(), expected.std(), *expected.interval(0.9)], 1e-5
    )
    evidence = stats.multivariate_normal(prior[seen], joint[seen][:, seen]).logpdf(y[seen])
    assert model.tasks.loc["t3", "evidence"] == pytest.approx(evidence, abs=1e-4)


def test_a_new_task_gets_the_sigmoid_averaged_over_the_prior():
    frame = table()
    model = linear(frame)
    x, mean, covariance = features_and_prior(model, frame)
    logit = stats.norm(x[0] @ mean, np.sqrt(x[0] @ covariance @ x[0]))
    expected, _ = integrate.quad(lambda z: special.expit(z) * logit.pdf(z), -30, 30)
    result = model.predict(frame.iloc[:1].assign(task="new")).iloc[0]
    assert result["prediction"] == pytest.approx(expected, abs=1e-6)
    assert abs(expected - special.expit(logit.mean())) > 1e-4
    assert [result["lower"], result["upper"]] == pytest.approx(special.expit(logit.interval(0.9)))


def test_map_trains_as_laplace_and_predicts_from_the_mode():
    frame = table()
    laplace, mode = (
        fit(frame, posterior=p, hyperposterior="point").fitted for p in ("laplace", "map")
    )
    assert all(torch.equal(w, mode.weights[name]) for name, w in laplace.weights.items())
    wide, point = laplace.predict(frame), mode.predict(frame)
    middle = special.expit((special.logit(wide["lower"]) + special.logit(wide["upper"])) / 2)
    np.testing.assert_allclose(point["prediction"], middle, atol=1e-8)
    assert point["std"].max() < 1e-12


def test_ids_typed_with_a_point_match_the_floats_that_pandas_reads():
    table(3).assign(task=np.repeat([0.0, 1.0, 2.0], 20)).to_csv("rows.csv", index=False)
    assert fit("rows.csv", steps=3).fitted.predict(pd.read_csv("rows.csv"))["known_task"].all()


def test_a_task_without_labels_can_be_predicted_and_similar_ids_stay_distinct():
    frame = table(3).replace({"t0": "007", "t1": "7", "t2": "NA"}).astype({"label": float})
    frame.loc[frame["task"] == "007", "label"] = np.nan
    result = fit(frame, steps=10).fitted.predict(frame).groupby("task")["known_task"].all()
    assert result.to_dict() == {"007": False, "7": True, "NA": True}
