"""`ldr adapt`, `init`, holdouts, backbones and the other inputs, from the command line."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ldr
from ldr.cli import main
from tests.support import table

FRAME = table(tasks=8)
TRAIN = "train trainer.max_steps=4 trainer.accelerator=cpu hyperposterior=point"


def command(line):
    return main(shlex.split(line))


@pytest.fixture(autouse=True)
def _tables():
    FRAME.to_csv("rows.csv", index=False)
    new = FRAME.iloc[:40].assign(task=["=new"] * 20 + ["t1"] * 20, x1=lambda f: -f["x1"])
    new.rename(columns={"label": "y"}).to_csv("new.csv", index=False)


def test_an_adapted_run_is_a_run(capsys):
    assert command(f"{TRAIN} data.path=rows.csv out=first") == 0
    assert command("adapt run=first data.path=new.csv data.label=y out=second") == 0
    assert "1 new, 1 updated" in capsys.readouterr().out
    report = pd.read_csv("second/adapted.csv")
    assert report["task"].tolist() == ["'=new", "t1"] and (report["evidence"] < 0).all()
    assert json.loads(Path("second/metrics.json").read_text())["rows"] == 10
    assert command("predict run=second data.path=new.csv out=p.csv") == 0
    expected = ldr.load("first").adapt(pd.read_csv("new.csv").rename(columns={"y": "label"}))
    pd.testing.assert_frame_equal(
        pd.read_csv("p.csv"), expected.predict("new.csv"), check_dtype=False
    )

    again = "adapt run=second data.path=new.csv data.label=y out=second"
    assert command(again) == 2 and "already holds a run" in capsys.readouterr().err
    assert command(f"{again} overwrite=true") == 0 and "submitted before" in capsys.readouterr().err
    assert command(f"{again} overwrite=true data.label=absent") == 2
    assert command(f"{again} overwrite=true mode=replace") == 0
    assert ldr.load("second").tasks.loc[["=new", "t1"], "rows"].tolist() == [15, 15]


def test_a_holdout_is_reported_and_a_later_run_keeps_the_earlier_choices(capsys):
    assert (
        command(
            f"{TRAIN} data.path=rows.csv data.holdout_tasks=[t1,t2] posterior=laplace out=first"
        )
        == 0
    )
    curve = pd.read_csv("first/holdout.csv")
    assert (
        curve["examples"].tolist() == [0, 1, 2, 4, 8]
        and "8 examples: log loss" in capsys.readouterr().out
    )
    logged = EventAccumulator("first/tensorboard").Reload().Scalars("holdout/log_loss")
    assert [event.value for event in logged] == pytest.approx(curve["log_loss"].tolist())
    assert len(json.loads(Path("first/metrics.json").read_text())["holdout"]) == 5
    assert command("adapt run=first data.path=rows.csv out=adapted") == 0
    assert command("train init=adapted data.path=rows.csv trainer.max_steps=2 out=second") == 0
    later = ldr.load("second")
    assert (len(later.tasks), later.settings["posterior"], later.heads.draws) == (8, "laplace", 4)
    assert command("train init=absent data.path=rows.csv") == 2


def test_a_module_is_built_from_the_users_settings_and_never_from_a_runs(capsys, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("our_nets.py").write_text(
        "import pathlib, torch\n"
        "def net(width):\n"
        "    pathlib.Path('built').touch()\n"
        "    return torch.nn.Linear(5, width)\n"
    )
    ours = "model.backbone._target_=our_nets.net model.backbone.width=3"
    assert command(f"{TRAIN} data.path=rows.csv {ours} out=run") == 0
    hint = capsys.readouterr().out.splitlines()[-1].partition("ldr ")[2]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["backbone"]["width"] == 3
    Path("built").unlink()
    for line in ("predict run=run", "adapt run=run", "evaluate run=run", "train init=run"):
        assert command(f"{line} data.path=rows.csv") == 2
        assert "backbone._target_=" in capsys.readouterr().err
    assert not Path("built").exists()
    assert command(hint) == 0 and len(pd.read_csv("run/predictions.csv")) == len(FRAME)
    assert command(f"{TRAIN} data.path=rows.csv {ours} init=run out=later") == 0
    assert command(f"{TRAIN} model.backbone._target_=our_nets.absent") == 2
    assert "Cannot build model.backbone" in capsys.readouterr().err


def test_image_folders_train_adapt_and_predict(capsys):
    digits = load_digits()
    for number, (image, digit) in enumerate(zip(digits.images[:50], digits.target, strict=False)):
        folder = Path("old" if digit < 8 else "new", f"digit {digit}")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * image).astype(np.uint8)).save(folder / f"{number}.png")
    assert command(f"{TRAIN} data.path=old model.hidden=4 out=run") == 0
    assert "LDR ConvNet 8x8-64" in capsys.readouterr().out
    assert command("adapt run=run data.path=new out=more") == 0
    for _ in range(2):  # it may replace its own output
        assert command("predict run=more data.path=new 'tasks=[digit 8,digit 9]' out=p.csv") == 0
    answers = pd.read_csv("p.csv")
    assert (answers["file"].str[:7] == answers["task"]).mean() > 0.8
    assert command("evaluate run=more data.path=new out=scores") == 0
    assert json.loads(Path("scores/metrics.json").read_text())["in_sample"]


def test_a_wide_table_is_predicted_row_by_row():
    FRAME.assign(other=(1 * (FRAME["x1"] > 0)).where(FRAME["x2"] > 0)).drop(columns="task").to_csv(
        "wide.csv", index=False
    )
    assert command(f"{TRAIN} data.path=wide.csv data.labels=[label,other] out=run") == 0
    for _ in range(2):
        assert command("predict run=run data.path=rows.csv out=p.csv") == 0
    assert pd.read_csv("p.csv").filter(like="prediction_").shape == (len(FRAME), 2)
