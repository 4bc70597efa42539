"""How columns are understood."""

import numpy as np
import pandas as pd
import pytest
import torch

from ldr.data.io.reader import read_table
from ldr.data.schema import Schema
from ldr.errors import LDRError
from ldr.likelihoods.bernoulli import Bernoulli
from tests.support import prepared, table


def with_cell(frame, column, value, row=4):
    frame = frame.astype({column: object})
    frame.loc[row, column] = value
    return frame


def test_held_out_rows_never_touch_the_encoding():
    frame = table(numeric=True)
    altered = frame.copy()
    altered.loc[frame["split"] == "test", ["x1", "x2", "colour", "label"]] = [
        1e9,
        np.nan,
        "pink",
        -5,
    ]
    before, after = prepared(frame), prepared(altered)
    assert before.schema == after.schema and torch.equal(before.train.inputs, after.train.inputs)


def test_the_schema_survives_json():
    schema = prepared(table().assign(skewed=lambda f: np.exp(3 * f["x1"]))).schema
    assert Schema.from_json(schema.to_json()) == schema


@pytest.mark.parametrize(
    ("no", "yes"), [(0, 1), (-1, 1), (1, 2), (9, 10), (False, True), ("No", "YES"), ("cat", "dog")]
)
def test_any_two_labels_are_bernoulli(no, yes):
    frame = table()
    expected = prepared(frame).train.labels
    recoded = frame.assign(label=frame["label"].map({0: no, 1: yes}))
    assert torch.equal(prepared(recoded).train.labels, expected)
    assert torch.equal(prepared(recoded, positive=str(no)).train.labels, 1 - expected)


def test_one_class_is_enough_when_its_opposite_is_plain():
    assert prepared(table().assign(label="yes")).schema.likelihood == Bernoulli("no", "yes")


def test_the_likelihood_can_be_overridden():
    assert prepared(table(), likelihood="gaussian").schema.likelihood.name == "gaussian"
    with pytest.raises(LDRError, match="need two label values"):
        prepared(table(numeric=True), likelihood="bernoulli")


def test_unlabelled_rows_are_counted_and_change_nothing():
    frame = table()
    padded = prepared(pd.concat([frame.assign(label=None, x1=99.0), frame]))
    assert padded.unlabelled == len(frame)
    assert torch.equal(padded.train.inputs, prepared(frame).train.inputs)


@pytest.mark.parametrize("factor", [1e6, 1e-6])
def test_a_features_units_do_not_matter(factor):
    frame = table()
    scaled = prepared(frame.assign(x1=factor * (frame["x1"] + 1000))).train.inputs
    torch.testing.assert_close(scaled, prepared(frame).train.inputs)


def test_an_outlier_neither_flattens_the_others_nor_stays_huge():
    inputs = prepared(with_cell(table(), "x1", 1e12, row=0)).train.inputs[:, 0]
    assert inputs[1:].std() > 0.5 and inputs[0] < 40


def test_a_column_with_one_value_and_gaps_keeps_a_sane_scale():
    schema = prepared(table().assign(x1=[0.1, 0.1, np.nan] * 80)).schema
    assert schema.inputs(read_table(table().assign(x1=0.2)))[:, 0].abs().max() < 1


def test_columns_without_information_are_named_and_left_out():
    frame = table().assign(same=3, blank=None, id=range(240), note=[f"n{i}" for i in range(240)])
    assert prepared(frame).left_out == {
        "same": "constant",
        "blank": "empty",
        "id": "an identifier",
        "note": "an identifier or free text",
    }


def test_features_can_be_chosen_ignored_and_made_categorical():
    def widths(**options):
        features = prepared(table().assign(ward=np.arange(240) % 9), **options).schema.features
        return {feature.name: feature.width for feature in features}

    assert widths(features=["X2", "ward"]) == {"x2": 1, "ward": 1}
    assert widths(ignore=["x1", "x2"], categorical=["ward"]) == {"colour": 3, "ward": 9}


def test_a_few_integers_are_also_codes_however_they_are_spelt():
    schema = prepared(table().assign(ward=np.arange(240) % 3), features=["ward"]).schema
    inputs = schema.inputs(read_table(pd.DataFrame({"ward": ["2", "2.0", "0", "5"]})))
    assert inputs[:3, 1:].argmax(1).tolist() == [2, 2, 0]
    assert inputs[3, 0] > inputs[0, 0] and not inputs[3, 1:].any()


def test_an_unseen_level_is_the_average_level_and_is_counted(caplog):
    trained = prepared(table(), features=["colour"])
    inputs = trained.schema.inputs(read_table(pd.DataFrame({"colour": ["pink", "red"]})))
    torch.testing.assert_close(inputs[0], trained.train.inputs.mean(0))
    assert "1 of 2 rows" in caplog.text


def test_dates_become_numbers():
    frame, days = table(), pd.Timestamp("2024-01-01") + pd.to_timedelta(range(240), "D")
    expected = prepared(frame.assign(day=range(240))).train.inputs
    for dates in (
        days,
        *map(days.strftime, ("%Y/%m/%d", "%d/%m/%Y %H:%M", "%b %d, %Y", "%d-%b-%y")),
    ):
        torch.testing.assert_close(prepared(frame.assign(day=dates)).train.inputs, expected)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (table().drop(columns="task"), r"no column 'task'(.|\n)*data\.task"),
        (table().rename(columns={"label": "labels"}), "Did you mean 'labels'"),
        (table().assign(label=[f"w{i}" for i in range(240)]), "180 different words.*'w0'"),
        (table().assign(label=5), "nothing to learn"),
        (table().assign(split="test"), "no labelled rows whose split is train"),
        (table().iloc[:0], "no labelled rows"),
        (table().assign(day=["01/02/2024", "03/04/2024"] * 120), "day or the month first"),
        (with_cell(table(), "x2", np.inf), "'x2', row 5: 'inf' is infinite"),
        (with_cell(table(), "x2", -np.inf, row=3), "'x2', row 4: '-inf' is infinite"),
        (with_cell(table(), "x2", "broken"), "'x2', row 5: 'broken' is not a number"),
        (with_cell(table(), "label", np.inf), "'label', row 5: 'inf' is infinite"),
        (with_cell(table(), "label", "maybe"), "'label', row 5: 'maybe'"),
        (with_cell(table(), "label", 2, row=3), "row 4: '2' is not one of the two training"),
        (with_cell(table(), "split", "holdout"), "row 5: 'holdout' is not a split"),
        (with_cell(table(), "task", None), "row 5.*no task id"),
    ],
    ids=range(15),
)
def test_a_bad_table_is_refused_by_its_cause(frame, message):
    with pytest.raises(LDRError, match=message):
        prepared(frame)


def test_leaks_draw_a_warning(caplog):
    prepared(table())
    assert not caplog.text
    prepared(table().assign(outcome=lambda f: 3 - 2 * f["label"]))
    assert "'outcome' is a copy of the label" in caplog.text
    prepared(table().assign(label=np.repeat([0, 1] * 6, 20)))
    assert "constant within every task" in caplog.text


@pytest.mark.parametrize("lookalike", ["Rosé", "rosé.", "rose\u0301", "\uff52osé"])
def test_levels_that_look_alike_stay_apart_with_a_warning(lookalike, caplog):
    frame = table().replace({"colour": {"red": "rosé"}})
    prepared(frame)
    assert caplog.messages == []
    levels = prepared(with_cell(frame, "colour", lookalike)).schema.features[-1].levels
    assert {"rosé", lookalike} < set(levels)
    (message,) = caplog.messages
    assert "'colour'" in message and repr(lookalike) in message and "two levels" in message
