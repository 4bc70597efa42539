"""LDRModule under a stock Trainer."""

import copy

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import ldr
from ldr.data.io.reader import read_table
from ldr.evaluation.scores import evaluate
from ldr.nn.network import Network
from ldr.training import hardware, step
from ldr.training.checkpoint import AtomicCheckpoint
from tests.support import fit, table, trainer

FRAME = table()


def same(one, other):
    return one.fitted.predict(FRAME).equals(other.fitted.predict(FRAME))


def test_the_seed_fixes_the_model_whatever_the_global_generator_does():
    first = fit(FRAME, steps=20, seed=0)
    torch.manual_seed(99)
    assert same(first, fit(FRAME, steps=20, seed=0))
    assert not same(first, fit(FRAME, steps=20, seed=1))


def test_held_out_rows_never_touch_the_model():
    altered = FRAME.assign(split=FRAME["split"].replace("test", "val"))
    altered.loc[altered["split"] == "val", ["x1", "label"]] = [7.0, 1]
    watched = {"val_check_interval": 5}
    assert same(fit(FRAME, steps=20), fit(altered, steps=20, using=watched))


@pytest.mark.parametrize("numeric", [False, True])
def test_trainer_test_agrees_with_evaluate_also_from_a_checkpoint(numeric):
    frame = table(numeric=numeric)
    module, data, fitter = ldr.LDRModule(draws=4), ldr.TaskDataModule(frame), trainer(20)
    fitter.fit(module, data)
    fitter.save_checkpoint("last.ckpt")
    expected = evaluate(module.fitted, read_table(frame)).overall["log_loss"]
    for subject in (module, ldr.LDRModule.load_from_checkpoint("last.ckpt", weights_only=True)):
        (result,) = trainer(1).test(subject, data, verbose=False)
        assert result["test/log_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("chains", [1, 2])
def test_resuming_from_a_checkpoint_ends_with_the_same_model(chains):
    keeper = ModelCheckpoint("saved", "{step}", every_n_train_steps=80, save_top_k=-1)
    settings = {"callbacks": [keeper], "enable_checkpointing": True}
    whole = fit(FRAME, steps=130, data={"batch_rows": 60}, using=settings, chains=chains)
    resumed, data = ldr.LDRModule(**whole.hparams), ldr.TaskDataModule(FRAME, batch_rows=60)
    trainer(130).fit(resumed, data, ckpt_path="saved/step=80.ckpt")
    assert same(whole, resumed) and whole.fitted.heads.draws == 4


def test_a_loss_that_stays_non_finite_stops_the_run_and_keeps_the_checkpoint(monkeypatch, tmp_path):
    real, calls = step.log_posterior, iter(range(1000))

    def poisoned(*arguments):
        value, gradient, diagnostics = real(*arguments)
        return value * (1 if next(calls) < 50 else torch.nan), gradient, diagnostics

    monkeypatch.setattr(step, "log_posterior", poisoned)
    with pytest.raises(ldr.LDRError, match=r"not finite.*step 100"):
        fit(FRAME, steps=500, using={"callbacks": [AtomicCheckpoint(tmp_path / "last.ckpt", 0)]})
    saved = torch.load("last.ckpt", weights_only=True)
    assert saved["global_step"] == 50 and saved["state_dict"]["position"].isfinite().all()


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
def test_other_precisions_find_the_same_point_estimate(precision):
    plain, other = (
        fit(FRAME, hyperposterior="point", using={"precision": p}).fitted.predict(FRAME)
        for p in ("32-true", precision)
    )
    pd.testing.assert_frame_equal(plain, other, atol=0.02)


def test_epochs_can_set_the_schedule():
    module = fit(FRAME, steps=-1, using={"max_epochs": 1})
    assert module.fitted.heads.draws == 4 and module.global_step == 100


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"posterior": "exact"}, "posterior must be one of variational, laplace, map"),
        ({"hidden": 0}, "hidden must be at least 1"),
        ({"deviation": 0.1}, "sharing=soft only"),
        ({"hyperprior": "flat"}, "hyperposterior=point"),
    ],
)
def test_settings_are_checked_at_construction(settings, message):
    with pytest.raises(ldr.LDRError, match=message):
        ldr.LDRModule(**settings)


def test_misuse_is_explained():
    with pytest.raises(ldr.LDRError, match=r"Trainer\.fit"):
        ldr.LDRModule().fitted  # noqa: B018
    with pytest.raises(ldr.LDRError, match="no labelled rows"):
        trainer(1).fit(ldr.LDRModule(), torch.utils.data.DataLoader([0]))
    with pytest.raises(ldr.LDRError, match="other data"):
        trainer(1).fit(fit(FRAME, steps=1), ldr.TaskDataModule(FRAME, ignore=["x1"]))
    with pytest.raises(ldr.LDRError, match="strategy='ddp'"):
        hardware.check(trainer(1, strategy="ddp_spawn", devices=2))


def on_the_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")


@pytest.mark.parametrize(
    ("place", "failure", "message"),
    [
        ("evidence", on_the_gpu, r"GPU ran out of memory in a training step.*data\.batch_rows"),
        ("evidence", lambda *_: torch.empty(2**55), "machine ran out of memory"),
        ("fit", on_the_gpu, r"solving the heads.*hyperposterior\.draws"),
    ],
    ids=["step", "host", "final pass"],
)
def test_running_out_of_memory_names_the_setting_to_lower(place, failure, message, monkeypatch):
    monkeypatch.setattr(Network, place, failure)
    with pytest.raises(ldr.LDRError, match=message):
        fit(FRAME, steps=1, solver="torch")


@pytest.mark.parametrize("public", [ldr.LDRModule, ldr.TaskDataModule])
def test_an_unknown_argument_is_refused_in_the_name_of_the_public_class(public):
    with pytest.raises(TypeError, match=f"{public.__name__}.*'hiden'"):
        public(hiden=3)


def test_a_subclass_keeps_its_own_tensors_apart_from_the_backbones():
    class Counting(ldr.LDRModule):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.register_buffer("count", torch.zeros(()))

    module, fitter = Counting(backbone="mlp", hidden=3, features=2, chains=1), trainer(2)
    fitter.fit(module, ldr.TaskDataModule(table()))
    module.count += 7
    fitter.save_checkpoint("counting.ckpt")
    again = Counting.load_from_checkpoint("counting.ckpt")
    assert again.count == 7
    pd.testing.assert_frame_equal(again.fitted.predict(table()), module.fitted.predict(table()))


def test_a_copy_of_a_trainer_saves_the_fitted_model():
    module, fitter = ldr.LDRModule(hidden=3, features=2, chains=1), trainer(2)
    fitter.fit(module, ldr.TaskDataModule(table()))
    copy.deepcopy(fitter).save_checkpoint("copy.ckpt")
    again = ldr.LDRModule.load_from_checkpoint("copy.ckpt")
    pd.testing.assert_frame_equal(again.fitted.predict(table()), module.fitted.predict(table()))
