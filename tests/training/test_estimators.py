import pickle
import warnings

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

import ldr
from tests.support import table

SMALL = {"hidden": 4, "features": 2, "hyperposterior": "point", "max_steps": 30}


def xy(numeric=False):
    frame = table(rows=24, numeric=numeric)
    return frame.drop(columns=["label", "split"]), frame["label"]


def test_a_pipeline_in_cross_validation_gains_from_the_tasks():
    x, y = xy(numeric=True)
    scaler = make_column_transformer(
        (StandardScaler(), ["x1"]), remainder="passthrough", verbose_feature_names_out=False
    ).set_output(transform="pandas")
    folds = KFold(2, shuffle=True, random_state=0)
    ours = cross_val_score(make_pipeline(scaler, ldr.LDRRegressor("task", **SMALL)), x, y, cv=folds)
    assert (
        ours.mean() > cross_val_score(LinearRegression(), x[["x1", "x2"]], y, cv=folds).mean() + 0.1
    )


def test_frames_and_arrays_agree_and_labels_keep_their_names():
    x, y = xy()
    y = y.map({0: "well", 1: "ill"})
    by_name = ldr.LDRClassifier("task", **SMALL).fit(x, y)
    by_position = clone(by_name).set_params(task_column=0).fit(x.to_numpy(), y)
    chances = by_name.predict_proba(x)
    np.testing.assert_allclose(chances, by_position.predict_proba(x.to_numpy()))
    assert by_name.classes_.tolist() == ["ill", "well"] and by_name.score(x, y) > 0.75
    assert (pickle.loads(pickle.dumps(by_name)).predict_proba(x) == chances).all()
    assert np.abs(by_name.predict_proba(x.assign(task="new")) - chances).max() > 0.05
    with pytest.raises(ldr.LDRError, match="task_column='site' is not a column of X"):
        ldr.LDRClassifier("site").fit(x, y)


def test_many_classes_with_one_task_and_with_tasks_that_disagree():
    x, y = load_iris(return_X_y=True)
    assert ldr.LDRClassifier(**SMALL).fit(x[::2], y[::2]).score(x[1::2], y[1::2]) > 0.85
    task = np.arange(150) // 2 % 2
    x, y = np.c_[x, task], (y + task) % 3
    classifier = ldr.LDRClassifier(-1, **SMALL).fit(x[::2], y[::2])
    assert classifier.score(x[1::2], y[1::2]) > 0.8
    np.testing.assert_allclose(classifier.predict_proba(x).sum(1), 1)


@parametrize_with_checks([ldr.LDRClassifier(**SMALL), ldr.LDRRegressor(**SMALL)])
def test_every_check_of_check_estimator(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("error")
def test_a_fit_draws_no_warning_and_hides_none_of_lightnings(monkeypatch):
    ldr.LDRClassifier("task", **SMALL).fit(*xy())
    frozen = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4).eval())
    ldr.LDRClassifier("task", backbone=frozen, max_steps=5).fit(*xy())

    def warn(_):
        warnings.warn_explicit("Look at this", UserWarning, "", 0, module="lightning.pytorch")

    monkeypatch.setattr(ldr.LDRModule, "on_train_epoch_start", warn)
    with pytest.raises(UserWarning, match="Look at this"):
        ldr.LDRClassifier("task", **SMALL).fit(*xy())


def test_the_regressor_takes_counts_but_not_classes(rng):
    x = rng.uniform(-1, 1, (400, 1))
    counts = rng.poisson(np.exp(2 + 2 * x[:, 0]))
    regressor = ldr.LDRRegressor(likelihood="poisson", features=0, max_steps=60)
    mean, std = clone(regressor).fit(x, counts).predict([[0.0], [0.8]], return_std=True)
    np.testing.assert_allclose([mean, std**2], np.exp([[2, 3.6]] * 2), rtol=0.1)
    with pytest.raises(ldr.LDRError, match="use LDRClassifier"):
        regressor.set_params(likelihood="bernoulli").fit(x, counts > 5)
