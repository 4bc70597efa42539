"""Rows that are submitted again: which are counted, and which draw a warning."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ldr
from tests.fitted.test_version_1 import SAVED, rows
from tests.support import fit, fitted, shared, table

LONG = table(tasks=1, rows=400, seed=5).drop(columns="split").assign(task="long")


def warned(model):
    return model.report["warning"].str.contains("count twice.*mode=replace")


def test_append_counts_equal_rows_and_update_names_it(caplog):
    equal = LONG.iloc[[0] * 30].assign(label=[1] * 13 + [0] * 3 + [1] * 14)
    appended = model = fitted()
    for number in range(30):
        appended = appended.adapt(equal[number : number + 1], mode="append")
    assert appended.tasks.loc["long", "rows"] == 30 and "mode=" not in caplog.text
    found, whole = (x.predict(equal)["prediction"].iloc[0] for x in (appended, model.adapt(equal)))
    assert found == pytest.approx(whole, abs=0.03) and found > 0.75

    again = appended.adapt(equal[:1])
    assert again.report["status"].item() == "unchanged"
    assert "mode=append" in again.report["warning"].item() and "mode=append" in caplog.text


def test_append_does_not_take_a_longer_file_for_a_grown_one():
    appended = fitted().adapt(LONG[:20]).adapt(LONG[:30], mode="append")
    assert appended.tasks.loc["long", "rows"] == 50 and appended.report["warning"].item() == ""


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *(
            ((0, seen), (0, sent))
            for seen, sent in [(50, 60), (1, 2), (3, 5), (200, 400), (50, 40)]
        ),
        ((0, 50), (10, 60)),
    ],
    ids=str,
)
def test_rows_that_come_again_in_any_order_draw_a_warning(first, second, caplog):
    fitted().adapt(pd.concat([table(), LONG[slice(*first)].assign(split="train")]), "replace").save(
        "run"
    )
    again = ldr.load("run").adapt(LONG[slice(*second)].sample(frac=1, random_state=1))
    assert warned(again).item() and "mode=replace" in caplog.text


def test_every_delivery_is_remembered_until_the_task_is_replaced():
    model = fitted().adapt(LONG[:20]).adapt(LONG[20:40])
    assert warned(model.adapt(LONG[20:50])).item()
    assert not warned(model.adapt(LONG[100:120], mode="replace").adapt(LONG[:50])).item()


@pytest.mark.parametrize(("seen", "sent"), [(50, 60), (3, 5), (2, 300), (395, 400)])
def test_a_model_without_marks_finds_a_grown_file_by_its_digest(seen, sent):
    model = replace(fitted().adapt(LONG[:seen]), marks=None)
    grown, fresh = LONG[:sent][::-1], LONG[:sent].assign(x1=lambda f: f["x1"] + 0.01)
    assert warned(model.adapt(grown)).item() == (sent < 400)  # which is beyond the search
    assert not warned(model.adapt(fresh)).item()


@pytest.mark.parametrize("kind", ["binary", "numeric_soft", "wide"])
def test_a_model_of_version_1_notices_its_own_rows_among_others(kind):
    old = rows(kind)
    fresh = old.assign(x1=old["x1"] + 0.01)
    model = ldr.load(SAVED / kind, solver="torch")
    grown = pd.concat([fresh.groupby("task").head(2) if "task" in old else fresh[:3], old[::-1]])
    assert warned(model.adapt(grown)).all() and not warned(model.adapt(fresh)).any()


def coarse(rng, tasks, design):
    """Rows that often recur by chance."""
    x = np.concatenate([design(rng) for _ in range(tasks)])
    task = np.arange(len(x)) * tasks // len(x)
    return pd.DataFrame({"task": task, "x": x, "label": 1 * (x + rng.normal(size=len(x)) > 0)})


@pytest.fixture(scope="module")
def one_input():
    return fit(coarse(np.random.default_rng(9), 2, lambda r: r.normal(size=20)), 2).fitted


@pytest.mark.parametrize("marked", [True, False], ids=["marks", "no marks"])
@pytest.mark.parametrize(
    "design",
    [
        lambda rng: rng.normal(size=12),
        lambda rng: rng.integers(2, size=6) - 0.5,
        lambda rng: rng.normal(size=40).round(1),
        lambda rng: np.linspace(-3, 3, 6),
    ],
    ids=["continuous", "binary", "rounded", "the same for all"],
)
def test_fresh_rows_draw_no_warning_though_some_equal_earlier_ones(design, marked, one_input, rng):
    model = one_input.adapt(coarse(rng, 30, design), mode="replace")
    model = model if marked else replace(model, marks=None)
    fresh = pd.concat([coarse(rng, 30, design), coarse(rng, 30, design)[::5]])
    assert not warned(model.adapt(fresh)).any()


def test_trainings_rows_are_remembered_too():
    model = fit(LONG[:200], steps=2).fitted
    assert warned(model.adapt(LONG[::-1])).item() and not warned(model.adapt(LONG[200:])).item()


@pytest.mark.parametrize("name", ["tables/school.csv", "outcomes/soup.csv"])
def test_real_rows_that_recur_within_their_tasks_draw_no_warning(name):
    frame = pd.read_csv(shared(name))
    fresh = frame[frame["split"] == "test"].drop(columns="split")
    assert not warned(fit(frame, steps=2).fitted.adapt(fresh)).any()
