"""The grids and the direct inputs that the training rows choose."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ldr
from ldr.data.screening.pilot import log_bayes_factor
from ldr.likelihoods import LIKELIHOODS
from tests import outcomes
from tests.support import fit, log_loss, prepared, table, trainer


def rows_with(effect, rng, rows=3000, columns=5):
    x = pd.DataFrame(rng.standard_normal((rows, columns))).add_prefix("x")
    x["task"], x["colour"] = rng.integers(60, size=rows), rng.choice(list("abcde"), rows)
    x["month"], x["day"] = rng.integers(12, size=rows), rng.integers(20, size=rows)
    z = rng.standard_normal(60)[x["task"]] + x["x0"] + effect(x)
    return x.assign(label=z + rng.standard_normal(rows))


def cut(dataset):
    """The names of each grid's columns."""
    schema = dataset.schema
    return [
        sorted(schema.features[schema.owners[axis.inputs[0]]].name for axis in grid)
        for grid in dataset.screen.effects(12).grids.grids
    ]


def test_the_bayes_factor_is_a_ratio_of_normal_densities():
    estimate, error, variance = 0.7, 0.3, 0.5
    with_effect, without = (stats.norm(0, (error**2 + x) ** 0.5) for x in (variance, 0))
    found = log_bayes_factor(np.array(estimate / error**2), np.array(error**-2), variance)
    assert found == pytest.approx(with_effect.logpdf(estimate) - without.logpdf(estimate))


SHARP = {
    "x1 x2": lambda x: 1.5 * ((x["x1"] > 0) ^ (x["x2"] > 0.3)),
    "colour x3": lambda x: 3.0 * ((x["colour"] == "c") & (x["x3"] < 0.2)),
    "day month": lambda x: np.random.default_rng(9).normal(size=(12, 20))[x["month"], x["day"]],
}


@pytest.mark.parametrize("columns", SHARP)
def test_it_finds_the_columns_of_a_sharp_effect(columns, rng):
    assert cut(prepared(rows_with(SHARP[columns], rng)))[0] == columns.split()


def test_it_finds_a_threshold_in_the_columns_own_units(rng):
    dataset = prepared(rows_with(lambda x: 3.0 * (x["x1"] > 0.37), rng))
    ((axis,), *_), x1 = dataset.screen.effects(12).grids.grids, dataset.schema.features[1]
    assert x1.centre + x1.scale * np.array(axis.thresholds) == pytest.approx([0.37], abs=0.02)


def test_slopes_that_differ_by_task_get_no_grid():
    for seed in range(8):
        assert cut(prepared(table(10, 400, numeric=True, seed=seed), likelihood="gaussian")) == []


def test_uneven_or_heavy_weights_find_no_grid(rng):
    frame = rows_with(lambda x: 0, rng, rows=1500).eval("label = label > 0")
    for weight in (rng.lognormal(-0.5, 1, len(frame)), 9):
        assert cut(prepared(frame.assign(w=weight), weight="w")) == []


def test_smooth_curves_and_wild_labels_get_no_grid(rng):
    frame = rows_with(lambda x: np.tanh(2 * x["x1"]) + x["x2"] ** 2 / 4 + x["x3"] * x["x4"], rng)
    frame.loc[:3, "label"] = 9999
    assert cut(prepared(frame)) == []


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_under_every_likelihood_it_finds_a_rule_only_if_there_is_one(name, monkeypatch):
    linear = outcomes.linear
    for size, expected in ((0, []), (2, [["u", "v"]])):

        def with_rule(rng, outputs, size=size):
            frame, z = linear(rng, tasks=40, rows=50, test_rows=0, outputs=outputs)
            frame[["u", "v"]] = rng.integers(2, size=(len(z), 2))
            sign = (frame["u"] ^ frame["v"]).to_numpy() - 0.5
            return frame, z / 2 + size * np.multiply.outer(sign, [1, 0, -1] if outputs else 1)

        monkeypatch.setattr(outcomes, "linear", with_rule)
        frame, _ = outcomes.simulate(name, np.random.default_rng(0))
        assert cut(prepared(frame, likelihood=name, **outcomes.SETTINGS.get(name, {}))) == expected


@pytest.fixture(scope="module")
def dated():
    frame = rows_with(lambda x: 2 * SHARP["day month"](x), np.random.default_rng(0))
    split = np.where(frame.index % 4, "train", "test")
    return frame.assign(label=(frame["label"] > 0).astype(int), split=split)


@pytest.mark.parametrize("hyperposterior", ["sampled", "point"])
def test_the_default_gains_by_a_grid_which_is_saved_and_kept_by_init(dated, hyperposterior):
    plain, model = (
        fit(dated, 150, grids=x, hyperposterior=hyperposterior).fitted for x in (0, None)
    )
    assert log_loss(model, dated) < log_loss(plain, dated) - 0.1
    model.save("run")
    pd.testing.assert_frame_equal(ldr.load("run").predict(dated), model.predict(dated))
    later = fit(dated.head(200), 5, {"init": "run"}).fitted
    assert later.network.effects == model.network.effects
    with pytest.raises(ldr.LDRError, match="keeps the earlier run's grids"):
        fit(dated, 1, {"init": "run"}, grids=0)
    with pytest.raises(ldr.LDRError, match="init looks for no grids"):
        fit(dated, 1, {"init": plain}, grids=1)


def test_only_the_model_for_tables_has_grids_by_default(dated):
    def grids(data=None, **settings):
        data = ldr.TaskDataModule(dated, **data or {})
        return len(ldr.LDRModule(**settings).architecture_for(data).effects.grids)

    for settings in ({"direct_inputs": 0}, {"features": 0}, {"backbone": "mlp"}):
        assert (grids(**settings), grids(**settings, grids=1)) == (0, 1)
    assert grids(sharing="none") == 0
    with pytest.raises(ldr.LDRError, match=r"model\.grids needs a shared"):
        grids(sharing="none", grids=1)
    with pytest.raises(ldr.LDRError, match="cannot take effect"):
        grids({"classes": "colour", "ignore": ["task"]}, grids=1)


def wide(rng):
    def varying(x):
        return rng.standard_normal(60)[x["task"]] * x["x57"] + x["x33"]

    return rows_with(varying, rng, rows=1200, columns=60)


def test_the_heads_see_the_same_telling_columns_in_any_order(rng):
    def seen(frame):
        data = ldr.TaskDataModule(frame)
        network, schema = ldr.LDRModule(direct_inputs=6).architecture_for(data), data.dataset.schema
        return {schema.features[schema.owners[place]].name for place in network.direct_places}

    frame = wide(rng)
    assert {"x0", "x33", "x57"} <= seen(frame) == seen(frame[frame.columns[::-1]])


def test_a_checkpoint_keeps_the_inputs_and_grids_that_its_run_began_with(dated, monkeypatch):
    frame = pd.concat([dated, wide(np.random.default_rng(0)).filter(regex=r"x\d\d")], axis=1)
    with monkeypatch.context() as patch:  # as the first release chose them
        patch.setattr("ldr.data.screening.screen.Screen.possible", False)
        fit(frame, 2).trainer.save_checkpoint("old.ckpt")
    module = ldr.LDRModule(hidden=6, features=2, draws=4, chains=1)
    today = module.architecture_for(data := ldr.TaskDataModule(frame))
    trainer(4).fit(module, data, ckpt_path="old.ckpt")
    assert today.selected and today.effects
    assert not (module.fitted.network.selected or module.fitted.network.effects)
