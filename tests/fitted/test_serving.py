"""One row at a time gives what a whole table does, by other code."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import ldr
from ldr.cli import main
from ldr.data.io.reader import read_table
from ldr.data.short import ShortTable
from ldr.fitted import outliers
from ldr.inference.kernels.few_rows import SmallMixture
from ldr.likelihoods import LIKELIHOODS
from ldr.likelihoods.mixture import NormalMixture
from tests.export.support import example, trained
from tests.support import fitted, gaussian, grouped, table

ROWS = table(tasks=14, seed=1).drop(columns="split").sample(frac=1, random_state=0)


def compiled(model):
    return replace(model, network=model.network.inferring(solver="auto"))


def assert_rows_answer_as_the_table(model, rows):
    expected = model.predict(rows, level=0.8)
    for some in (slice(0, 1), slice(1, 2), slice(2, 14)):
        found = compiled(model).predict(rows[some], level=0.8)
        pd.testing.assert_frame_equal(found, expected[some], rtol=1e-7, atol=1e-9)
        found = compiled(model).predict(rows[some].to_dict("records"), level=0.8)
        pd.testing.assert_frame_equal(found, expected[some].reset_index(drop=True), rtol=1e-7)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_few_rows_of_any_likelihood(name):
    assert_rows_answer_as_the_table(*example(name))


@pytest.mark.parametrize(
    "options", [{"features": 0, "hidden": None}, {"posterior": "map"}], ids=str
)
def test_a_few_rows_with_groups(options):
    model = trained(grouped()[0], {"groups": ["item", "school"]}, **options)
    rows = grouped(seed=1, tasks=50, items=35)[0].sample(100, random_state=0)
    assert_rows_answer_as_the_table(model, rows)


@pytest.mark.parametrize("gap", [0.1, 3, 300])
def test_the_quantiles_of_a_few_rows_are_those_of_scipy(gap, rng):
    mean, std = gap * rng.standard_normal((6, 3)), np.exp(rng.standard_normal((6, 3)))
    levels, given = (0.001, 0.4, 0.95), (torch.tensor(mean), torch.tensor(std**2))

    def quantile(level, row):
        def excess(x):
            return stats.norm.cdf(x, mean[:, row], std[:, row]).mean() - level

        return optimize.brentq(excess, -1e4, 1e4)

    expected = [[quantile(level, row) for row in range(3)] for level in levels]
    np.testing.assert_allclose(SmallMixture(*given).quantiles(levels), expected, atol=1e-6)
    moments = (kind(*given).sigmoid_moments() for kind in (SmallMixture, NormalMixture))
    torch.testing.assert_close(*moments)


CELLS = st.sampled_from(
    [
        None,
        np.nan,
        0,
        1,
        -3,
        2**60 + 1,
        1.0,
        0.5,
        1e200,
        True,
        "",
        " t1 ",
        "1.0",
        "1,5",
        "red",
        "NA",
    ]
)


@settings(max_examples=150, deadline=None)
@given(
    st.lists(st.fixed_dictionaries({"x": CELLS}, optional={"y": CELLS}), min_size=1, max_size=3),
    st.sampled_from([list, pd.DataFrame, lambda rows: pd.DataFrame(rows).convert_dtypes()]),
)
def test_a_short_table_reads_its_cells_as_any_table_does(records, form):
    source = form(records)
    short = ShortTable.of(source, "task", ".", lambda: read_table(source, skip_rows=0))
    usual = read_table(source, skip_rows=0)
    assert type(short) is ShortTable and (short.names, short.source) == (usual.names, usual.source)
    for truths in (False, True):
        np.testing.assert_equal(short.numbers("x", truths), usual.numbers("x", truths))
    for method in ("text", "words", "classes"):
        pd.testing.assert_series_equal(
            getattr(short, method)("x"), getattr(usual, method)("x"), check_names=False
        )


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.set_axis(["a"] * len(rows)),
        lambda rows: rows.set_index("task"),
        lambda rows: rows.astype({"task": object, "x1": "float32", "colour": "category"}),
        lambda rows: rows.astype({"task": "category"}).rename(columns={"x1": " X1"}),
        lambda rows: rows.assign(task=np.arange(len(rows), dtype="int16"), **{"Unnamed: 0": 1}),
    ],
)
def test_a_short_frame_keeps_its_index_and_types_and_is_left_as_it_was(change):
    rows = change(ROWS)
    few, before = rows[:3].copy(), rows[:3].copy()
    found = fitted().predict(few)
    pd.testing.assert_frame_equal(found, fitted().predict(rows)[:3])
    found.iloc[0, 0], found.columns.name = found.iloc[1, 0], "changed"
    pd.testing.assert_frame_equal(few, before)
    assert fitted().predict(few).columns.name is None


def test_a_record_gets_the_warnings_and_errors_of_a_table(caplog):
    record = {"task": "t1", "x1": 1e4, "x2": 0, "colour": "mauve"}
    fitted().predict(record)
    assert "'x1': 1 of 1 rows lie far" in caplog.text and "does not know" in caplog.text
    for change, message in (
        ({"x1": np.inf}, "column 'x1', row 1: .* is infinite"),
        ({"x2": "high"}, "column 'x2', row 1: 'high' is not a number"),
        ({"task": " "}, "is no task id"),
    ):
        with pytest.raises(ldr.LDRError, match=message):
            fitted().predict(record | change)
    with pytest.raises(ldr.LDRError, match="the record has no column 'x1'"):
        fitted().predict({"task": "t1"})


def test_a_key_that_records_spell_differently_is_refused():
    first, second = ROWS[:2].to_dict("records")
    second["X1"] = second.pop("x1")
    for others in (0, 100):
        with pytest.raises(ldr.LDRError, match="keys 'x1', 'X1' are in different records"):
            fitted().predict([first, second] + [first] * others)
    assert fitted().adapt(first | {"task": "Total"}).report["status"].tolist() == ["new"]


def test_a_new_level_that_rests_on_one_record_is_warned_of(caplog):
    model = trained(grouped()[0], {"groups": ["item", "school"]})
    record = {"task": 0, "item": 3, "school": 0, "x": 0.5, "label": 1.0}
    model.adapt(record)
    assert "later calls" not in caplog.text
    model.adapt(record | {"item": 99})
    assert "In 'item', the effect of '99' is learned from 1 row alone" in caplog.text


def test_an_interval_has_the_level_that_is_asked_for():
    model, rows = gaussian(), ROWS[:40]
    model.save("run")
    rows.to_csv("rows.csv", index=False)
    assert main(["predict", "run=run", "data.path=rows.csv", "out=p.csv", "level=0.5"]) == 0
    query = model.schema.query(model.schema.read(rows), model.ledger.ids)
    task = torch.tensor(model.tasks.index.get_indexer(rows["task"]))
    logits, units = model.predictor(query.inputs, task).logits, model.schema.likelihood
    spread = (logits.variance + model.weights["noise"][:, None] ** 2).sqrt()
    for found in (model.predict(rows, level=0.5), pd.read_csv("p.csv")):
        ends = (found[["lower", "upper"]].to_numpy().T[:, None] - units.centre) / units.scale
        below = stats.norm.cdf(ends, logits.mean, spread).mean(1)
        np.testing.assert_allclose(below, np.broadcast_to([[0.25], [0.75]], (2, 40)), atol=1e-6)


@pytest.mark.parametrize("level", [0, 1, 95, np.nan, "0.9"])
def test_a_level_that_is_no_probability_is_refused(level):
    with pytest.raises(ldr.LDRError, match="level must lie between 0 and 1"):
        fitted().predict(ROWS[:1], level=level)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize(("device", "message"), [("cuda", "sees no GPU"), ("mps", "cpu, cuda or")])
def test_a_device_that_cannot_be_used_is_refused(device, message, capsys):
    fitted().save("run")
    for work in (fitted().predict, fitted().adapt, lambda _, **x: ldr.load("run", **x)):
        with pytest.raises(ldr.LDRError, match=message):
            work(ROWS, device=device)
    ROWS.to_csv("rows.csv", index=False)
    for command in ("predict", "adapt", "evaluate"):
        assert main([command, "run=run", "data.path=rows.csv", "out=new", f"device={device}"]) == 2
        assert message in capsys.readouterr().err


def test_rows_that_come_one_by_one_give_the_exact_posterior_and_are_saved():
    first, rows = gaussian(), table(16, 4, numeric=True, seed=1)
    rows, model = rows.drop(columns="split").sample(frac=1, random_state=0), first
    before = first.predict(rows)
    for record in rows.to_dict("records"):
        model = model.adapt(record, mode="append")
    model.save("run")
    at_once, again = first.adapt(rows, mode="append"), ldr.load("run")
    pd.testing.assert_frame_equal(again.predict(rows), at_once.predict(rows), atol=1e-3)
    pd.testing.assert_frame_equal(again.tasks, at_once.tasks, atol=1e-3)
    pd.testing.assert_frame_equal(first.predict(rows), before, check_exact=True)
    assert again.adapt(rows[:1]).report["status"].tolist() == ["unchanged"]


def test_a_model_keeps_none_of_the_models_before_the_last():
    model = fitted().adapt(ROWS[:1])
    ledger = weakref.ref(model.ledger)
    for row in (1, 2):
        model = model.adapt(ROWS[row : row + 1])
    gc.collect()
    assert ledger() is None and model.report["rows"].tolist() == [1]


def test_outlier_checks_are_put_off_only_where_they_cannot_warn(monkeypatch):
    calls, factors = [], outliers.log_bayes_factors
    monkeypatch.setattr(outliers, "log_bayes_factors", lambda *x: calls.append(1) or factors(*x))
    adapted = fitted().adapt(ROWS[:1])
    assert not calls
    report = adapted.report.iloc[0]
    assert calls and report["surprise"] < -np.log(0.01) and report["warning"] == ""
    calls.clear()
    fitted().adapt(ROWS.query("task == 't13'"))
    assert calls
