import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

import ldr
from ldr.likelihoods import LIKELIHOODS
from scripts.benchmark_explain import simulate as with_known_effects
from tests.outcomes import SETTINGS, simulate
from tests.support import fit, fitted, grouped, shared, table

NUMBERS = table(numeric=True)
MIXED = {"features": 0, "hidden": None, "covariance": "full", "hyperprior": "flat", "draws": 24}
MIXED |= {"hyperposterior": "point", "posterior": "laplace", "solver_steps": 4}


def logit(model, row, task):
    """Its posterior mean, by way of the predictor."""
    query = model.schema.query(model.schema.read(row), model.ledger.ids)
    number = torch.tensor(model.tasks.index.get_indexer([task]))
    z = model.predictor(query.inputs, number, query.extras).logits.mean.mean(0)[0]
    return model.schema.likelihood.logit_centre + model.schema.likelihood.logit_scale * z.numpy()


def test_known_effects_are_found_in_tasks_with_unequal_mixes():
    frame, settings, truth = with_known_effects("gaussian", np.random.default_rng(0), tasks=200)
    found = fit(frame, 500, settings, hidden=8, features=3, draws=24).fitted.explain(frame)
    features = found.features.set_index("feature")
    assert set(features.index[-3:]) == {"idle1", "idle2", "idle_kind"}
    assert features.loc[["up", "down"], "effect"].tolist() == pytest.approx([0.8, -0.5], abs=0.1)
    assert features.loc["varies", "between_task_sd"] == pytest.approx(0.3, abs=0.08)
    bend = found.curves.query("feature == 'bends'")
    assert np.corrcoef(bend["effect"], bend["value"].astype(float).abs())[0, 1] > 0.9

    tasks = found.tasks.set_index("task").rename(int).sort_index()
    ranks, raw = stats.rankdata(-truth), frame.groupby("task")["label"].mean()
    assert np.corrcoef(raw, truth)[0, 1] < 0.7 and np.corrcoef(tasks["effect"], truth)[0, 1] > 0.85
    assert 0.85 <= ((tasks["lower"] < truth) & (truth < tasks["upper"])).mean() <= 0.96
    assert 0.85 <= ((tasks["rank_lower"] <= ranks) & (ranks <= tasks["rank_upper"])).mean() <= 0.96
    sds = found.variance.set_index("source")["sd"]
    assert sds[["tasks", "noise"]].tolist() == pytest.approx([0.6, 1.5], abs=0.1)


@pytest.mark.parametrize("sharing", ["hard", "soft"])
def test_a_tasks_effect_is_its_mean_prediction_for_the_same_rows(sharing):
    model, rows = fitted(numeric=True, sharing=sharing), NUMBERS[::3]
    means = model.predict_tasks(rows).mean()
    tasks = model.explain(rows).tasks.set_index("task")
    np.testing.assert_allclose(tasks["effect"], (means - means.mean())[tasks.index], atol=1e-6)
    assert tasks["effect"].is_monotonic_decreasing and [*tasks["rank"]] == [*range(1, 13)]


def test_a_curve_is_the_mean_prediction_of_all_tasks_with_the_column_set_to_each_value():
    model = fitted(numeric=True)
    found = model.explain(NUMBERS)
    for name in ("x2", "colour"):
        curve = found.curves[found.curves["feature"] == name]
        each = (NUMBERS.assign(**{name: value}) for value in curve["value"])
        means = np.array([model.predict_tasks(rows).to_numpy().mean() for rows in each])
        np.testing.assert_allclose(curve["effect"], means - means @ curve["share"], atol=1e-4)


@pytest.mark.parametrize("linear", [False, True], ids=["sampled", "linear point"])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_every_likelihood_is_explained_and_a_rows_parts_add_up(name, linear):
    rng = np.random.default_rng(7)
    frame, _ = simulate(name, rng, tasks=5, rows=16, test_rows=0, inputs=2)
    settings = {"likelihood": name, **SETTINGS.get(name, {})}
    model = fit(frame, 8, settings, solver="torch", **MIXED if linear else {}).fitted
    found, contrasts = model.explain(frame), model.schema.likelihood.contrasts()
    for each in (found.features, found.tasks, found.curves, parts := found.contributions(20)):
        assert ((each["lower"] < each["effect"]) & (each["effect"] < each["upper"])).all()
        assert ("ratio" in each) == (name not in ("gaussian", "student"))
    totals = parts.groupby(parts.get("class", np.zeros(len(parts))), sort=False)["effect"].sum()
    expected = np.stack([*contrasts.values()]) @ np.ravel(logit(model, frame[20:21], "1"))
    np.testing.assert_allclose(totals, expected, atol=1e-5)


def test_a_group_has_its_part_of_a_row_and_of_the_variance():
    frame, _ = grouped(tasks=16)
    model = fit(frame, 30, {"groups": ["school", "item"]}).fitted
    found = model.explain(frame)
    parts = found.contributions(5).set_index("name")
    assert parts["effect"].sum() == pytest.approx(model.predict(frame[5:6])["prediction"].item())
    level = model.group_effects.loc["item", str(frame["item"][5])]
    assert parts.loc["item", ["effect", "upper"]].tolist() == pytest.approx(
        level[["effect", "upper"]].tolist(), abs=1e-4
    )
    assert [*found.variance["source"][:3]] == ["tasks", "school", "item"]
    new = model.explain(frame[:1].assign(item="new", task="new")).contributions().set_index("name")
    unknown = model.predict(frame[:1].assign(item="new", task="new"))["prediction"].item()
    assert new["effect"]["item"] == 0 and new["effect"].sum() == pytest.approx(unknown)


def test_a_linear_model_of_one_task_has_the_coefficients_of_least_squares():
    rng = np.random.default_rng(7)
    frame = table(tasks=1, rows=200, numeric=True).drop(columns="split")
    frame = frame.assign(x1=100 + 20 * frame["x1"], grade=rng.integers(1, 4, 200))
    model = fit(frame, 400, {"likelihood": "gaussian", "slopes": []}, **MIXED).fitted
    found = model.explain(frame)
    terms = found.mixed_model.coefficients.set_index("term")
    x = pd.get_dummies(
        frame[["x1", "x2", "colour", "grade"]],
        columns=["colour", "grade"],
        prefix_sep=": ",
        drop_first=True,
    )
    x = x.astype(float).assign(**{"(Intercept)": 1.0})[terms.index].to_numpy()
    slopes, (squares,), *_ = np.linalg.lstsq(x, frame["label"])
    errors = np.sqrt(squares / 200 * np.linalg.inv(x.T @ x).diagonal())
    np.testing.assert_allclose(terms["estimate"], slopes, atol=0.03)
    np.testing.assert_allclose(terms["std_error"][1:], errors[1:], rtol=0.02)
    # Without interactions a feature's part is its slope times its distance from the mean.
    part = found.contributions(7).set_index("name").loc["x1", "effect"]
    assert part == pytest.approx(
        terms["estimate"]["x1"] * (frame["x1"][7] - frame["x1"].mean()), 1e-4
    )


# The file, its slopes that vary, and lme4 1.1-31's fixed effects and variances, in its order.
LME4 = {
    "sleepstudy": ("sleepstudy", None, [251.4051, 10.4673], [565.477, 32.6818, 654.946]),
    "intercepts": ("contraception", [], [-0.703260, 0.009018, 0.653275], [0.191530]),
    "slopes": ("contraception", ["urban"], [-0.720445, 0.009255, 0.741591], [0.355373, 0.671004]),
}


@pytest.mark.parametrize("case", LME4)
def test_the_mixed_model_table_is_lme4s(case):
    name, slopes, fixed, variances = LME4[case]
    path, data = shared(f"lme4/{name}.csv"), {"likelihood": "auto_gaussian", "slopes": slopes}
    fit(path, 500, data, **MIXED).fitted.save("run")
    coefficients, components, covariance = ldr.load("run").explain(path).mixed_model
    np.testing.assert_allclose(coefficients["estimate"], fixed, rtol=2e-3)
    np.testing.assert_allclose(components["variance"], variances, rtol=5e-3)
    if off_diagonal := {"sleepstudy": 11.0551, "slopes": -0.396727}.get(case):
        assert covariance.iloc[0, 1] == pytest.approx(off_diagonal, rel=2e-2)


def test_standard_errors_are_those_of_generalised_least_squares():
    frame = NUMBERS.drop(columns=["split", "colour"])
    found = fit(frame, 100, {"likelihood": "gaussian"}, **MIXED).fitted.explain(frame).mixed_model
    noise, information = found.components["variance"].iloc[-1], 0
    for _, rows in frame.groupby("task"):
        x = np.c_[np.ones(len(rows)), rows[["x1", "x2"]]]
        covariance = x @ found.covariance.to_numpy() @ x.T + noise * np.eye(len(x))
        information += x.T @ np.linalg.solve(covariance, x)
    errors = np.linalg.inv(information).diagonal() ** 0.5
    np.testing.assert_allclose(found.coefficients["std_error"], errors, rtol=1e-3)


@pytest.mark.parametrize(
    ("data", "settings", "said"),
    [
        ({"slopes": ["x1"]}, {}, "needs model=linear"),
        ({"slopes": ["label"]}, MIXED, "no feature for"),
        ({"slopes": ["x1"], "init": True}, {}, "data.slopes differs"),
    ],
)
def test_slopes_that_cannot_take_effect_are_refused(data, settings, said):
    with pytest.raises(ldr.LDRError, match=said):
        fit(table(), 1, data | {"init": data.get("init") and fitted()}, **settings)


def test_columns_of_every_kind_get_their_own_words_and_overlaps_are_named():
    rng = np.random.default_rng(7)
    frame = table()
    frame["total"] = frame["x1"] + frame["x2"] + 0.1 * rng.normal(size=240)
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(700, size=240), "D")
    frame["income"] = np.where(rng.random(240) < 0.2, np.nan, rng.normal(5e4, 1e4, 240))
    frame["smokes"] = rng.integers(2, size=240)
    frame["grade"] = pd.Categorical(rng.choice([*"cba"], 240), [*"cba"], ordered=True)
    found = fit(frame, 8).fitted.explain(frame)
    words = found.features.set_index("feature")["contrast"]
    expected = ["per 200 days", "per 10,000", "1 against 0", "'a' against 'c'"]
    assert words[["day", "income", "smokes", "grade"]].tolist() == expected
    income = found.curves.query("feature == 'income'").iloc[-1]
    assert (income["value"], income["share"]) == ("(missing)", frame["income"].isna().mean())
    np.testing.assert_allclose(found.tasks["ratio"], np.exp(found.tasks["effect"]))
    overlaps = found.correlated.set_index("feature")["r_squared"]
    assert set(overlaps.index) == {"x1", "x2", "total"}
    assert overlaps["total"] == pytest.approx(1 - 0.01 / frame["total"].var(), abs=0.003)
    assert "cannot be told apart" in found.report()


def test_arrays_wide_tables_and_tables_without_features_are_explained():
    rng = np.random.default_rng(7)
    x, task = rng.normal(size=(120, 3)), np.arange(120) % 4
    label = (rng.random(120) < special.expit(4 * x[:, 1])).astype(int)
    arrays = {"x": x, "task": task, "label": label}
    assert fit(arrays).fitted.explain(arrays).features["feature"][0] == "x[1]"
    images = arrays | {"x": rng.normal(size=(120, 8, 8))}
    whole = fit(images, 3).fitted.explain(images).features.iloc[0]
    assert whole["importance"] > 0 and np.isnan(whole["effect"])
    wide = pd.DataFrame({"x": x[:, 0], "cm": 100 * x[:, 0] + x[:, 1], "m": x[:, 0] + x[:, 2]})
    found = fit(wide, 30, {"labels": ["cm", "m"]}).fitted.explain(wide)
    assert "standard deviations" in found.unit and "m" in [*found.contributions(0, "M")["value"]]
    assert "Which tasks really differ" not in found.report()
    bare = table()[["task", "label"]]
    found = fit(bare, 8, features=0, hidden=None).fitted.explain(bare)
    assert found.features.empty and "Which tasks really differ" in found.report()


def test_what_cannot_be_explained_is_refused_with_the_remedy():
    with pytest.raises(ldr.LDRError, match="sharing=none"):
        fitted(sharing="none").explain(table())
    one = fitted().explain(table()[:1].drop(columns="label"))
    assert len(one.contributions()) == 5
    with pytest.raises(ldr.LDRError, match="One row has only its contributions"):
        _ = one.features
    with pytest.raises(ldr.LDRError, match="has 1 row, so"):
        one.contributions(1)
    with pytest.raises(ldr.LDRError, match="Give it the training table"):
        _ = fitted(hyperposterior="point").explain(table().drop(columns="label")).features
