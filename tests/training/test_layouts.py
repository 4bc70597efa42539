"""Wide tables and classes, from reading to prediction."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss

import ldr
from ldr.data.io.reader import read_table
from ldr.data.layouts import layout_of
from ldr.evaluation.scores import evaluate
from ldr.ragged import tasks
from tests.support import fit

ASSAYS = ["a", "b", "c"]


def wide_table(rows=90):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((rows, 2)).round(3), columns=["x1", "x2"])
    for slope, name in enumerate([*ASSAYS, "d"]):
        labels = slope * frame["x1"] + frame["x2"] + rng.logistic(size=rows) > 0
        frame[name] = labels.astype(int).where((rng.random(rows) < 0.7) | (name == "a"))
    return frame.assign(split=np.where(np.arange(rows) % 3, "train", "test"))


WIDE = wide_table()
LONG = WIDE.melt(["x1", "x2", "split"], ASSAYS, "task", "label")
READING = {"labels": ASSAYS, "ignore": ["d"]}


@pytest.fixture(scope="module")
def wide():
    return fit(WIDE, steps=20, data=READING).fitted


def test_a_wide_table_has_the_heads_and_scores_of_its_long_form(wide):
    long = replace(wide, schema=wide.schema.with_layout(layout_of())).adapt(LONG, mode="replace")
    pd.testing.assert_frame_equal(long.tasks, wide.tasks, atol=1e-4)
    side_by_side = wide.predict(WIDE[["x2", "x1"]])
    for column in ("prediction", "std", "lower", "upper"):
        stacked = np.concatenate([side_by_side[f"{column}_{task}"] for task in ASSAYS])
        np.testing.assert_allclose(stacked, long.predict(LONG)[column], atol=1e-4)
    np.testing.assert_allclose(wide.predict_tasks(WIDE), side_by_side.filter(like="prediction"))
    expected = evaluate(long, read_table(LONG)).overall
    assert evaluate(wide, read_table(WIDE)).overall == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("batch_rows", [None, 20])
def test_a_batch_holds_each_row_once_with_all_its_labels(batch_rows):
    data = ldr.TaskDataModule(WIDE, batch_rows=batch_rows, **READING)
    batch, train = data.stream.batch(0), WIDE[WIDE["split"] == "train"]
    assert len(batch.tasks) == 3 and len(batch.inputs.unique(dim=0)) == len(batch.inputs)
    assert len(batch.inputs) < 0.6 * batch.mask.sum()
    source = torch.cdist(batch.inputs, data.dataset.train.inputs).argmin(1)
    for task, index, labels, mask in zip(
        batch.tasks, batch.index, batch.labels, batch.mask.bool(), strict=True
    ):
        assert labels[mask].tolist() == train[ASSAYS[task]].iloc[source[index[mask]]].tolist()
    assert (batch.weight @ batch.mask.sum(1)).item() == pytest.approx(train[ASSAYS].count().sum())


def test_a_new_label_column_is_a_new_task(wide):
    assert not wide.predict(WIDE, ["d"])["known_task_d"].any()
    wide.adapt(WIDE, labels=["d"]).save("run")
    adapted = ldr.load("run")
    assert adapted.predict(WIDE)["known_task_d"].all()
    assert adapted.predict(WIDE, ASSAYS).equals(wide.predict(WIDE))
    assert adapted.adapt(WIDE.drop(columns="a")).report["status"].to_dict() == dict.fromkeys(
        "bcd", "unchanged"
    )


def test_labels_may_be_a_matrix_or_a_pattern():
    arrays = {"x": WIDE[["x1", "x2"]].to_numpy(), "y": WIDE[ASSAYS].to_numpy()}
    renamed = WIDE.drop(columns=["d", "split"]).rename(
        columns=lambda c: c if c[0] == "x" else f"Hit {c}"
    )
    one, other = (
        ldr.TaskDataModule(arrays, labels=["y"]),
        ldr.TaskDataModule(renamed, labels=["hit *"]),
    )
    assert one.dataset.task_ids == ["y[0]", "y[1]", "y[2]"] and other.dataset.task_ids[0] == "Hit a"
    assert torch.equal(one.dataset.train.labels, other.dataset.train.labels)
    torch.testing.assert_close(one.dataset.train.inputs, other.dataset.train.inputs)


@pytest.mark.parametrize(
    ("frame", "reading", "message"),
    [
        (
            WIDE.assign(b=WIDE["b"].mask(WIDE.index == 3, 5)),
            READING,
            "column 'b', row 4: '5' is not",
        ),
        (WIDE, {"labels": ["a", "e"]}, "no column 'e'"),
        (WIDE, {"labels": ["a"], "classes": "b"}, "not both"),
        (WIDE, {}, "data.labels, and for classes data.classes"),
        (WIDE.assign(a="cat"), {"classes": "a"}, "Every training row is of the class 'cat'"),
    ],
)
def test_a_bad_layout_is_refused_by_its_cause(frame, reading, message):
    with pytest.raises(ldr.LDRError, match=message):
        ldr.TaskDataModule(frame, **reading)


DIGITS = load_digits()


def digits(rows):
    return {"x": DIGITS.images[rows], "digit": DIGITS.target[rows]}


@pytest.fixture(scope="module")
def classes():
    known = digits(np.flatnonzero(DIGITS.target[:600] < 7))
    settings = {"hidden": 16, "features": 12, "hyperposterior": "point"}
    return fit(known, data={"classes": "digit", "batch_rows": 56}, **settings).fitted


def test_n_way_classification_picks_the_most_probable_head(classes):
    test = digits(600 + np.flatnonzero(DIGITS.target[600:900] < 7))
    classes.save("run")
    model, truth = ldr.load("run"), test["digit"].astype(str)
    chances, answers = model.predict_tasks(test["x"]), model.predict(test["x"])
    assert answers["task"].tolist() == chances.idxmax(axis=1).tolist()
    np.testing.assert_allclose(answers["prediction"], chances.max(axis=1))
    assert answers["prediction"].between(answers["lower"], answers["upper"]).all()
    overall = evaluate(model, read_table(test)).overall
    assert overall["accuracy"] == (answers["task"] == truth).mean() > 0.9
    assert overall["log_loss"] == pytest.approx(log_loss(truth, chances.sort_index(axis=1)))
    assert set(model.predict(test["x"], [1, 2])["task"]) == {"1", "2"}


def test_unseen_classes_are_learned_from_a_few_examples_even_one_at_a_time(classes):
    rows = {digit: np.flatnonzero(DIGITS.target == digit) for digit in (7, 8, 9)}
    query = digits(np.concatenate([own[5:45] for own in rows.values()]))
    together, singly = (
        classes.adapt(digits(np.concatenate([r[:5] for r in rows.values()]))),
        classes,
    )
    for own in rows.values():
        singly = singly.adapt(digits(own[:5]))
    for model in (together, singly):
        assert (
            model.predict(query["x"], list(rows))["task"].astype(int) == query["digit"]
        ).mean() > 0.6
    with pytest.raises(ldr.LDRError, match="no examples of the classes '7'"):
        classes.predict(query["x"], ["1", "7"])


def test_an_episode_sets_each_class_against_the_others_and_a_pass_visits_all():
    names = np.repeat(np.arange(9), [1, 2, 9] * 3)
    data = ldr.TaskDataModule(
        {"x": names[:, None] * 1.0, "name": names},
        classes="name",
        batch_rows=12,
        scale_arrays=False,
    )
    batches = [data.stream.batch(i) for i in range(data.stream.per_pass)]
    assert sorted(torch.cat([batch.tasks for batch in batches]).tolist()) == list(range(9))
    for batch in batches:
        assert torch.equal(
            batch.labels.bool(), batch.inputs[batch.index, 0] == batch.tasks[:, None]
        )
        assert batch.labels.sum(1).tolist() == [min([1, 2, 9][t % 3], 4) for t in batch.tasks]


@pytest.mark.parametrize("most", [1 << 19, 1])
def test_a_saved_head_has_all_its_own_rows_against_others(most, monkeypatch):
    monkeypatch.setattr(tasks, "_MOST_NEGATIVES", most)
    names = np.arange(600) % 3
    members = tasks.Tasks.group(torch.tensor(names)[:, None], torch.ones(600), names, 3)
    batch, _ = members.against_rest().batch(np.arange(3))
    own = (batch.inputs[batch.index, 0] == batch.tasks[:, None]) * batch.mask
    assert torch.equal(own, batch.labels) and batch.labels.sum(1).tolist() == [200] * 3
    assert batch.mask.sum() == (1800 if most > 1 else 600 + 2 * 128)


def test_a_file_of_one_class_does_not_take_over_the_others(classes):
    test = digits(600 + np.flatnonzero(DIGITS.target[600:900] < 7))
    threes, nines = (np.flatnonzero(DIGITS.target == digit) for digit in (3, 9))
    classes.save("run")
    adapted = ldr.load("run").adapt(digits(nines[:50])).adapt(digits(threes[:60]), "replace")
    assert (adapted.predict(test["x"])["task"].astype(int) == test["digit"]).mean() > 0.85
    assert (adapted.predict(DIGITS.images[nines[50:]])["task"] == "9").mean() > 0.4
