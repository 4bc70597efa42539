"""The commands from end to end, in this process."""

import json
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG

import ldr
from ldr.cli import main, train
from tests.support import log_loss, table

FRAME = table()
QUICK = ["trainer.max_steps=10", "trainer.accelerator=cpu"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    FRAME.to_csv(folder / "rows.csv", index=False)
    words = ["data=table", f"data.path={folder}/rows.csv", f"out={folder}/run"]
    assert main(["train", *words, "trainer.max_steps=100", "trainer.accelerator=cpu"]) == 0
    return folder


@pytest.fixture
def run(trained):
    """`rows.csv` and a `run` trained on it, in the working folder."""
    shutil.copytree(trained, ".", dirs_exist_ok=True)


def read(path):
    return json.loads(Path(path).read_text())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_train_predict_and_evaluate_agree(run):
    assert main(["predict", "run=run", "data.path=rows.csv", "out=p.csv"]) == 0
    assert main(["evaluate", "run=run", "data.path=rows.csv", "out=scores"]) == 0
    model = ldr.load("run")
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), model.predict(FRAME), check_dtype=False)
    for folder in ("run", "scores"):
        assert read(f"{folder}/metrics.json")["log_loss"] == pytest.approx(log_loss(model, FRAME))
    assert len(pd.read_csv("scores/tasks.csv")) == 12


def test_tensorboard_has_the_curves_and_the_hparams(run):
    events = EventAccumulator("run/tensorboard").Reload()
    assert set(events.Tags()["scalars"]) >= {
        "train/evidence_per_row",
        "test/log_loss",
        "test_final/log_loss",
        "prior/head_features",
        "prior/layer1",
        "solver/residual",
        "solver/cholesky_failures",
        "dynamics/kinetic_temperature",
        "speed/rows_per_second",
    }
    final = events.Scalars("test_final/log_loss")[-1].value
    assert final == pytest.approx(read("run/metrics.json")["log_loss"])
    assert len(events.Scalars("test/log_loss")) == 2
    assert b"model/covariance" in events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]


def test_the_saved_config_repeats_the_run(run):
    assert main(["train", "--config", "run/config.yaml", "out=again"]) == 0
    assert read("again/model/model.json") == read("run/model/model.json")
    assert torch.load("again/last.ckpt", weights_only=True)["global_step"] == 100


def test_the_demo_ends_with_a_command_that_works(capsys):
    assert main(["train", "data.tasks=10", *QUICK]) == 0
    summary = capsys.readouterr().out
    assert "320 train, 320 test rows" in summary and "'1' is positive" in summary
    assert main(shlex.split(summary.splitlines()[-1])[2:]) == 0
    (predictions,) = Path("runs").glob("*/predictions.csv")
    assert len(pd.read_csv(predictions)) == 640


def test_odd_names_work_as_typed_and_are_remembered(capsys):
    names = {"task": "größe", "label": "price (usd), net", "x1": "a=b [c]", "x2": "1.10"}
    path = Path("dt=2024/my ${rows},1.csv")
    path.parent.mkdir()
    table(numeric=True).drop(columns="split").rename(columns=names).to_csv(path, index=False)
    words = [f"data.path={path}", "data.task=größe", "data.label=price (usd), net"]
    assert main(["train", *words, "data.features=[a=b [c],1.10]", "out=my run", *QUICK]) == 0
    assert [f.name for f in ldr.load("my run").schema.features] == ["a=b [c]", "1.10"]
    assert main(["evaluate", "run=my run", f"data.path={path}", "out=007"]) == 0
    assert read("my run/metrics.json")["in_sample"] and read("007/metrics.json")["in_sample"]
    assert capsys.readouterr().out.count("In-sample") == 2


def test_a_multirun_gives_each_job_a_folder(run):
    words = ["seed=1,2", "-m", "model=baxter,linear", "data.path=rows.csv", "out=sweep"]
    assert main(["train", *words, *QUICK]) == 0
    configs = [yaml.safe_load(Path(f"sweep/{i}/config.yaml").read_text()) for i in range(4)]
    jobs = [(config["seed"], config["model"]["name"]) for config in configs]
    assert jobs == [(1, "baxter"), (1, "linear"), (2, "baxter"), (2, "linear")]
    shapes = [ldr.load(f"sweep/{i}").network for i in (0, 1)]
    assert shapes[0].direct == 0 and shapes[1].features == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train data=table data.path=absent.csv", "There is no file absent.csv"),
        ("train data.path=rows.csv data.label=outcome", "no column 'outcome'"),
        ("train data.path=rows.csv data.label=colour likelihood=student", "needs numbers"),
        ("train data.path=infinite.csv", "column 'x1', row 1"),
        ("train data.path=rows.csv out=rows.csv", "is a file"),
        ("train data.path=rows.csv out=rows.csv/run", "Cannot write a run"),
        ("train data.path=rows.csv out=run", "already holds a run"),
        ("train data.path=rows.csv model=linear sharing=soft", "no LDR"),
        ("train data.tasks=0", "data.tasks must be at least 1"),
        ("train trainer.precision=16", "trainer.precision must be one of"),
        ("predict run=absent data.path=rows.csv", "absent does not exist"),
        ("predict run=run data.path=infinite.csv", "is infinite"),
        ("predict run=run data.path=rows.csv out=infinite.csv", "did not write"),
        ("predict run=run data.path=rows.csv out=rows.csv overwrite=true", "destroy the input"),
        ("evaluate run=run data.path=rows.csv out=mine", "did not write"),
        ("train data.path=rows.csv out=mine overwrite=true", "not a run's"),
        ("train data.path=rows.csv model=linear model.direct_inputs=2", "all 5 inputs"),
        ("train data.path=~nobody-here/rows.csv", "There is no file"),
        (f"train seed={2**70}", "below 2**63"),
        ("evaluate run=run data.path=rows.csv data.label=y", "no column 'y'"),
        ("evaluate run=run data.path=rows.csv out=run", "did not write"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_changes_nothing(run, capsys, command, message):
    FRAME.assign(x1=float("inf")).to_csv("infinite.csv", index=False)
    Path("mine/model").mkdir(parents=True)
    for name in ("metrics.json", "tasks.csv", "model/net.py"):
        Path("mine", name).write_text("mine")
    before = contents(".")
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert contents(".") == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_that_is_not_there(capsys):
    assert main(["train", "trainer.accelerator=cuda"]) == 2
    assert "sees no GPU" in capsys.readouterr().err


def test_overwrite_replaces_a_run_only_once_the_new_one_is_made(run, monkeypatch):
    def fail(*_):
        raise ldr.LDRError("no luck")

    Path("run/notes.txt").write_text("mine")
    before, words = contents("run"), ["train", "data.path=rows.csv", "out=run", "overwrite=true"]
    with monkeypatch.context() as patch:
        patch.setattr(train, "_fit", fail)
        assert main(words) == 2
    assert contents("run") == before
    assert main([*words, *QUICK]) == 0
    after = contents("run")
    assert len(after) == len(before) and after[Path("run/notes.txt")] == b"mine"
    assert after[Path("run/metrics.json")] != before[Path("run/metrics.json")]


def test_ids_stay_joinable_in_predictions_and_are_inert_in_the_table_for_people(run):
    FRAME.replace({"t0": "=1+1", "t1": "007"}).to_csv("new.csv", index=False)
    for _ in range(2):  # a command may replace its own output
        assert main(["predict", "run=run", "data.path=new.csv", "out=p.parquet"]) == 0
        assert main(["evaluate", "run=run", "data.path=new.csv", "out=scores"]) == 0
    assert list(pd.read_parquet("p.parquet")["task"].unique()[:2]) == ["=1+1", "007"]
    assert list(pd.read_csv("scores/tasks.csv")["task"][:2]) == ["'=1+1", "007"]


def test_a_home_folder_and_a_sheet_can_be_named(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    FRAME.to_excel("患者 [1].xlsx", sheet_name="a, b", index=False)
    path = "data.path=~/患者 [1].xlsx/a, b"
    assert main(["train", path, "out=~/run", *QUICK]) == 0
    assert main(["predict", "run=~/run", path, "out=~/患者 [1].xlsx", "overwrite=true"]) == 2
    assert main(["predict", "run=~/run", path, "out=~/p.csv"]) == 0
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), ldr.load("run").predict(FRAME))


def test_users_text_drives_neither_the_terminal_nor_tensorboard_nor_a_file_name(capsys):
    sly = "../\x1b[2J[red]<img src=x>![a](b)"
    frame = FRAME.rename(columns={"x1": sly}).replace("t0", sly)
    frame.to_csv(path := "\x1b[2J.csv", index=False)
    assert main(["train", f"data.path={path}", f"data.features=['{sly}']", "out=run", *QUICK]) == 0
    assert main(["adapt", "run=run", f"data.path={path}", "out=next"]) == 0
    assert main(["train", f"data.path={path}", "data.label=absent"]) == 2
    printed = capsys.readouterr()
    assert "\x1b" not in printed.out + printed.err
    assert "[red]<img" in printed.out and "[red]<img" in printed.err
    assert not [found for found in Path().rglob("*") if "red" in found.name]
    # Only the text plugin renders Markdown.
    events = EventAccumulator("run/tensorboard").Reload()
    assert events.Tags()["tensors"] == ["custom_scalars__config__"] and "<img" not in str(
        events.Tags()
    )


def test_train_says_how_it_understood_the_columns(capsys):
    frame = table().assign(PatientID=range(240), day="2024-01-01")
    frame.loc[0, "label"], frame.loc[1, "day"] = None, "2024-03-01"
    frame.to_csv("columns.csv", index=False)
    assert main(["train", "data.path=columns.csv", "trainer.max_steps=2"]) == 0
    printed = capsys.readouterr().out
    kinds = ("2 numeric: 'x1', 'x2'", "1 dated: 'day'", "1 categorical: 'colour'")
    for said in (*kinds, "left out as an identifier: 'PatientID'", "skipped 1 with no label"):
        assert said in printed
