"""Records give what a data frame of the same rows gives."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch

from ldr.data.io.reader import read_table
from ldr.errors import LDRError
from tests.support import fit, fitted, table

ROWS = table().iloc[::40].reset_index(drop=True)
RECORDS = ROWS.to_dict("records")


@pytest.mark.parametrize(("given", "rows"), [(RECORDS[0], 1), (RECORDS, 6), ((*RECORDS,), 6)])
def test_records_are_predicted_and_learned_as_a_frame_is(given, rows):
    model, frame = fitted(), ROWS[:rows]
    pd.testing.assert_frame_equal(model.predict(given), model.predict(frame))
    ours, theirs = (model.adapt(x, "append").predict(ROWS) for x in (given, frame))
    pd.testing.assert_frame_equal(ours, theirs)
    assert not ours.equals(model.predict(ROWS))


def test_none_and_an_absent_key_are_missing_values():
    records = [{"task": "t1", "x1": None, "x2": 1}, {"task": "t2", "x1": 0.5, "colour": "red"}]
    columns = {"x1": [np.nan, 0.5], "x2": [1, np.nan], "colour": [None, "red"]}
    expected = fitted().predict(pd.DataFrame({"task": ["t1", "t2"], **columns}))
    pd.testing.assert_frame_equal(fitted().predict(records), expected)
    alone = fitted().predict(records[0] | {"colour": None})
    pd.testing.assert_frame_equal(alone, expected[:1])


@pytest.mark.parametrize("other", [None, float("nan"), 1.5, "007", 2**70, -1])
def test_ids_stay_exact(other):
    ids = read_table([{"task": 2**63 + 1}, {"task": other}]).text("task").tolist()
    assert ids == ["9223372036854775809", str(other) if pd.notna(other) else ""]


def test_values_may_be_of_numpy_torch_or_datetime():
    record = {"task": np.int64(7), "a": torch.tensor(0.5), "b": np.array(2), "c": date(2024, 3, 1)}
    found = read_table(record)
    assert [found.text(name).item() for name in record] == ["7", "0.5", "2", "2024-03-01"]


def test_a_nested_field_matters_only_if_the_model_uses_it():
    extra = {"tags": ["a", "b"], "box": [1, 2], "user": {"id": 1}}
    pd.testing.assert_frame_equal(fitted().predict(RECORDS[0] | extra), fitted().predict(ROWS[:1]))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "The list is empty"),
        ([RECORDS[0], 3], "Item 2 of the list of records is of the type int"),
        ([[1, 2]], "Give a data frame, records, arrays or a path"),
        ({"task": "t1", "x1": 1.0}, "the record has no column 'x2'"),
        (RECORDS[0] | {"x1": [1.0, 2.0]}, r"'x1' has the shape \[1, 2\]"),
        (RECORDS[0] | {"colour": ["red", "blue"]}, "'colour' must be one value"),
        ([RECORDS[0], RECORDS[1] | {"x2": "high"}], "column 'x2', row 2: 'high' is not a number"),
    ],
)
def test_what_is_not_a_record_of_the_model_is_refused(given, message):
    with pytest.raises(LDRError, match=message):
        fitted().predict(given)


def test_a_record_may_hold_one_row_of_an_array():
    x, task = np.random.default_rng(0).normal(size=(24, 3)), np.repeat(["a", "b"], 12)
    model = fit({"task": task, "x": x, "label": x[:, 0] > 0}, steps=2).fitted
    expected = model.predict({"task": task[:2], "x": x[:2]})
    for row in (x[0], x[0].tolist(), torch.from_numpy(x[0])):
        pd.testing.assert_frame_equal(model.predict({"task": "a", "x": row}), expected[:1])
    pd.testing.assert_frame_equal(model.predict([{"task": "a", "x": v} for v in x[:2]]), expected)
    for other in ({"x": x[1, :2]}, {}):
        with pytest.raises(LDRError, match="in every record numbers of one shape"):
            model.predict([{"task": "a", "x": x[0]}, {"task": "a", **other}])


def test_without_a_task_the_axes_tell_one_image_from_several():
    images = np.zeros((5, 4, 4))
    for given, rows in (({"x": images[0], "class": "a"}, 1), ({"x": images}, 5)):
        assert read_table(given, "x", image_size=(4, 4)).arrays["x"].shape == (rows, 4, 4)
