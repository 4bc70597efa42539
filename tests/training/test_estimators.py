import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

import ldr
from tests.outcomes import LEVELS, simulate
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


# It asks for seven digits, and the columns' scaling and the batches go by rows, not by weights.
INEXACT = {"check_sample_weight_equivalence_on_dense_data": "equal in the likelihood only"}


@parametrize_with_checks(
    [ldr.LDRClassifier(**SMALL), ldr.LDRRegressor(**SMALL)],
    expected_failed_checks=lambda _: INEXACT,
)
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


@pytest.mark.parametrize("numeric", [False, True])
def test_a_sample_weight_is_so_many_copies_of_its_row(numeric):
    x, y = xy(numeric)
    copies = np.where((y > y.median()) == (x["x1"] > 0), 5, np.arange(len(y)) % 2)
    estimator = (ldr.LDRRegressor if numeric else ldr.LDRClassifier)("task", **SMALL)
    estimator.set_params(features=0, hidden=None, max_steps=80)

    def answers(*rows):
        fitted = clone(estimator).fit(*rows)
        return fitted.predict(x) if numeric else fitted.predict_proba(x)

    repeated = answers(x.loc[x.index.repeat(copies)], y.repeat(copies))
    error, unweighted = (np.abs(answers(x, y, w) - repeated).mean() for w in (copies, None))
    assert error < unweighted / 10
    with pytest.raises(ldr.LDRError, match=r"row 3: '-1.0' is not a weight"):
        estimator.fit(x, y, np.r_[1, 1, -1, copies[3:]])


def test_columns_of_x_can_be_exposures_and_events(rng):
    for name, role in (("negative_binomial", "exposure"), ("weibull", "event")):
        frame, _ = simulate(name, rng, tasks=8, inputs=1)
        x = frame[["task", "x0", role]]
        regressor = ldr.LDRRegressor("task", **SMALL, **{role: role}).fit(x, frame["label"])
        assert regressor.model_.schema.likelihood.name == name
        ratio = regressor.predict(x.assign(**{role: 2 * x[role]})) / regressor.predict(x)
        np.testing.assert_allclose(ratio, 2 if role == "exposure" else 1)


def test_successes_are_scored_as_shares():
    frame, _ = simulate("binomial", np.random.default_rng(0), tasks=8, inputs=1)
    x, y = frame[["task", "x0", "trials"]], frame["label"]
    regressor = ldr.LDRRegressor("task", trials="trials", **SMALL).fit(x, y)
    assert regressor.score(x, y) == r2_score(y / x["trials"], regressor.predict(x)) > 0.1


def test_classes_are_categorical_and_levels_make_them_ordinal():
    frame, _ = simulate("ordinal", np.random.default_rng(0), tasks=8, inputs=1)
    x, y = frame[["task", "x0"]], frame["label"]
    for levels, name in ((None, "categorical"), (LEVELS, "ordinal")):
        classifier = ldr.LDRClassifier("task", levels=levels, **SMALL).fit(x, y)
        assert classifier.model_.schema.likelihood.name == name
        assert classifier.classes_.tolist() == sorted(LEVELS)
        shares = y.value_counts(normalize=True)[classifier.classes_]
        np.testing.assert_allclose(classifier.predict_proba(x).mean(0), shares, atol=0.03)
    ordered = y.astype(pd.CategoricalDtype(LEVELS, ordered=True))
    by_type = ldr.LDRClassifier("task", **SMALL).fit(x, ordered)
    np.testing.assert_array_equal(by_type.predict_proba(x), classifier.predict_proba(x))
    with pytest.raises(ldr.LDRError, match="Words have no order"):
        ldr.LDRClassifier(likelihood="ordinal").fit(x, y)
    with pytest.raises(ldr.LDRError, match="'severe', which levels lacks"):
        classifier.set_params(levels=LEVELS[:3]).fit(x, y)
