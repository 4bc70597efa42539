"""A setting takes effect or is refused, and what is doubtful is said in Python too."""

import numpy as np
import pandas as pd
import pytest

import ldr
from ldr.cli import main
from ldr.errors import LDRError
from tests.support import fit, prepared, sites, table

CLASSES = sites().assign(kind=["a", "b", "c"] * 80)
ARRAYS = {"task": np.arange(40) % 4, "x": np.random.default_rng(0).normal(size=(40, 3))}
ARRAYS["label"] = ARRAYS["x"][:, 0] > 0


@pytest.mark.parametrize("layout", [{"classes": "kind"}, {"labels": ["label"]}], ids=str)
@pytest.mark.parametrize(
    "idle", [{"task": "x"}, {"task": "nowhere"}, {"label": "x"}, {"missing_task": "skip"}], ids=str
)
def test_a_key_of_the_long_layout_is_refused_in_the_others(layout, idle):
    with pytest.raises(LDRError, match=f"data.{next(iter(idle))} cannot.*likelihood=categorical"):
        ldr.TaskDataModule(CLASSES, **layout, **idle)


def test_a_saved_config_of_classes_still_runs():
    CLASSES.to_csv("rows.csv", index=False)
    words = ["data.path=rows.csv", "data.classes=kind", "trainer.max_steps=2"]
    assert main(["train", *words, "out=run"]) == 0
    assert main(["train", "--config-name", "run/config.yaml", "out=again"]) == 0
    assert main(["train", *words, "data.task=x"]) == 2


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (table(), {"categorical": ["label"]}, "data.categorical lists 'label'"),
        (table(), {"categorical": ["x1"], "ignore": ["x1"]}, "data.categorical lists 'x1'"),
        (table(), {"categorical": ["x1"], "features": ["x2"]}, "data.categorical lists 'x1'"),
        (ARRAYS, {"categorical": ["x"]}, "data.categorical lists 'x'"),
        (table(), {"scale_arrays": False}, "data.scale_arrays is for arrays"),
        (table(), {"image_size": 8}, "data.image_size is for images"),
        (ARRAYS, {"image_size": 8}, "data.image_size is for images"),
        (ARRAYS, {"decimal": ","}, "data.decimal is for tables"),
    ],
    ids=range(8),
)
def test_a_setting_with_nothing_to_act_on_is_refused(source, settings, message):
    with pytest.raises(LDRError, match=message):
        ldr.TaskDataModule(source, **settings)


def test_python_names_the_columns_that_are_left_out(caplog):
    ldr.TaskDataModule(sites().assign(same=3, note=[f"n{i}" for i in range(240)]))
    assert "left out as constant: 'same'" in caplog.text
    assert "left out as an identifier or free text: 'note'" in caplog.text


@pytest.mark.parametrize("factor", [10, 60])
def test_inputs_far_outside_the_training_range_are_named_and_counted(factor, caplog):
    trained, later = sites().assign(skewed=lambda f: np.exp(f["x"])), sites(seed=1).assign(skewed=1)
    fit(trained, steps=2).fitted.save("run")
    model = ldr.load("run")
    caplog.clear()
    for usual in (trained, later):
        model.predict(usual)
    assert not caplog.text
    model.predict(later.assign(x=factor * later["x"]))
    low, high = trained["x"].min(), trained["x"].max()
    far = ~(factor * later["x"]).between(low - (high - low) / 2, high + (high - low) / 2)
    (message,) = caplog.messages
    assert f"column 'x': {far.sum()} of 240 rows lie far outside" in message


def test_a_stray_training_value_does_not_hide_a_change_of_units(caplog):
    schema = prepared(sites().assign(x=lambda f: f["x"].mask(f.index == 7, 999))).schema
    schema.inputs(schema.read(sites().assign(x=lambda f: 60 * f["x"])))
    assert "far outside" in caplog.text


def test_a_default_that_cannot_be_refused_draws_a_warning(caplog):
    ldr.TaskDataModule(CLASSES, classes="kind", task="task")
    ldr.TaskDataModule(table(), ignore=["split"])
    assert "'task' is a feature" in caplog.text and "leaves the split in force" in caplog.text


@pytest.mark.parametrize("scaled", [True, False])
def test_so_are_those_of_an_array(scaled, caplog):
    model = fit(ARRAYS, steps=2, data={"scale_arrays": scaled}).fitted
    caplog.clear()
    model.predict(ARRAYS)
    assert not caplog.text
    model.predict(ARRAYS | {"x": ARRAYS["x"] + 50 * (np.arange(40) < 3)[:, None]})
    assert "'x': 3 of 40 rows lie far outside" in caplog.text


def test_many_such_columns_make_few_warnings(caplog):
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(240, 30))).add_prefix("f")
    schema = prepared(sites().join(x)).schema
    schema.inputs(schema.read(sites().join(x + 100)))
    assert len(caplog.messages) == 6 and "25 more columns" in caplog.messages[-1]


@pytest.mark.parametrize(
    "settings",
    [
        {"features": 0, "hidden": 8},
        {"sharing": "none", "covariance": "full"},
        {"hyperposterior": "point", "draws": 3},
        {"hyperposterior": "point", "megabytes": 10},
        {"features": 0, "backbone": "tanh"},
    ],
    ids=str,
)
def test_a_model_setting_that_another_makes_idle_draws_a_warning(settings, caplog):
    other, idle = settings
    ldr.LDRModule(**{other: settings[other]})
    assert not caplog.text
    ldr.LDRModule(**settings)
    assert f"{idle} has no effect" in caplog.text


@pytest.mark.parametrize("setting", [{"scale_arrays": False}, {"image_size": 8}])
def test_init_refuses_another_encoding_of_arrays(setting):
    with pytest.raises(LDRError, match=f"data.{next(iter(setting))} differs"):
        ldr.TaskDataModule(ARRAYS, init=fit(ARRAYS, steps=2).fitted, **setting)
