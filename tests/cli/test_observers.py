"""Loggers, callbacks, and the ways in which training ends."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from lightning import Callback

import ldr
from ldr.cli import main
from ldr.fitted import final_pass
from tests.support import table

FRAME = table(6, 16)
FRAME.loc[FRAME.index % 4 == 2, "split"] = "val"
TRAIN = ["train", "data.path=rows.csv", "out=run", "trainer.accelerator=cpu", "model.hidden=2"]
QUIET = [*TRAIN, "logger=none"]
# No validation after the first can be this much better.
IMPATIENT = ["callbacks.early_stopping.patience=1", "callbacks.early_stopping.min_delta=9"]


@pytest.fixture(autouse=True)
def _rows(_own_folder_and_seed):
    FRAME.to_csv("rows.csv", index=False)


def step(path="run/last.ckpt"):
    return torch.load(path, weights_only=True)["global_step"]


def logged(folder):
    return pd.read_csv(Path(folder, "version_0/metrics.csv"))


def test_loggers_are_chosen_and_replaced_with_their_run(capsys):
    assert main([*TRAIN, "trainer.max_steps=4", "logger=[tensorboard,csv]"]) == 0
    assert "tensorboard --logdir" in capsys.readouterr().out and Path("run/tensorboard").is_dir()
    last = logged("run/csv-logs").ffill().iloc[-1]
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert last["val_final/log_loss"] == pytest.approx(metrics["val"]["log_loss"])
    assert last["val/log_loss"] > 0 > last["train/evidence_per_row"]
    assert "_target_" not in Path("run/config.yaml").read_text()

    assert main([*QUIET, "trainer.max_steps=4", "overwrite=true"]) == 0
    assert "tensorboard" not in capsys.readouterr().out
    assert main(["train", "--config", "run/config.yaml", "out=again"]) == 0
    for run in ("run", "again"):
        assert {x.name for x in Path(run).iterdir() if x.is_dir()} == {"model"}


class Witness(Callback):
    def __init__(self, path):
        self.path = Path(path)

    def on_train_end(self, trainer, _):
        self.path.write_text(str(trainer.global_step))


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_users_own_are_built_from_the_users_files_and_never_from_a_runs(monkeypatch):
    monkeypatch.setenv("PASSWORD", "sesame")
    files = {
        "logger": {"_target_": "lightning.pytorch.loggers.CSVLogger", "save_dir": "${out}/ours"},
        "callbacks": {
            "witness": {"_target_": f"{__name__}.Witness", "path": "${hydra:runtime.output_dir}/w"}
        },
    }
    files["logger"]["prefix"] = "${oc.env:PASSWORD}"
    for group, content in files.items():
        Path("mine", group).mkdir(parents=True)
        Path("mine", group, "ours.yaml").write_text(yaml.safe_dump(content))
    words = [*TRAIN, "trainer.max_steps=4"]
    assert main([*words, "--config-dir", "mine", "logger=ours", "callbacks=[ours,best]"]) == 0
    assert Path("run/w").read_text() == "4" and len(logged("run/ours/lightning_logs"))
    assert not any(b"sesame" in Path("run", x).read_bytes() for x in ("config.yaml", "last.ckpt"))

    Path("run/w").unlink()
    shutil.rmtree("run/ours")
    assert main(["train", "--config", "run/config.yaml", "out=again"]) == 0
    assert Path("again/w").exists() and Path("again/ours").exists()
    Path("run/metrics.json").unlink()
    assert main([*words, "resume=true", "logger=none"]) == 0
    assert main([*words, "init=run", "out=next", "logger=none"]) == 0
    assert not any(Path(run, name).exists() for run in ("run", "next") for name in ("w", "ours"))


def test_best_keeps_the_checkpoint_with_the_lowest_validation_loss():
    assert main([*TRAIN, "trainer.max_steps=200", "logger=csv", "callbacks=best"]) == 0
    losses = logged("run/csv-logs").set_index("step")["val/log_loss"].dropna()
    assert len(losses) == 4 and step("run/kept-checkpoints/best.ckpt") == losses.idxmin() + 1
    assert step() == 200 and torch.load("run/last.ckpt")["ldr"]["model"] is None


@pytest.mark.parametrize(
    ("words", "cause", "end"),
    [
        (["callbacks=early_stopping", *IMPATIENT], "a callback", 100),
        (["trainer.max_time=00:00:00:00.000001"], "trainer.max_time", 1),
    ],
    ids=["early stopping", "time"],
)
def test_a_run_that_ends_early_is_finished(words, cause, end, capsys, monkeypatch):
    def fail(*_):
        raise ldr.LDRError("no luck")

    words = [*QUIET, "trainer.max_steps=500", *words]
    assert main(words) == 0 and step() == end
    printed = capsys.readouterr().out
    assert f"Trained   {end} steps" in printed and f"{cause} ended it early" in printed
    assert main([*words, "resume=true"]) == 0 and "has finished" in capsys.readouterr().out

    with monkeypatch.context() as patch:
        patch.setattr(final_pass, "pack", fail)
        assert main([*words, "out=cut"]) == 2
    assert main([*words, "out=cut", "resume=true"]) == 0 and step("cut/last.ckpt") == end
    assert f"{cause} ended it early" in capsys.readouterr().out
    assert ldr.load("cut").predict(FRAME).equals(ldr.load("run").predict(FRAME))


def test_max_epochs_are_the_librarys(capsys):
    assert main([*QUIET, "trainer.max_epochs=2", "trainer.max_time=1:00:00"]) == 0
    assert step() == 2 * len(ldr.TaskDataModule(FRAME).train_dataloader())
    assert "early" not in capsys.readouterr().out
    assert main([*QUIET, "trainer.max_epochs=2", "trainer.max_steps=3", "out=short"]) == 0
    assert step("short/last.ckpt") == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("callbacks=early_stopping data.path=tests.csv", "split column says val"),
        ("callbacks=best callbacks.best.monitor=test/log_loss data.path=tests.csv", "test rows"),
        ("callbacks=early_stopping callbacks.early_stopping.patiense=1", "'patiense'"),
        ("callbacks.erly_stopping.patience=1", "early_stopping or best, or a _target_"),
        ("callbacks.mine._target_=torch.nn.ReLU", "must be a Callback; got ReLU"),
        ("logger._target_=absent.Logger", "Cannot build logger, absent.Logger"),
    ],
)
def test_an_observer_that_cannot_work_is_refused_before_anything_is_written(words, message, capsys):
    table().to_csv("tests.csv", index=False)
    assert main([*TRAIN, *words.split()]) == 2
    assert message in capsys.readouterr().err and not Path("run").exists()


@pytest.mark.parametrize("score", ["val/loss", "train/loss"])
def test_a_score_that_is_not_logged_is_named(score, capsys):
    words = ["callbacks=best", f"callbacks.best.monitor={score}", "trainer.max_steps=4"]
    assert main([*QUIET, *words]) == 2
    assert f"monitors {score}, but the scores are 'val/log_loss'" in capsys.readouterr().err


@pytest.mark.slow
def test_two_processes_stop_early_together(capfd):
    words = ["trainer.devices=2", "trainer.max_steps=500", "callbacks=[early_stopping,best]"]
    assert main([*TRAIN, *words, *IMPATIENT, "trainer.max_time=10:00", "logger=csv"]) == 0
    assert capfd.readouterr().out.count("a callback ended it early") == 1 and step() == 100
    assert Path("run/kept-checkpoints/best.ckpt").exists() and len(ldr.load("run").tasks) == 6
