"""No update of a run is lost: to a rival, a kill, a resumed job, or a lack of memory."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import ldr
from ldr.cli import inputs, main
from ldr.cli.settings import COMMANDS
from ldr.training.checkpoint import read_record
from tests.fitted.test_snapshot import in_use, on_linux
from tests.processes import CHANGES, Child, Stepped, signalled
from tests.support import table

FRAME = table(8, 24)
TRAIN = [
    *("train", "data.path=rows.csv", "out=run", "trainer.max_steps=6", "model.hidden=4"),
    *("model.features=2", "hyperposterior.draws=4", "hyperposterior.chains=1", "posterior=laplace"),
    "trainer.accelerator=cpu",
]
RESUME = [*TRAIN, "resume=true"]


def adapting(name, run="run"):
    words = [f"run={run}", f"out={run}", f"data.path={name}.csv", "overwrite=true", "solver=torch"]
    return ["adapt", *words]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("home"))
        FRAME.to_csv("rows.csv", index=False)
        for seed, name in enumerate("ab", 1):
            table(1, 10, seed=seed).assign(task=name, split="train").to_csv(
                f"{name}.csv", index=False
            )
        assert main(TRAIN) == 0
    return folder


@pytest.fixture(autouse=True)
def _copied(home, _own_folder_and_seed):
    shutil.copytree(home, ".", dirs_exist_ok=True)


def added(run="run"):
    return ldr.load(run).tasks["rows"][8:].to_dict()


def contents(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_append_counts_a_file_each_time(capsys):
    assert main(adapting("a")) == main(adapting("a")) == 0 and added() == {"a": 10}
    assert "mode=append" in capsys.readouterr().err
    assert main([*adapting("a"), "mode=append"]) == 0 and added() == {"a": 20}


@pytest.mark.parametrize(
    "first", [adapting("a"), [*TRAIN, "init=run", "overwrite=true"]], ids=["adapt", "train"]
)
def test_a_run_is_locked_from_when_it_is_read_until_it_is_written(first, capsys):
    holder = Stepped(["open"], main, first).until("weights.safetensors")
    assert main(adapting("b")) == 2 and "Another run is using run" in capsys.readouterr().err
    with pytest.raises(ldr.LDRError, match="Another run is using run"):
        ldr.load("run").adapt("b.csv").save("run")
    status, printed = holder.ended()
    assert status == 0, printed
    assert main(adapting("b")) == 0 and list(added()) == ["a", "b"][first[0] == "train" :]


def test_at_each_step_of_an_adapt_in_place_the_run_can_be_used_and_a_retry_would_land():
    found = []
    for number, _ in enumerate(adapter := Stepped(["os.rename"], main, adapting("a"))):
        found.append(added())
        left = shutil.copytree("run", f"left-{number}")
        assert main(adapting("a", left)) == 0 and added(left) == {"a": 10}
        assert not list(Path(left).glob(".*"))
    assert adapter.ended()[0] == 0 and found[0] == {} and found[-1] == {"a": 10}


def test_a_kill_while_the_run_has_no_model_folder_loses_nothing():
    assert main(adapting("a")) == 0
    adapter = Stepped(CHANGES, main, adapting("b"))
    assert any(not Path("run/model").exists() for _ in adapter)
    adapter.kill()
    assert main(["predict", "run=run", "data.path=a.csv", "out=p.csv"]) == 0
    assert main(["train", "init=run", "data.path=a.csv", "trainer.max_steps=1", "out=next"]) == 0
    assert ldr.load("next").settings["posterior"] == "laplace"
    assert main(RESUME) == 0 and added() == {"a": 10}
    assert main(adapting("b")) == 0 and added() == {"a": 10, "b": 10}


def test_a_run_that_was_set_aside_for_nothing_is_used(capsys):
    assert main(adapting("a")) == 0
    assert Child(signalled, [*TRAIN, "overwrite=true"], 1, signal.SIGKILL).ended()[0] == -9
    assert main(["predict", "run=run", "data.path=a.csv", "out=p.csv"]) == 0
    assert "run/previous-run is used" in capsys.readouterr().err
    assert main(adapting("b")) == 0 and added() == {"a": 10, "b": 10}
    assert not Path("run/previous-run").exists()


@pytest.mark.parametrize("words", [[], ["overwrite=true"]], ids=str)
@pytest.mark.parametrize("by_command", [False, True])
def test_resuming_a_finished_run_keeps_later_work(by_command, words, capsys):
    if by_command:
        assert main(adapting("a")) == 0
    else:
        ldr.load("run").adapt("a.csv").save("run")
    before = contents()
    assert main(RESUME + words) == 0 and "left as it is" in capsys.readouterr().out
    assert contents() == before and added() == {"a": 10}


def test_resuming_a_run_that_stopped_while_scoring_keeps_later_work():
    Path("run/metrics.json").unlink()
    ldr.load("run").adapt("a.csv").save("run")
    assert main(RESUME) == 0 and added() == {"a": 10} and Path("run/metrics.json").exists()


def test_resuming_is_refused_where_a_model_was_saved_into_an_unfinished_run(capsys):
    model = ldr.load("run").adapt("a.csv")
    assert Child(signalled, [*TRAIN, "out=other"], 2, signal.SIGTERM).ended()[0] == 143
    model.save("other")
    assert main([*RESUME, "out=other"]) == 2 and "would be lost" in capsys.readouterr().err
    assert added("other") == {"a": 10}


@on_linux
def test_a_checkpoint_that_is_resumed_from_is_not_left_mapped():
    step, record = read_record(Path("run/last.ckpt"))
    assert (step, len(record["digests"])) == (6, 8) and not in_use("run")


def planned(run, *words):
    assert main(["plan", f"run={run}", "out=plan", *words]) == 0
    return json.loads(Path("plan/plan.json").read_text())["b"]["value"]


def test_the_plan_of_an_adapted_run_has_all_its_tables(capsys):
    expected = pytest.approx(planned("run"), rel=0.08)
    assert main([*adapting("a"), "out=next"]) == main(adapting("b", "next")) == 0
    Path("a.csv").unlink()
    Path("run").rename("gone")
    assert planned("next") == expected and "Warning" not in capsys.readouterr().err
    assert planned("next", "data.path=b.csv") != expected
    assert "only 6% of the run's 164 rows" in capsys.readouterr().err
    Path("rows.csv").unlink()
    assert main(["plan", "run=next"]) == 2 and "rows.csv, which is not" in capsys.readouterr().err


@pytest.mark.parametrize("listed", [True, False], ids=["today's", "the first release's"])
def test_a_plan_pools_the_tables_of_many_added_rows(listed, monkeypatch):
    def seen(model, tasks, *_):
        raise ldr.LDRError(str(lengths.extend(tasks.lengths == model.tasks["rows"])))

    table(30, 8, seed=3).rename(columns={"label": "y"}).to_csv("many.csv", index=False)
    assert main([*adapting("many"), "data.label=y", "out=next"]) == 0
    if not listed:
        Path("next/learned-from.json").unlink()
    lengths = []
    monkeypatch.setattr("ldr.cli.plan.forecast", seen)
    assert main(["plan", "run=next"]) == 2 and lengths == [True] * 30


def with_little_memory():
    assert main([*adapting("a"), "out=warm"]) == 0  # so that all the code has been loaded
    read = inputs.table

    def capped(*arguments):
        found = read(*arguments)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, used + 2**24))
        return found

    inputs.table = capped
    return main(adapting("many"))


@on_linux
def test_adapting_to_many_tasks_under_a_memory_cap_names_the_remedy():
    # Their heads must far exceed the memory that the process has freed and can use again.
    table(300_000, 1).to_csv("many.csv", index=False)
    before = contents()
    status, printed = Child(with_little_memory).ended()
    assert status == 2 and "ran out of memory" in printed and "fewer tasks" in printed, printed
    assert "Traceback" not in printed and contents() == before


@pytest.mark.parametrize("allocate", [torch.empty, np.empty], ids=["torch", "numpy"])
@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_explains_a_lack_of_memory(command, allocate, monkeypatch, capsys):
    monkeypatch.setattr(f"ldr.cli.{command}.run", lambda _, **__: allocate(2**55))
    words = ["run=run"] * ("run" in COMMANDS[command].__dataclass_fields__)
    words += ["data.path=rows.csv"] * (command not in ("bounds", "curves", "export"))
    assert main([command, *words]) == 2
    assert "ran out of memory" in (said := capsys.readouterr().err) and "more memory" in said


def test_a_reader_that_runs_out_of_memory_gets_the_remedy_too(monkeypatch, capsys):
    def reading(*_):
        raise ldr.LDRError("Cannot read a.csv: realloc failed") from MemoryError()

    monkeypatch.setattr(inputs, "table", reading)
    assert main(["adapt", "run=run", "data.path=a.csv"]) == 2 and not Path("runs").exists()
    assert "realloc failed. The machine ran out of memory" in capsys.readouterr().err


def test_another_projects_slurm_checkpoint_is_ignored(monkeypatch):
    torch.save({"state_dict": {}}, "hpc_ckpt_1.ckpt")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_JOB_NAME", "job")
    assert main([*TRAIN, "out=again"]) == 0
    assert ldr.load("again").predict(FRAME).equals(ldr.load("run").predict(FRAME))
