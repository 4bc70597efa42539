"""Every likelihood through every command, on tables whose truth is known."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ldr
from ldr.cli import main
from ldr.data.io.reader import read_table
from ldr.evaluation.scores import evaluate
from ldr.fitted import final_pass
from ldr.likelihoods import LIKELIHOODS
from tests.outcomes import CLASSES, LEVELS, SETTINGS, simulate
from tests.support import fit, trainer

NEW = [name for name in LIKELIHOODS if name not in ("bernoulli", "gaussian")]
LINEAR = {"features": 0, "hidden": None, "hyperposterior": "point"}


def small(name, seed=0, **sizes):
    sizes = {"tasks": 12, "rows": 25, "test_rows": 15, "inputs": 1} | sizes
    frame, truth = simulate(name, np.random.default_rng(seed), **sizes)
    kept = np.random.default_rng(0).random(len(frame)) < 0.9  # so that batches have padding
    return frame[kept], truth[kept]


def reading(name):
    return {"likelihood": name, **SETTINGS.get(name, {})}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_from_training_to_the_report(name):
    frame, truth = small(name)
    frame.assign(w=1).to_csv("rows.csv", index=False)
    keys = " ".join(f"data.{k}={x}".replace(" ", "") for k, x in SETTINGS.get(name, {}).items())
    brief = "model=linear hyperposterior=point trainer.accelerator=cpu trainer.max_steps"
    for line in (
        f"train data.path=rows.csv likelihood={name} {keys} data.weight=w {brief}=80 out=run",
        "predict run=run data.path=rows.csv out=p.csv",
        "predict run=run data.path=rows.csv out=p.csv",  # which knows the file for its own
        "adapt run=run data.path=rows.csv mode=replace out=adapted",
        "evaluate run=adapted data.path=rows.csv out=report",
        f"train data.path=rows.csv init=adapted {brief}=2 out=more",
    ):
        assert main(line.split()) == 0, line
    assert main(["plan", "run=run", "out=plan", "refits=false"]) == (
        2 if name == "categorical" else 0
    )

    likelihood = ldr.load("more").schema.likelihood
    assert likelihood.name == name
    metrics = json.loads(Path("report/metrics.json").read_text())
    oracle = truth["loss"][frame["split"] == "test"].mean()
    assert oracle - 0.03 < metrics["log_loss"] < oracle + 0.15
    losses = {key: method["log_loss"]["value"] for key, method in metrics["methods"].items()}
    assert losses["ldr"] < losses["pooled"] < losses["base_rate"] + 0.01
    assert losses["ldr"] - 0.02 < losses["separate"] < losses["base_rate"]
    assert all(method[likelihood.metric] for method in metrics["methods"].values())
    assert "<img" in Path("report/report.html").read_text(encoding="utf-8")
    events = EventAccumulator(str(next(Path("run").rglob("events.*")).parent)).Reload().Tags()
    assert {f"prior/{key}" for key in likelihood.parameters} <= set(events["scalars"])
    assert "calibration/test" in events["images"]

    answers = pd.read_csv("p.csv", keep_default_na=False)
    levels = {"ordinal": LEVELS, "categorical": CLASSES}.get(name, [])
    chances = answers.filter(like="probability_")
    assert list(chances) == [f"probability_{level}" for level in levels]
    if levels:
        np.testing.assert_allclose(chances.sum(axis=1), 1)
        assert ("probability_" + answers["prediction"]).equals(chances.idxmax(axis=1))
    ends = answers[["lower", "upper"]].map(lambda x: LEVELS.index(x) if x in LEVELS else x)
    assert (ends["lower"] <= ends["upper"]).all() and (answers["std"] > 0).all()
    assert name in ("student", "gaussian") or (ends["lower"] >= 0).all()


@pytest.mark.parametrize("name", [name for name in NEW if name != "categorical"])
def test_intervals_cover_nine_labels_in_ten(name, rng):
    frame, truth = simulate(name, rng, tasks=40, inputs=2)
    test = frame["split"] == "test"
    answers, labels = (
        fit(frame, 100, reading(name), **LINEAR).fitted.predict(frame[test]),
        truth["label"][test],
    )
    lower, upper = answers["lower"], answers["upper"]
    if name == "ordinal":
        lower, labels, upper = (x.map(LEVELS.index) for x in (lower, labels, upper))
    labels = labels / frame["trials"][test] if name == "binomial" else labels
    # A discrete label may lie on an end, so the truth is between these two shares.
    assert labels.between(lower, upper).mean() > 0.86
    assert labels.between(lower, upper, "neither").mean() < 0.94


@pytest.mark.parametrize("name", NEW)
def test_rows_may_come_in_two_deliveries_or_in_chunks_and_new_tasks_are_learned(name, monkeypatch):
    frame, _ = small(name, tasks=24, rows=40)
    data = ldr.TaskDataModule(frame, holdout_tasks=6, **reading(name))
    model = fit(frame, 60, {"holdout_tasks": 6, **reading(name)}, **LINEAR).fitted
    curve = data.holdout_curve(model)["log_loss"]
    assert curve.iloc[-1] < curve.iloc[0]

    def losses(adapted):
        return evaluate(adapted, read_table(rows)).rows["log_loss"]

    rows = frame[frame["task"] < 3].assign(task=lambda x: x["task"] + 100)
    whole, halves = model.adapt(rows), model.adapt(rows[::2]).adapt(rows[1::2])
    assert (losses(halves) - losses(whole)).abs().mean() < 0.04
    np.testing.assert_allclose(halves.tasks["evidence"], whole.tasks["evidence"], atol=1)
    assert model.predict(frame).equals(whole.predict(frame))
    monkeypatch.setattr(final_pass, "_BATCH_ROWS", 16)
    assert (losses(model.adapt(rows)) - losses(whole)).abs().mean() < 0.01


@pytest.mark.parametrize("name", ["student", "weibull", "ordinal", "categorical"])
@pytest.mark.parametrize(
    "setting", ["posterior=laplace", "posterior=map", "sharing=soft", "sharing=none"]
)
def test_other_posteriors_and_sharings_learn_too(name, setting):
    (frame, truth), settings = small(name), dict([setting.split("=")])
    if (name, setting) == ("categorical", "sharing=soft"):
        with pytest.raises(ldr.LDRError, match="a head for each class"):
            fit(frame, 1, reading(name), **settings)
        return
    model = fit(frame, 40, reading(name), hyperposterior="point", **settings).fitted
    oracle = truth["loss"][frame["split"] == "test"].mean()
    assert evaluate(model, read_table(frame)).overall["log_loss"] < oracle + 0.2


@pytest.mark.parametrize("name", ["poisson", "binomial", "ordinal", "categorical"])
def test_a_wide_table_answers_as_its_long_form_does(name):
    long, _ = small(name, tasks=1, rows=80)
    wide = long.drop(columns="task").rename(columns={"label": "a"}).assign(b=long["label"])
    model = fit(wide, 20, {"labels": ["a", "b"], **reading(name)}, **LINEAR).fitted
    both = pd.concat([long.assign(task=task) for task in "ab"])
    expected = fit(both, 20, reading(name), **LINEAR).fitted.predict(long.assign(task="b"))
    found = model.predict(wide, "b").rename(columns=lambda column: column.removesuffix("_b"))
    pd.testing.assert_frame_equal(found, expected.drop(columns="task"), atol=0.01, rtol=0.01)
    assert model.predict_tasks(wide)["b"].tolist() == pytest.approx(found["prediction"].tolist())


@pytest.mark.parametrize("name", ["student", "ordinal", "categorical"])
def test_a_checkpoint_resumes_and_its_predictor_answers_on_tensors(name):
    frame, _ = small(name, tasks=4)
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1)
    whole = fit(
        frame, 8, reading(name), {"callbacks": [saving], "enable_checkpointing": True}
    ).fitted
    module = ldr.LDRModule.load_from_checkpoint("step=4.ckpt")
    data = ldr.TaskDataModule(frame, **reading(name))
    trainer(8).fit(module, data, ckpt_path="step=4.ckpt")
    answers = module.fitted.predict(frame)
    assert answers.equals(whole.predict(frame))
    found = whole.predictor(whole.schema.inputs(data.table), torch.tensor(frame["task"].to_numpy()))
    np.testing.assert_allclose(found.std, answers["std"])
    np.testing.assert_allclose(found.probabilities, answers.filter(like="probability_"))
