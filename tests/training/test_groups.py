"""`data.groups` through every way of using a model."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import ldr
from ldr import launcher
from ldr.cli import main
from ldr.evaluation.scores import evaluate
from ldr.likelihoods import LIKELIHOODS
from ldr.training import cluster
from tests import outcomes
from tests.processes import Child
from tests.support import fit, grouped, prepared, trainer
from tests.training.test_ranks import torchrun

FRAME, TRUTH = grouped()
GROUPS = {"groups": ["item", "school"]}


@pytest.fixture(scope="module")
def model():
    return fit(FRAME, 200, GROUPS).fitted


def agreement(model, group="item"):
    found = model.group_effects.loc[group, "effect"]
    return np.corrcoef(found, TRUTH[group][found.index.astype(int)])[0, 1]


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_every_likelihood_learns_the_levels_and_is_less_sure_of_a_new_one(name, monkeypatch):
    rng, linear, truth = np.random.default_rng(0), outcomes.linear, []

    def with_items(rng, outputs):
        frame, z = linear(rng, tasks=20, rows=24, test_rows=12, inputs=1, outputs=outputs)
        effects = rng.standard_normal((10, *outputs))
        centred = effects - effects.mean(0)  # the intercepts take up the rest
        truth.append(centred - centred.mean(-1, keepdims=True))
        item = rng.integers(10, size=len(z))
        return frame.assign(item=item), z / 2 + effects[item]

    monkeypatch.setattr(outcomes, "linear", with_items)
    frame, _ = outcomes.simulate(name, rng)
    data = {"likelihood": name, "groups": "item", **outcomes.SETTINGS.get(name, {})}
    model = fit(frame, 80, data).fitted
    found = model.group_effects.loc["item", "effect"]
    if name == "categorical":
        found = found.unstack()[outcomes.CLASSES]
    found -= found.mean()
    true = truth[0][found.index.astype(int)]
    assert np.corrcoef(found.to_numpy().ravel(), true.ravel())[0, 1] > 0.9

    known, new = (evaluate(model, model.schema.read(x)) for x in (frame, frame.assign(item="new")))
    assert known.overall["log_loss"] < new.overall["log_loss"] - 0.05
    assert [x.overall["unknown_levels"] for x in (known, new)] == [{"item": 0}, {"item": 240}]


@pytest.mark.parametrize(
    "settings",
    [
        {"sharing": "soft"},
        {"solver": "torch"},
        {"backbone": "mlp", "hyperposterior": "point", "draws": 24},
        {"posterior": "map", "chains": 2},
    ],
    ids=str,
)
def test_other_models_learn_the_levels_too(settings):
    assert agreement(fit(FRAME, 40, GROUPS, **settings).fitted) > 0.9


def test_a_wide_tables_tasks_share_each_levels_effect():
    wide = FRAME.drop(columns=["task", "school"]).assign(other=FRAME["label"] + FRAME["x"])
    model = fit(wide, 60, {"labels": ["label", "other"], "groups": ["item"]}).fitted
    answers = model.predict(wide.assign(x=0.0))
    assert np.corrcoef(answers["prediction_other"], TRUTH["item"][wide["item"]])[0, 1] > 0.8
    assert answers["known_level_item"].all()


def test_a_column_whose_effect_differs_by_level_gets_a_grid_within_each(model):
    frame, _ = grouped(tasks=150)
    rng = np.random.default_rng(1)
    frame["size"], by_size = rng.integers(4, size=len(frame)), rng.normal(size=(25, 4))
    frame["label"] += by_size[frame["item"], frame["size"]]
    later = frame[frame["item"] == 24]
    train, test = frame.drop(later.index).iloc[::2], frame.drop(later.index).iloc[1::2]
    found, plain = (fit(train, 100, GROUPS, grids=most).fitted for most in (None, 0))
    assert (found.network.effects.within, model.network.effects.within) == ((0,), ())

    def error(model, rows):
        return (model.predict(rows)["prediction"] - rows["label"]).pow(2).mean()

    assert error(found, test) < 0.6 * error(plain, test)
    found.adapt(later.iloc[::2]).save("run")
    assert error(ldr.load("run"), later.iloc[1::2]) < 0.6 * error(found, later.iloc[1::2])
    assert error(fit(later.iloc[::2], 20, {"init": found}).fitted, test) < 1.5 + error(found, test)


def test_a_new_task_starts_from_its_known_group(model):
    rows = pd.DataFrame({"task": "new", "item": 0, "school": range(8), "x": 0.0})
    assert np.corrcoef(model.predict(rows)["prediction"], TRUTH["school"])[0, 1] > 0.9


def test_a_level_is_found_however_it_is_stored_and_an_empty_cell_is_one_too(model):
    rows = FRAME.head(20)
    expected = model.predict(rows)
    for kind in (float, str, "category"):
        pd.testing.assert_frame_equal(model.predict(rows.astype({"item": kind})), expected)
    empty, new = (model.predict(rows.assign(item=x)) for x in (np.nan, "new"))
    pd.testing.assert_frame_equal(empty, new)
    assert not new["known_level_item"].any() and (new["std"] > expected["std"]).all()
    gaps = FRAME.assign(item=FRAME["item"].where(FRAME["item"] > 5))
    assert fit(gaps, 2, GROUPS).fitted.predict(gaps)["known_level_item"].all()


def test_adapting_learns_new_levels_and_leaves_all_else_as_it_was(model):
    new = FRAME[FRAME["task"] < 6].assign(item="gift", label=lambda x: x["label"] + 3)
    new["task"] += 100 * (new["task"] % 2)  # some tasks are updated, and some are new
    adapted, others = model.adapt(new), FRAME[FRAME["task"] >= 6]
    pd.testing.assert_frame_equal(adapted.predict(others), model.predict(others))
    pd.testing.assert_frame_equal(adapted.group_effects.drop(("item", "gift")), model.group_effects)
    assert adapted.group_effects.loc[("item", "gift"), "effect"] == pytest.approx(3, abs=0.6)
    assert adapted.adapt(new).report["status"].eq("unchanged").all()
    assert adapted.adapt(new.assign(item=0)).report["status"].eq("updated").all()

    adapted.save("run")
    for again in (ldr.load("run"), pickle.loads(pickle.dumps(adapted))):
        pd.testing.assert_frame_equal(again.predict(new), adapted.predict(new))
        pd.testing.assert_frame_equal(again.group_effects, adapted.group_effects)


@pytest.mark.parametrize("hyperposterior", ["sampled", "point"])
def test_init_keeps_the_levels_of_absent_rows_and_adds_new_ones(model, hyperposterior):
    new = FRAME[FRAME["school"] < 2].eval("task = task + 100").eval("school = school + 100")
    later = fit(new, 100, {"init": model}, hyperposterior=hyperposterior).fitted
    before, after = (x.group_effects.loc["school", "effect"] for x in (model, later))
    np.testing.assert_allclose(after[before.index], before, atol=0.2)
    assert after["101"] - after["100"] == pytest.approx(before["1"] - before["0"], abs=0.3)
    with pytest.raises(ldr.LDRError, match=r"data\.groups differs"):
        ldr.TaskDataModule(new, init=model, groups=["item"])


def test_init_keeps_absent_levels_of_the_same_tasks_and_those_that_adapt_added(model):
    gift = FRAME.head(24).assign(task=99, item=["gift"] * 12 + [*FRAME["item"][12:24]])
    adapted = model.adapt(gift.assign(label=gift["label"] + 3 * (gift["item"] == "gift")))
    later = fit(FRAME.eval("item = item + 100"), 60, {"init": adapted}).fitted
    again = fit(FRAME.eval("item = item + 200"), 60, {"init": later}).fitted
    before, after = (x.group_effects.loc["item", "effect"] for x in (adapted, again))
    assert before["gift"] > 1.5
    np.testing.assert_allclose(after[before.index], before, atol=0.15, rtol=0.25)


def test_nearly_noiseless_labels_get_narrow_intervals():
    frame, truth = grouped(rows=50, items=100, noise=0.05)
    frame["label"] -= truth["school"][frame["school"]]
    model = fit(frame, 1500, {"groups": ["item"], "likelihood": "gaussian"}).fitted
    assert model.predict(frame)["std"].mean() == pytest.approx(0.055, rel=0.2)


@pytest.mark.parametrize("hyperposterior", ["sampled", "point"])
def test_a_resumed_run_ends_where_it_would_have(hyperposterior):
    keeper = ModelCheckpoint(".", "{step}", every_n_train_steps=15, save_top_k=-1)
    using = {"callbacks": [keeper], "enable_checkpointing": True}
    whole = fit(FRAME, 30, GROUPS, using, hyperposterior=hyperposterior)
    resumed = ldr.LDRModule(**whole.hparams)
    trainer(30).fit(resumed, ldr.TaskDataModule(FRAME, **GROUPS), ckpt_path="step=15.ckpt")
    pd.testing.assert_frame_equal(resumed.fitted.group_effects, whole.fitted.group_effects)


def on_two_ranks():
    place = launcher.topology()
    using = cluster.trainer_settings(place, "cpu")
    model = fit(FRAME, 60, GROUPS | {"batch_rows": 120}, using).fitted
    torch.save(model, f"model-{place.rank}")


def test_two_ranks_find_the_same_effects():
    for child in [Child(on_two_ranks, variables=torchrun(rank)) for rank in range(2)]:
        status, printed = child.ended()
        assert status == 0, printed
    first, second = (torch.load(f"model-{rank}", weights_only=False) for rank in range(2))
    pd.testing.assert_frame_equal(first.group_effects, second.group_effects, check_exact=True)
    assert agreement(first) > 0.95


def test_an_estimator_takes_groups_by_name_or_position():
    x, y = FRAME.drop(columns="label"), FRAME["label"]
    named = ldr.LDRRegressor("task", groups=["item"], max_steps=30).fit(x, y)
    placed = ldr.LDRRegressor(0, groups=1, max_steps=30).fit(x.to_numpy(), y)
    np.testing.assert_allclose(named.predict(x), placed.predict(x.to_numpy()))
    assert agreement(named.model_) > 0.9


def test_the_commands_report_the_groups_and_count_new_levels(capsys):
    rows = FRAME.assign(split=np.where(FRAME.index % 4, "train", "test"))
    rows.loc[[0, 4, 8], "item"] = 99
    rows.to_csv("rows.csv", index=False)
    words = ["data.path=rows.csv", "data.groups=[item,school]", "trainer.accelerator=cpu"]
    assert main(["train", *words, "out=run", "trainer.max_steps=20"]) == 0
    assert json.loads(Path("run/metrics.json").read_text())["unknown_levels"]["item"] == 3
    assert "'item', with 25 levels" in capsys.readouterr().out
    for command in ("predict", "predict", "evaluate"):  # its own output may be replaced
        assert main([command, "run=run", words[0], f"out={command}"]) == 0
        assert "'item' is new in 3 rows" in capsys.readouterr().out
    assert "trees that see the task and the groups" in Path("evaluate/report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": ["items"]}, "no column 'items'. Did you mean 'item'"),
        ({"groups": ["task"]}, "the column of tasks or has another role"),
        ({"groups": ["label"]}, "the column of tasks or has another role"),
        ({"groups": ["pupil"]}, "'pupil' repeats the tasks"),
        ({"groups": ["item", "code"]}, "'item' and 'code' group the training rows alike"),
        ({"groups": ["country"]}, "has 1 level"),
        ({"groups": ["item"], "ignore": ["item"]}, "both list 'item'"),
        ({"groups": ["item"], "features": ["x", "item"]}, "both list 'item'"),
        ({"groups": ["item"], "categorical": ["item"]}, "not a feature column"),
        ({"groups": ["item"], "classes": "school"}, "likelihood=categorical"),
    ],
)
def test_a_grouping_that_cannot_work_is_refused(settings, message):
    frame = FRAME.assign(pupil="p" + FRAME["task"].astype(str), code=-FRAME["item"], country="uk")
    with pytest.raises(ldr.LDRError, match=message):
        prepared(frame, **settings)


def test_later_rows_need_the_column_and_unshared_tasks_have_no_groups(model):
    for use in (model.predict, model.adapt):
        with pytest.raises(ldr.LDRError, match=r"(?s)no column 'item'.*data\.groups"):
            use(FRAME.drop(columns="item"))
    with pytest.raises(ldr.LDRError, match=r"data\.groups needs a shared"):
        fit(FRAME, 1, GROUPS, sharing="none")
