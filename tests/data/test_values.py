"""A value means the same whatever its column's type, and whatever stands beside it."""

import datetime
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ldr
from ldr.cli import main
from ldr.data import values
from ldr.data.io.reader import read_table
from ldr.data.names import Names
from ldr.errors import LDRError
from ldr.evaluation.scores import evaluate
from tests.support import ROOT, fit, prepared, sites

NOON = pd.Timestamp("2023-01-13 12:00")
DAYS = pd.Series(pd.date_range("2023-01-01", periods=240))


def encoded(schema, **columns):
    return schema.inputs(read_table(pd.DataFrame(columns)))


@pytest.mark.parametrize(
    ("spelling", "forms"),
    [
        ("101", [101, 101.0, np.float32(101), np.uint8(101), Decimal(101), " 101 ", b"101"]),
        ("1.1", [1.1, np.float32(1.1), Decimal("1.1")]),
        ("0", [0, -0.0]),
        ("0.00001", [1e-5]),
        ("10000000000000000", [1e16, 10**16]),
        ("2023-01-13", [NOON.date(), NOON.normalize(), np.datetime64("2023-01-13", "s")]),
        ("2023-01-13 12:00:00", [NOON, NOON.tz_localize("UTC").tz_convert("Asia/Tokyo")]),
        ("1 days 00:00:00", [pd.Timedelta("1D"), datetime.timedelta(1)]),
    ],
)
def test_a_value_has_one_spelling_in_any_column(spelling, forms):
    for value in forms:
        for cells in (
            pd.Series([value]),
            pd.Series([value, "other"]),
            pd.Series([value, None], dtype=object),
        ):
            for kind in (cells.dtype, "category"):
                assert values.spelt(cells.astype(kind))[0] == spelling


def test_float_ids_are_found_in_their_own_csv():
    frame = sites().astype({"task": float})
    model = fit(frame, steps=5).fitted
    frame.to_csv("rows.csv", index=False)
    answers = model.predict("rows.csv")
    assert answers["known_task"].all() and answers["task"][0] == "101.0"
    np.testing.assert_allclose(answers["prediction"], model.predict(frame)["prediction"], atol=1e-6)
    adapted = model.adapt("rows.csv", mode="replace")
    assert len(adapted.tasks) == 6 and set(adapted.report["status"]) == {"replaced"}
    assert len(ldr.TaskDataModule("rows.csv", init=model).dataset.task_ids) == 6
    assert ldr.TaskDataModule("rows.csv", init=model).dataset.task_ids[0] == "101"
    scores = evaluate(model, model.schema.read("rows.csv"))
    assert scores.overall["unknown_tasks"] == 0 and (scores.by_task["training_rows"] == 40).all()
    assert list(model.predict_tasks(frame[:1], [101.0, "102.0"])) == ["101", "102"]


def test_ids_that_are_different_text_stay_different():
    known = ["7", "1.1", "a"]
    assert list(Names.of(known).places(["007", "1.10", "A", "7e0", "7.0"])) == [-1, -1, -1, -1, 0]
    assert list(Names.of(["7", "7.0"]).places(["7.0", "7", "7.00"])) == [1, 0, -1]


def test_two_printings_of_one_id_in_a_file_stay_apart_with_a_warning(caplog):
    frame = sites().astype({"task": str}).replace({"task": {"102": "101.0"}})
    assert len(prepared(frame).task_ids) == 6 and "'101' and '101.0' are two tasks" in caplog.text


def test_held_out_rows_and_tasks_find_their_ids_in_another_printing():
    frame = sites().astype({"task": str}).assign(split=["train"] * 180 + ["test"] * 60)
    frame.loc[180:, "task"] += ".0"
    dataset = prepared(frame, holdout_tasks=[106.0])
    assert dataset.held_out["test"].lengths.tolist() == [10] * 5 and len(dataset.holdout) == 40


def test_a_task_with_its_own_units_keeps_them_under_another_printing():
    frame = sites().assign(label=lambda f: f["label"] * np.where(f["task"] == 103, 1e4, 1))
    model = fit(frame, steps=5).fitted
    printed = frame.assign(task=frame["task"].astype(float).astype(str))
    assert "103" in model.schema.likelihood.own
    assert model.predict(printed)["std"].equals(model.predict(frame)["std"])


def test_a_midnight_id_alone_gets_the_answer_that_it_has_among_others():
    frame = sites().assign(task=lambda f: NOON + (f["task"] - 101) * pd.Timedelta("12h"))
    model = fit(frame, steps=5).fitted
    alone = model.predict(frame[1:2])
    assert alone["known_task"].all() and alone["task"].dt.hour.item() == 0
    pd.testing.assert_frame_equal(alone, model.predict(frame)[1:2], atol=1e-6)


@pytest.mark.parametrize(
    "cells",
    [
        pd.Series([NOON, NOON.normalize(), NOON + pd.Timedelta("1ms")]),
        pd.Series([NOON, NOON.normalize()]).dt.tz_localize("Europe/Paris"),
        pd.Series(pd.to_timedelta([1, 2], "D")),
        pd.Series([1e-5, 1e16, 0.5]),
        pd.Series([True, False]),
        pd.Series([Decimal("0.10"), Decimal("5.00")]),
        pd.Series([datetime.timedelta(hours=h) for h in (0, 1, 26)], dtype=object),
    ],
    ids=lambda cells: str(cells.dtype),
)
def test_the_names_that_format_1_saved_are_still_found(cells):
    """It saved them as pandas printed the column."""
    saved = cells.astype(str)
    for key in (values.id_key, values.level_key):
        assert list(Names.of(saved, key).places(values.spelt(cells))) == list(range(len(cells)))


def test_a_model_of_format_1_takes_other_spellings_and_warns_of_far_values(caplog):
    folder = ROOT / "tests/fitted/version_1/binary"
    model, rows = ldr.load(folder), pd.read_csv(folder / "rows.csv")
    expected = model.predict(rows)
    assert not caplog.text
    assert model.predict(rows.assign(colour=rows["colour"].str.upper())).equals(expected)
    model.predict(rows.assign(x2=100 * rows["x2"]))
    assert "'x2'" in caplog.text and "far outside" in caplog.text


@pytest.mark.parametrize("trained", [bool, int, float, "boolean", str])
def test_truths_and_zeros_and_ones_are_one_feature(trained, caplog):
    schema = prepared(sites().assign(x=pd.Series([True, False] * 120).astype(trained))).schema
    expected = encoded(schema, x=[True, False])
    for cells in ([1, 0], [1.0, 0.0], ["TRUE", "false"], ["1.0", "0"]):
        assert torch.equal(encoded(schema, x=cells), expected)
    assert expected[0] != expected[1] and not caplog.text


@pytest.mark.parametrize(("trained", "later"), [(bool, int), (int, bool)])
def test_truths_and_zeros_and_ones_are_one_label(trained, later):
    frame = sites().assign(label=lambda f: f["x"] > 0)
    model = fit(frame.astype({"label": trained}), steps=2).fitted
    assert set(model.adapt(frame.astype({"label": later})).report["status"]) == {"unchanged"}


@pytest.mark.parametrize("kind", [object, "category"])
def test_a_typed_number_ignores_the_training_tables_decimal_mark(kind):
    schema = prepared(sites(), decimal=",").schema
    typed = pd.DataFrame({"x": [1.234, None]})
    found, expected = (schema.inputs(schema.read(x)) for x in (typed.astype(kind), typed))
    assert torch.equal(found, expected)


def test_a_level_in_another_case_is_the_known_one_if_only_one_matches(caplog):
    schema = prepared(sites().assign(x=["Paris", "Aa", "AA", "07"] * 60)).schema
    caplog.clear()
    expected = encoded(schema, x=["Paris", "07", "AA"])
    assert torch.equal(encoded(schema, x=["PARIS", 7, "AA"]), expected) and not caplog.text
    assert not encoded(schema, x=["aa"]).any() and "1 of 1 rows have a level" in caplog.text


@pytest.mark.parametrize("name", ["Visit Date", "visitDate", "VISIT-DATE", "visit.date"])
def test_a_column_is_found_under_another_style_of_name(name):
    schema = prepared(sites().rename(columns={"x": "visit_date"})).schema
    assert torch.equal(encoded(schema, **{name: [0.5]}), encoded(schema, visit_date=[0.5]))
    with pytest.raises(LDRError, match="could be any of"):
        encoded(schema, **{name: [0.5], "Visitdate": [1.0]})


def test_one_feature_never_stands_in_for_another():
    names = ["a_b", "a b", "x1.1", "CD4+"]
    schema = prepared(sites().assign(**dict.fromkeys(names, sites()["x"])), ignore="x").schema
    for lost, found in (("a_b", "other"), ("x1.1", "x11"), ("CD4+", "CD4-")):
        with pytest.raises(LDRError, match="has no column"):
            encoded(schema, **{found if name == lost else name: [0.0] for name in names})


@pytest.mark.parametrize("form", ["%d %b %Y", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y%m%d"])
def test_later_dates_may_have_another_form_that_their_column_shows(form):
    schema = prepared(sites().assign(x=DAYS.dt.strftime("%Y-%m-%d"))).schema
    for days in (DAYS, DAYS[12:13]):
        assert torch.equal(encoded(schema, x=days.dt.strftime(form)), encoded(schema, x=days))


def test_later_dates_are_refused_where_the_day_and_month_are_in_doubt():
    with pytest.raises(LDRError, match="day or the month first"):
        encoded(prepared(sites().assign(x=DAYS)).schema, x=["1/2/2023"])
    day_first = prepared(sites().assign(x=DAYS.dt.strftime("%d/%m/%Y"))).schema
    assert torch.equal(encoded(day_first, x=["1/2/2023"]), encoded(day_first, x=["2023-02-01"]))
    with pytest.raises(LDRError, match="row 2: '1/13/2023' is not a date of the form %d/%m/%Y"):
        encoded(day_first, x=["1/2/2023", "1/13/2023"])


@pytest.mark.parametrize("mark", ["9999-12-31", "2999-12-31 23:59:59", "0001-01-01"])
@pytest.mark.parametrize("every", [240, 3])
def test_a_date_that_marks_an_open_end_is_a_missing_one(mark, every, caplog):
    days, open_ended = DAYS.dt.strftime("%Y-%m-%d"), DAYS.index % every == 0
    expected = prepared(sites().assign(x=days.mask(open_ended))).train.inputs
    marked = days.mask(open_ended, mark)
    for cells in (marked, np.array(marked, "M8[s]")):
        assert torch.equal(prepared(sites().assign(x=cells)).train.inputs, expected)
    assert "stands for no date" in caplog.text


def test_an_id_with_a_carriage_return_is_quoted():
    frame = sites().assign(task=lambda f: "a\r" + f["task"].astype(str))
    fit(frame, steps=2).fitted.save("run")
    frame[:20].to_parquet("rows.parquet")
    assert main(["predict", "run=run", "data.path=rows.parquet", "out=out.csv"]) == 0
    assert pd.read_csv("out.csv")["task"].tolist() == frame["task"][:20].tolist()
    assert main(["adapt", "run=run", "data.path=rows.parquet", "out=next"]) == 0
    assert len(pd.read_csv("next/adapted.csv")) == 6


def arrow(kind):
    return pd.ArrowDtype(kind)


NUMBERS = [float, np.float32, "Float64", arrow(pa.float64()), object, "category", str]
INTEGERS = [*NUMBERS, np.int16, "Int64", arrow(pa.int32())]
MOMENTS = ["M8[s]", "M8[ns]", arrow(pa.timestamp("ms")), object, "category", str]
# The values of each kind of column, and every type that can hold them.
KINDS = {
    "integer": ([101, 102, 103, 104], INTEGERS),
    "fraction": ([0.5, 1.0, 2.25, -3.0], NUMBERS),
    "truth": ([True, False], [bool, "boolean", arrow(pa.bool_()), *INTEGERS]),
    "word": (["Paris", "Lyon", "007", "7"], [str, object, "category", arrow(pa.string())]),
    "moment": ([NOON + i * pd.Timedelta("12h") for i in range(4)], MOMENTS),
    "duration": (
        [i * pd.Timedelta("12h") for i in range(4)],
        ["m8[s]", "m8[ns]", arrow(pa.duration("us")), object, "category", str],
    ),
    "clock": ([datetime.time(6 * i, 30) for i in range(4)], [object, arrow(pa.time64("us")), str]),
    "month": ([pd.Period("2023-01", "M") + i for i in range(4)], ["period[M]", str]),
}


@cache
def model_of(ids):
    """Its tasks are of this kind. Each kind is a feature too, as it is and as levels."""
    rng = np.random.default_rng(0)
    columns = {"task": ids} | {name + more: name for name in KINDS for more in ("", " level")}
    frame = pd.DataFrame(
        {
            name: pd.Series(KINDS[kind][0]).sample(64, replace=True, random_state=rng).array
            for name, kind in columns.items()
        }
    )
    labelled = frame.assign(label=rng.integers(0, 2, 64))
    model = fit(labelled, steps=10, data={"categorical": ["* level"]}).fitted
    assert len({feature.name for feature in model.schema.features}) == 2 * len(KINDS)
    return model, frame, columns, model.predict(frame)["prediction"].to_numpy()


def through(trip, frame):
    if trip == "frame":
        return frame
    if trip == "csv":
        frame.to_csv("rows.csv", index=False)
        return "rows.csv"
    if trip == "parquet":
        frame.to_parquet("rows.parquet")
        return "rows.parquet"
    return pa.table(frame)


@pytest.mark.parametrize("ids", KINDS)
@settings(max_examples=15, deadline=None, derandomize=True, database=None, phases=["generate"])
@given(st.data())
def test_a_row_has_one_prediction_alone_or_among_others_in_any_type_and_file(ids, data):
    model, frame, columns, expected = model_of(ids)
    rows = data.draw(st.lists(st.integers(0, 63), min_size=1, max_size=6))
    kinds = {name: data.draw(st.sampled_from(KINDS[kind][1])) for name, kind in columns.items()}
    trip = data.draw(st.sampled_from(["frame", "csv", "parquet", "arrow"]))
    if trip == "parquet":  # in which a category of durations loses its unit
        lost = [x for x, kind in columns.items() if kind == "duration" and kinds[x] == "category"]
        kinds |= dict.fromkeys(lost, "m8[s]")
    for some in (rows, rows[:1]):
        answers = model.predict(through(trip, frame.iloc[some].astype(kinds)))
        assert answers["known_task"].all()
        np.testing.assert_allclose(answers["prediction"], expected[some], atol=1e-6)
