"""A frame's own types and names count, whichever library or file it comes from."""

import pickle
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import ldr
from ldr.cli import main
from ldr.data.io.reader import read_table
from ldr.errors import LDRError
from tests.support import fit, fitted, prepared, sites, table, trainer

SMALL = {"max_steps": 20, "hidden": 4, "features": 2, "draws": 2, "chains": 1}
OTHER_FRAMES = {
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": lambda frame: pa.table(frame),
}
EACH_LIBRARY = pytest.mark.parametrize("convert", OTHER_FRAMES.values(), ids=OTHER_FRAMES)


def saved(frame, name="rows.parquet"):
    frame.to_parquet(name)
    return name


def wards():
    rng = np.random.default_rng(1)
    ward = rng.integers(0, 30, 720)
    frame = sites(720).assign(ward=ward)
    return frame.assign(label=frame["label"] + 1.5 * rng.standard_normal(30)[ward])


def test_a_categorical_of_integers_predicts_as_words_do():
    frame = wards()
    words = prepared(frame.assign(ward=frame["ward"].map("w{}".format))).train.inputs
    typed = frame.astype({"ward": "category"})
    for source in (typed, saved(typed), pa.table(typed)):
        assert torch.equal(prepared(source).train.inputs, words)
    predictions = fit(typed, steps=300).fitted.predict(frame)["prediction"]
    assert np.sqrt(np.mean((predictions - frame["label"]) ** 2)) < 0.25


@pytest.mark.parametrize(
    ("names", "codes"),
    [(True, ["ward"]), (True, "ward"), (False, [-1]), (True, [False, False, True])],
)
def test_the_estimators_take_categorical(names, codes):
    x, y = wards().drop(columns="label"), wards()["label"]
    estimator = ldr.LDRRegressor(0, categorical=codes, **SMALL).fit(x if names else x.values, y)
    assert [feature.width for feature in estimator.model_.schema.features] == [1, 30]
    with pytest.raises(LDRError, match="categorical='wart' is not a column"):
        estimator.set_params(categorical=["wart"]).fit(x, y)


def test_an_ordered_feature_has_its_rank_too():
    kind = pd.CategoricalDtype(["low", "mid", "high", "top"], ordered=True)
    frame = sites().assign(x=pd.Series(["high", "low", "top"] * 80, dtype=kind))
    enum = pl.from_pandas(frame.astype({"x": str})).cast({"x": pl.Enum([*kind.categories])})
    backed = pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype)
    for source in (frame, saved(frame), enum, backed):
        schema = prepared(source).schema
        ranks = schema.inputs(read_table(pd.DataFrame({"x": kind.categories})))[:, 0]
        np.testing.assert_allclose(ranks, (np.arange(4) - 5 / 3) / np.std([2, 0, 3]), atol=1e-6)
        assert type(schema).from_json(schema.to_json()) == schema


HOURS = np.arange(240) / 12
TIMES = {
    "duration": (pd.to_timedelta(HOURS, "h").round("s"), HOURS),
    "negative duration": (pd.to_timedelta(-HOURS, "h").round("s"), -HOURS),
    "time of day": ((pd.Timestamp(0) + pd.to_timedelta(HOURS, "h").round("s")).time, HOURS),
    **{
        f"period {unit}": (periods, (periods.start_time - pd.Timestamp(0)).days)
        for unit in "DWMQ"
        for periods in [pd.period_range("1990", periods=240, freq=unit)]
    },
}


@pytest.mark.parametrize(("cells", "numbers"), TIMES.values(), ids=TIMES)
def test_times_are_numbers(cells, numbers, caplog):
    frame = sites().assign(x=cells)
    frame.to_csv("rows.csv", index=False)
    expected = prepared(sites().assign(x=numbers)).train.inputs
    for source in (frame, saved(frame), "rows.csv"):
        torch.testing.assert_close(prepared(source).train.inputs, expected)
    assert not caplog.text


@pytest.mark.parametrize(
    "levels",
    [
        ["08:00", "12:00", "18:00"],
        [f"{year}-{year % 100 + 1:02}" for year in range(2005, 2011)],
        [*(f"{days} days" for days in range(1, 30)), "30+ days"],
    ],
    ids=["shifts", "seasons", "with a word"],
)
def test_text_that_only_resembles_times_stays_levels(levels):
    (feature,) = prepared(sites().assign(x=np.resize(levels, 240))).schema.features
    assert feature.levels == sorted(levels)


def test_a_number_and_a_duration_do_not_stand_for_one_another():
    numbers, durations = sites(), sites().assign(x=TIMES["duration"][0])
    with pytest.raises(LDRError, match=r"row 1.* is not a duration"):
        prepared(durations).schema.inputs(read_table(numbers))
    with pytest.raises(LDRError, match=r"row 1.* is not a number"):
        prepared(numbers).schema.inputs(read_table(durations))


def test_a_label_that_is_a_duration_is_its_days():
    frame = sites().assign(label=HOURS + 1)
    durations = frame.assign(label=pd.to_timedelta(frame["label"], "D"))
    found, expected = (prepared(f, likelihood="weibull") for f in (durations, frame))
    assert found.schema.likelihood.centre == pytest.approx(expected.schema.likelihood.centre)


@pytest.mark.parametrize("order", ["low high", "1 0", "yes no", "low mid high"])
def test_the_higher_of_two_ordered_labels_is_the_positive_one(order):
    order = order.split()
    high, kind = sites()["x"] > 0, pd.CategoricalDtype(order, ordered=True)
    frame = sites().assign(label=high.map({False: order[0], True: order[-1]}).astype(kind))
    for source, more in (
        (frame, {}),
        (saved(frame), {}),
        (frame[["x", "label"]], {"labels": "l*"}),
    ):
        train = prepared(source, likelihood="bernoulli", **more).train
        assert train.labels.tolist() == high.tolist()


def test_a_categorical_label_of_integers_holds_classes():
    frame = sites().assign(label=pd.Categorical([10, 20, 30] * 80))
    assert prepared(frame).schema.likelihood.name == "categorical"
    assert prepared(sites().astype({"label": "category"})).schema.likelihood.name == "student"


@EACH_LIBRARY
def test_other_libraries_frames_are_read_by_name(convert):
    frame, model = table(), fitted()
    swapped = convert(frame[frame.columns[::-1]])
    pd.testing.assert_frame_equal(model.predict(swapped), model.predict(frame), check_dtype=False)
    assert set(model.adapt(swapped).report["status"]) == {"unchanged"}
    assert torch.equal(prepared(convert(frame)).train.inputs, prepared(frame).train.inputs)
    module = ldr.LDRModule()
    trainer(2).fit(module, convert(frame))
    assert len(pd.concat(trainer(2).predict(module, swapped))) == len(frame)


@EACH_LIBRARY
def test_an_estimator_keeps_their_names(convert):
    x, y = table()[["task", "x1", "x2", "colour"]], table()["label"]
    expected = ldr.LDRClassifier("task", **SMALL).fit(x, y).predict_proba(x)
    estimator = ldr.LDRClassifier("task", **SMALL).fit(convert(x), pl.Series(y))
    assert list(estimator.feature_names_in_) == list(x)
    for later in (convert(x[["x2", "task", "x1", "colour"]]), x[x.columns[::-1]]):
        np.testing.assert_array_equal(estimator.predict_proba(later), expected)


def test_the_tasks_may_be_a_frames_index():
    frame, model = table(), fitted()
    answers = model.predict(frame.set_index("task"))
    assert answers["prediction"].tolist() == model.predict(frame)["prediction"].tolist()


@pytest.mark.parametrize("task", [0, None])
@pytest.mark.parametrize("form", [lambda x: x, np.array, lambda x: pd.DataFrame(x.values)])
def test_an_estimators_model_reads_the_estimators_x(form, task):
    x, y = form(sites()[["task", "x"]].rename(columns={"task": "site"})), sites()["label"]
    estimator = ldr.LDRRegressor(task, **SMALL).fit(x, y)
    estimator.model_.save("run")
    for model in (estimator.model_, ldr.load("run"), pickle.loads(pickle.dumps(estimator)).model_):
        np.testing.assert_array_equal(model.predict(x)["prediction"], estimator.predict(x))


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def test_a_formula_with_no_saved_value_is_refused_by_its_cell():
    book = workbook(["task", "x", "y"], ["a", 1, None], ["a", 2, 3])
    book.active["C2"].number_format = "0.0"  # so that the file lists this empty cell
    book.save("book.xlsx")
    assert np.isnan(read_table("book.xlsx").numbers("y")[0][0])
    book.active["C3"] = "=B3*2"
    book.save("book.xlsx")
    assert read_table("book.xlsx").numbers("x")[0].tolist() == [1, 2]
    with pytest.raises(LDRError, match="cell C3: its formula has no saved value"):
        read_table("book.xlsx").numbers("y")


@pytest.mark.parametrize("margin", [4, 12])
def test_a_note_in_the_margin_does_not_hide_the_header(margin):
    book = workbook(["Export"], ["site", "x", "label"], *sites().values.tolist())
    book.active.cell(5, margin, "check this")
    book.save("book.xlsx")
    with pytest.raises(LDRError, match="Its columns are 'site', 'x', 'label'"):
        ldr.TaskDataModule("book.xlsx", task="sight")


@pytest.mark.parametrize("name", ["schoolid", "School ID", "zip_code", "clinic", "SchoolNo"])
def test_many_recurring_integers_under_a_name_for_codes_draw_a_warning(name, caplog):
    frame = sites().assign(age=np.arange(240) % 40, paid=np.arange(240) % 30)
    prepared(frame.assign(**{name: frame["age"]}), categorical=[name])
    assert not caplog.text
    prepared(frame.assign(**{name: frame["age"]}))
    assert repr(name) in caplog.text and "data.categorical" in caplog.text


def with_header_rows(frame, *more):
    header, *rows = frame.to_csv(index=False).splitlines()
    Path("rows.csv").write_text("\n".join([header, *more, *rows]))


@pytest.mark.parametrize("answers", [lambda x: x, lambda x: np.where(x > 1, "Agree", "Disagree")])
def test_a_surveys_further_header_rows_are_skipped_with_a_warning(answers, caplog):
    frame = sites().assign(label=np.where(sites()["x"] > 0, "Yes", "No"), x=answers(sites()["x"]))
    ids = ",".join(['"{""ImportId"":""Q""}"'] * 3)
    with_header_rows(frame, 'Which site?,"Your age, in years",Did it help?', ids)
    for source in ("rows.csv", pd.read_csv("rows.csv")):
        found = prepared(source)
        torch.testing.assert_close(found.train.inputs, prepared(frame).train.inputs)
        assert found.schema.likelihood.binary and len(found.task_ids) == 6
    assert "2 rows below" in caplog.text and len(found.schema.read("rows.csv")) == 240


def test_a_row_of_units_is_refused_with_the_key_that_skips_it(capsys):
    with_header_rows(sites(), "site,mg/dl,days")
    train = ["train", "data.path=rows.csv", "out=run", "trainer.max_steps=2"]
    assert main(train) == 2 and "data.skip_rows" in capsys.readouterr().err
    assert main([*train, "data.skip_rows=1"]) == 0
    assert main(["predict", "run=run", "data.path=rows.csv", "data.skip_rows=1", "out=a.csv"]) == 0
    assert len(pd.read_csv("a.csv")) == ldr.load("run").tasks["rows"].sum() == 240


def test_a_first_row_with_only_words_in_it_is_data():
    assert len(read_table(pd.DataFrame({"task": [*"abcdefgh"], "x": ["3+", *"0120120"]}))) == 8


@pytest.mark.parametrize("first", ["0,0,1", "101,0.25,3", "a,0.25,b"])
def test_a_file_with_no_header_is_told_so(first):
    Path("rows.csv").write_text(f"{first}\n" + sites().to_csv(index=False, header=False))
    with pytest.raises(LDRError, match="the header may be missing"):
        prepared("rows.csv")


def test_rows_with_no_task_id_can_be_skipped_and_are_counted(capsys):
    frame = sites().assign(task=lambda f: f["task"].mask(f.index % 80 == 5))
    frame.to_csv("rows.csv", index=False)
    words = ["train", "data.path=rows.csv", "out=run", "trainer.max_steps=2"]
    assert main(words) == 2 and "data.missing_task=skip" in capsys.readouterr().err
    assert main([*words, "data.missing_task=skip"]) == 0
    assert "237 train rows; skipped 3 with no label or no task id" in capsys.readouterr().out
    assert ldr.load("run").predict(frame)["known_task"].tolist() == frame["task"].notna().tolist()

    fit(sites(), steps=2).fitted.save("strict")
    for command in ("predict", "adapt", "evaluate baselines=false"):
        words = [*command.split(), "run=strict", "data.path=rows.csv"]
        assert main(words) == 2 and main([*words, "data.missing_task=skip"]) == 0


WRITERS = {
    "rows.dta": lambda frame, name: frame.to_stata(name, write_index=False),
    "rows.feather": pd.DataFrame.to_feather,
    "rows.arrow": lambda frame, name: pl.from_pandas(frame).write_ipc(name),
    "rows.jsonl": lambda frame, name: frame.to_json(name, orient="records", lines=True),
    "rows.ndjson.gz": lambda frame, name: frame.to_json(name, orient="records", lines=True),
    "rows.csv.xz": lambda frame, name: frame.to_csv(name, index=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_kinds_of_file(name):
    frame = table(numeric=True).astype({"colour": "category"}).replace({"t0": "007", "t1": "7"})
    frame.loc[2, "x1"] = None
    WRITERS[name](frame, name)
    found, expected = prepared(name), prepared(frame)
    assert found.task_ids == expected.task_ids
    torch.testing.assert_close(found.train.inputs, expected.train.inputs)
    torch.testing.assert_close(found.train.labels, expected.train.labels)
    Path(name).write_bytes(Path(name).read_bytes()[:150])
    with pytest.raises(LDRError, match="Cannot read"):
        read_table(name)


def test_text_that_begins_like_an_arrow_file_is_text():
    Path("rows").write_text("ARROW1,task\n1,a\n")
    assert read_table("rows").names == ["ARROW1", "task"]


def test_long_ids_beside_a_gap_stay_exact_in_json_lines():
    Path("rows.jsonl").write_text(f'{{"task": {2**60 + 1}, "x": 1}}\n\n{{"x": 2}}\n')
    assert read_table("rows.jsonl").text("task").tolist() == [str(2**60 + 1), ""]
