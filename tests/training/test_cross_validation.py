import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import ldr
from ldr.settings import TrainerSettings
from ldr.training import plain
from tests.outcomes import SETTINGS, simulate
from tests.support import fit, grouped, table

FRAME = table(tasks=8).drop(columns="split").assign(week=np.arange(160) % 20)
SMALL = {"hidden": 4, "features": 2, "draws": 4, "chains": 1, "solver": "torch"}
BRIEF = {"folds": 2, "max_steps": 10, "baselines": False, "module": ldr.LDRModule(**SMALL)}


def test_a_fold_is_predicted_by_the_model_of_the_other_rows_alone():
    found = ldr.validate(FRAME, **BRIEF | {"baselines": True})
    predictions, metrics = found.predictions, found.metrics
    assert [*predictions["row"]] == [*range(1, 161)] and [*predictions["label"]] == [
        *FRAME["label"]
    ]
    first = (predictions["fold"] == 1).to_numpy()
    data = ldr.TaskDataModule(FRAME[~first])
    alone = plain.fit(ldr.LDRModule(**SMALL), data, TrainerSettings(max_steps=10))
    expected = alone.predict(FRAME[first])["prediction"]
    np.testing.assert_allclose(predictions["prediction"][first], expected, rtol=1e-6)

    chance = predictions["prediction"].where(FRAME["label"] == 1, 1 - predictions["prediction"])
    assert metrics["log_loss"] == pytest.approx(-np.log(chance).mean(), rel=1e-4)
    assert metrics["auc"] == pytest.approx(roc_auc_score(FRAME["label"], predictions["prediction"]))
    assert metrics["methods"]["base_rate"]["auc"]["value"] == pytest.approx(0.5)
    assert metrics["methods"]["pooled"]["auc"]["value"] > 0.7  # so its rows line up with these


def test_new_tasks_are_answered_by_the_prior_and_later_rows_by_earlier_ones():
    by_tasks = ldr.validate(FRAME, by="tasks", **BRIEF).predictions
    assert not by_tasks["known_task"].any() and set(by_tasks.groupby("task")["fold"].nunique()) == {
        1
    }
    in_time = ldr.validate(FRAME, by="time", time="week", **BRIEF | {"baselines": True})
    weeks = FRAME["week"].iloc[in_time.predictions["row"] - 1].to_numpy()
    assert weeks.min() == 7 and ((weeks >= 13) == (in_time.predictions["fold"] == 2)).all()
    assert "last_value" in in_time.metrics["methods"] and "'week'" in in_time.report().replace(
        "&#39;", "'"
    )


def test_test_rows_take_no_part_and_a_warning_is_given_once(caplog):
    frame = table(tasks=8).assign(same=1)
    found = ldr.validate(frame, **BRIEF)
    assert set(frame["split"].iloc[found.predictions["row"] - 1]) == {"train"}
    assert caplog.text.count("left out as constant") == 1


def test_a_level_that_only_one_fold_has_is_still_scored():
    rng = np.random.default_rng(0)
    frame, _ = simulate("categorical", rng, tasks=4, rows=12, test_rows=0, inputs=1)
    frame.loc[5, "label"] = "tram"
    predictions = ldr.validate(frame, **BRIEF).predictions
    row = predictions.iloc[5]
    assert row["log_loss"] == pytest.approx(-np.log(row["probability_tram"]), rel=1e-3)
    assert set(predictions["prediction"]) <= set(frame["label"])


TIMES, _ = simulate("weibull", np.random.default_rng(0), tasks=4, rows=16, test_rows=0, inputs=1)
WIDE = FRAME.drop(columns="task").eval("other = 1 - label")


@pytest.mark.parametrize(
    ("frame", "settings", "labels"),
    [
        (TIMES, SETTINGS["weibull"], 64),
        (grouped(tasks=8, schools=3)[0], {"groups": ["school", "item"], "by": "tasks"}, 96),
        (WIDE, {"labels": ["label", "other"], "by": "tasks"}, 320),
        (FRAME.drop(columns=["task", "label"]), {"classes": "colour"}, 160),
        ({"x": FRAME[["x1", "x2"]].to_numpy(), **FRAME[["task", "label"]]}, {}, 160),
    ],
    ids=["censored", "groups", "wide", "classes", "arrays"],
)
def test_every_kind_of_table_is_validated(frame, settings, labels):
    found = ldr.validate(frame, **BRIEF | settings | {"baselines": True})
    assert len(found.predictions) == labels == found.tasks["rows"].sum()
    assert all(np.isfinite(x["log_loss"]["value"]) for x in found.metrics["methods"].values())


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"by": "time"}, "Name it with data.time"),
        ({"by": "weeks"}, "by must be one of rows, tasks, time"),
        ({"folds": 1}, "at least folds=2"),
        ({"by": "tasks", "folds": 9}, "needs at least 9 tasks"),
        ({"holdout_rows": 0.2}, "leave data.holdout_rows out"),
        ({"holdout_tasks": 2}, "use by=tasks"),
        ({"features": ["x9"]}, "Check data.features"),
        ({"labels": ["x1", "x2"], "ignore": ["task"], "by": "tasks"}, "has no units"),
        ({"time": "week"}, "there is neither"),
        ({"classes": "colour", "ignore": ["task"], "by": "tasks"}, "cannot score classes"),
    ],
)
def test_settings_that_cannot_take_effect_are_refused(settings, said):
    with pytest.raises(ldr.LDRError, match=said):
        ldr.validate(FRAME, **BRIEF | settings)


def test_a_module_that_has_been_fitted_is_refused():
    with pytest.raises(ldr.LDRError, match="Pass a new one"):
        ldr.validate(FRAME, fit(FRAME, 1))


def test_an_error_names_its_fold():
    frame = pd.concat([FRAME.assign(label="a"), FRAME[:1].assign(label="b")])
    with pytest.raises(ldr.LDRError, match=r"In fold \d of 2: .*nothing to learn"):
        ldr.validate(frame, **BRIEF)
