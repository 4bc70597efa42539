import numpy as np
import pandas as pd
import pytest

from ldr.data.folds import folds_of, times_of
from ldr.data.io.reader import read_table
from ldr.data.layouts import layout_of
from ldr.errors import LDRError
from tests.support import prepared, table

FRAME = (
    table(tasks=10, rows=20, numeric=True).drop(columns="split").assign(week=np.arange(200) % 20)
)


def held(frame, **settings):
    return frame.iloc[prepared(frame, **settings).splits["test"].table.frame.index - 1]


def folds(frame, count, by, time=None, **layout):
    examples = (layout := layout_of(**layout)).examples(read_table(frame))
    return list(folds_of(examples, layout, count, by, times_of(examples, time), 0)), examples


@pytest.mark.parametrize(("size", "each"), [(0.2, 4), (3, 3), (50, 19)])
def test_each_task_gives_its_share_and_keeps_a_row(size, each):
    assert set(held(FRAME, holdout_rows=size)["task"].value_counts()) == {each}


def test_tiny_tasks_give_their_share_between_them_as_the_seed_says():
    frame = table(tasks=500, rows=2).drop(columns="split")
    first, second = (held(frame, holdout_rows=0.2, seed=seed) for seed in (0, 1))
    assert 160 < len(first) < 240 and first["task"].is_unique
    assert first.equals(held(frame, holdout_rows=0.2)) and not first.equals(second)


def test_held_out_rows_touch_no_encoder():
    rows = held(FRAME, holdout_rows=0.25).index
    changed = FRAME.copy()
    changed.loc[rows, ["x1", "label", "colour"]] = 1e6, -1e6, "pink"
    before, after = (prepared(x, holdout_rows=0.25).schema for x in (FRAME, changed))
    assert (
        before.fingerprint()
        == after.fingerprint()
        == prepared(FRAME.drop(rows)).schema.fingerprint()
    )


WEEKS = pd.Timestamp("2023-12-04") + pd.to_timedelta(7 * FRAME["week"], "D")
MONTHS = (pd.Period("2023-06") + FRAME["week"]).astype(str)
OTHER_MONTHS = [pd.to_datetime(MONTHS).dt.strftime(form) for form in ("%m.%Y", "%b %Y")]


@pytest.mark.parametrize(
    "times", [FRAME["week"], WEEKS, WEEKS.dt.strftime("%d/%m/%Y"), MONTHS, *OTHER_MONTHS]
)
def test_the_latest_rows_are_held_out_however_times_are_written(times):
    frame = FRAME.assign(when=times).sample(frac=1, random_state=0)
    assert set(held(frame, holdout_rows=0.2, time="when")["week"]) == {16, 17, 18, 19}


def test_a_share_has_one_cutoff_and_a_count_has_one_for_each_task():
    frame = FRAME.assign(week=FRAME["week"] + 100 * (FRAME["task"] == "t3"))
    assert set(held(frame, holdout_rows=0.1, time="week")["task"]) == {"t3"}
    assert set(held(frame, holdout_rows=2, time="week")["week"]) == {18, 19, 118, 119}


def test_only_the_runs_own_table_is_split_again():
    schema = prepared(FRAME, holdout_rows=0.2).schema
    FRAME.to_csv("rows.csv", index=False)
    again = schema.examples(read_table("rows.csv"))
    assert [*np.flatnonzero(again.splits == "test")] == [*held(FRAME, holdout_rows=0.2).index]
    assert set(schema.examples(read_table(FRAME.eval("label = label + 1"))).splits) == {"all"}


@pytest.mark.parametrize(
    ("frame", "settings", "said"),
    [
        (FRAME, {"holdout_rows": 0}, "must be a share"),
        (FRAME, {"holdout_rows": 1.5}, "must be a share"),
        (table(), {"holdout_rows": 0.2}, "has test rows already"),
        (FRAME, {"time": "week"}, "none is held out"),
        (FRAME, {"holdout_rows": 0.2, "time": "month"}, "no column 'month'"),
        (FRAME, {"holdout_rows": 0.2, "time": "colour"}, "row 1.* is not a date.* For data.time"),
        (FRAME.assign(week=3), {"holdout_rows": 0.2, "time": "week"}, "rows at two times"),
        (
            FRAME.replace({"week": {5: np.nan}}),
            {"holdout_rows": 2, "time": "week"},
            "row 6.*no time",
        ),
        (FRAME.drop_duplicates("task"), {"holdout_rows": 0.2}, "two training rows"),
    ],
)
def test_what_cannot_be_held_out_is_refused(frame, settings, said):
    with pytest.raises(LDRError, match=said):
        prepared(frame, **settings)


def test_folds_of_rows_divide_every_task_evenly():
    found, _ = folds(FRAME, 5, "rows")
    assert (sum(fold.test for fold in found) == 1).all()
    for train, test in found:
        assert (train != test).all() and set(FRAME["task"][test].value_counts()) == {4}


def test_folds_of_tasks_share_no_task():
    found, _ = folds(FRAME, 3, "tasks")
    assert (sum(fold.test for fold in found) == 1).all()
    assert all(set(FRAME["task"][train]).isdisjoint(FRAME["task"][test]) for train, test in found)


def test_folds_in_time_learn_from_all_that_came_before_and_nothing_after():
    crowded = FRAME.assign(week=FRAME["week"].clip(upper=3))  # most rows are at the last time
    for frame, starts in ((FRAME, [5, 10, 15]), (crowded, [1, 2, 3])):
        found, _ = folds(frame, 3, "time", "week")
        assert [frame["week"][fold.test].min() for fold in found] == starts
        assert all(
            (x.train == (frame["week"] < s)).all() for x, s in zip(found, starts, strict=True)
        )
    with pytest.raises(LDRError, match="needs at least 5 distinct times"):
        folds(crowded, 4, "time", "week")


def test_a_wide_row_goes_with_all_its_labels():
    found, examples = folds(FRAME, 4, "rows", labels=["label", "x1"])
    assert all(set(examples.rows[train]).isdisjoint(examples.rows[test]) for train, test in found)
