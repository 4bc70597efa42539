"""Signals, kills, full disks and rival runs, in real subprocesses."""

import os
import pickle
import resource
import shutil
import signal
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch

import ldr
from ldr.cli import main
from ldr.fitted import final_pass
from ldr.likelihoods.bernoulli import Bernoulli
from tests.processes import Child, signalled
from tests.support import table

FRAME = table(6, 12)
TRAIN = [
    *("train", "data.path=rows.csv", "out=run", "data.batch_rows=20", "posterior=laplace"),
    *("hyperposterior.chains=2", "hyperposterior.draws=8", "trainer.accelerator=cpu"),
    *("trainer.max_steps=70", "trainer.checkpoint_seconds=0"),
]
RESUME = [*TRAIN, "resume=true"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A `whole` run, and a `run` that SIGTERM stopped."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("runs"))
        FRAME.to_csv("rows.csv", index=False)
        assert main([*RESUME, "out=whole"]) == 0  # with nothing to resume, it begins
        status, printed = Child(signalled, TRAIN, 57, signal.SIGTERM).ended()
    assert status == 143 and "Step 57 of 70 is saved" in printed and "resume=true" in printed
    return folder


@pytest.fixture(autouse=True)
def _copied(runs, _own_folder_and_seed):
    shutil.copytree(runs, ".", dirs_exist_ok=True)


def saved_step():
    return torch.load("run/last.ckpt", weights_only=True)["global_step"]


def same_as_whole():
    """The manifest has the checksum of every tensor."""
    return Path("run/model/model.json").read_text() == Path("whole/model/model.json").read_text()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_after_sigterm_a_run_ends_with_the_same_model_and_may_be_resumed_again():
    assert saved_step() == 57 and not Path("run/model").exists()
    Path("rows.csv").rename("moved.csv")
    for _ in range(2):
        assert main([*RESUME, "data.path=moved.csv"]) == 0 and same_as_whole()


@pytest.mark.parametrize(
    ("number", "step", "status", "saved"),
    [(signal.SIGINT, 5, 130, 5), (signal.SIGKILL, 63, -9, 62), (signal.SIGKILL, 1, -9, None)],
    ids=["ctrl-c", "kill", "kill before a checkpoint"],
)
def test_other_ends_lose_at_most_one_interval(number, step, status, saved):
    shutil.rmtree("run")
    found, printed = Child(signalled, TRAIN, step, number).ended()
    assert found == status and "Traceback" not in printed
    assert saved_step() == saved if saved else not Path("run/last.ckpt").exists()
    Path(draft := f"run/.last.ckpt.{'0' * 32}.tmp").write_text("half a checkpoint")
    assert main(RESUME) == 0 and same_as_whole() and not Path(draft).exists()


def stopped_in_the_final_pass():
    final_pass.pack = lambda *_: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(60)
    return main(RESUME)


def test_a_signal_during_the_final_pass_loses_no_step():
    assert Child(stopped_in_the_final_pass).ended()[0] == 143 and saved_step() == 70
    assert main(RESUME) == 0 and same_as_whole()


def test_a_run_that_replaces_its_own_init_can_be_resumed_from_no_other(capsys):
    words = [*TRAIN, "out=whole", "init=whole", "overwrite=true", "trainer.max_steps=8"]
    assert main([*words, "out=expected"]) == 0
    assert Child(signalled, words, 4, signal.SIGTERM).ended()[0] == 143
    assert main(["predict", "run=whole", "data.path=rows.csv"]) == 2
    assert main([*words, "resume=true", "init=expected"]) == 2
    printed = capsys.readouterr().err
    assert "previous-run" in printed and "init is not the model" in printed
    Path("whole/previous-run/mine.txt").touch()
    assert main([*words, "resume=true"]) == 0
    assert ldr.load("whole").predict(FRAME).equals(ldr.load("expected").predict(FRAME))
    assert [path.name for path in Path("whole/previous-run").iterdir()] == ["mine.txt"]


def test_a_run_keeps_the_length_that_was_the_default_when_it_began(monkeypatch, capsys):
    words = [word for word in RESUME if "max_steps" not in word]
    assert main(words) == 2 and "trainer.max_steps is 1300, and was 70" in capsys.readouterr().err
    monkeypatch.setattr(Bernoulli, "training_steps", 70)
    assert main([*words, "trainer.max_steps=80"]) == 2
    assert main(words) == 0 and same_as_whole()


def test_a_sweep_is_resumed_from_its_own_folder():
    _, printed = Child(signalled, [*TRAIN, "-m", "seed=0,1", "out=a b"], 2, signal.SIGINT).ended()
    assert "with 'out=a b' resume=true" in printed


def without_privileges():
    assert main([*TRAIN, "out=open", "trainer.max_steps=1"]) == 0  # imports, while they can be read
    Path("closed").mkdir(0o555)
    Path().chmod(0o755)
    if os.geteuid() == 0:
        os.seteuid(65534)
    return main([*TRAIN, "out=closed/run"])


def test_an_unwritable_out_is_found_before_training():
    status, printed = Child(without_privileges).ended()
    assert status == 2 and "Permission denied" in printed and printed.count("Trained") == 1, printed


def swapped(frame, one, other):
    return frame.rename({one: other, other: one}).sort_index()


@pytest.mark.parametrize(
    ("frame", "words", "message"),
    [
        (FRAME, ["seed=1"], "seed is 1, and was 0"),
        (FRAME, ["posterior=map"], "posterior is map, and was laplace"),
        (FRAME, ["trainer.max_steps=80"], "trainer.max_steps is 80, and was 70"),
        (FRAME.drop(columns="x2"), [], "features 'x2'"),
        (FRAME[1:], [], "53 training rows, and there were 54"),
        (FRAME[12:], [], "5 tasks, and there were 6"),
        (FRAME.replace("t1", "other"), [], "ids"),
        (FRAME.assign(x1=FRAME["x1"] + 1), [], "coding of the columns"),
        (
            FRAME.assign(label=FRAME["label"] ^ (FRAME.index == 13) * 1),
            [],
            "rows of 't1' have changed",
        ),
        (swapped(FRAME, 0, 1), [], "training rows"),
        (FRAME, ["out="], "needs the out"),
    ],
    ids=range(11),
)
def test_resuming_on_other_data_or_settings_is_refused_by_name(frame, words, message, capsys):
    frame.to_csv("rows.csv", index=False)
    before = contents("run")
    assert main(RESUME + words) == 2
    assert message in capsys.readouterr().err and contents("run") == before


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


def test_a_damaged_checkpoint_is_refused_and_none_is_executed(capsys):
    whole = Path("run/last.ckpt").read_bytes()
    saved = torch.load("run/last.ckpt", weights_only=True)
    at = whole.index(saved["state_dict"]["position"].numpy().tobytes())
    torch.save(saved | {"trap": Trap()}, "trap.ckpt")
    assert zipfile.ZipFile("trap.ckpt").testzip() is None
    altered = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    for content in (whole[:-100], altered, Path("trap.ckpt").read_bytes()):
        Path("run/last.ckpt").write_bytes(content)
        assert main(RESUME) == 2 and "last.ckpt is damaged" in capsys.readouterr().err
    with pytest.raises(pickle.UnpicklingError):
        ldr.LDRModule.load_from_checkpoint("trap.ckpt")
    assert not Path("executed").exists()


def on_a_full_disk(words):
    sys.dont_write_bytecode = True  # Python would cache cut-off modules for every later test
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    return main(words)


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        (RESUME, "run/last.ckpt"),
        (["predict", "run=whole", "data.path=rows.csv", "out=p.csv"], "p.csv"),
        (["adapt", "run=whole", "data.path=new.csv", "out=whole", "overwrite=true"], "whole/model"),
    ],
    ids=["checkpoint", "predictions", "model"],
)
def test_a_full_disk_is_explained_and_leaves_the_previous_file_whole(words, kept):
    table(8, 12, seed=1).to_csv("new.csv", index=False)
    assert main(["predict", "run=whole", "data.path=rows.csv", "out=p.csv"]) == 0
    before = {path: data for path, data in contents(".").items() if path.is_relative_to(kept)}
    status, printed = Child(on_a_full_disk, words).ended()
    assert status == 2 and f"Cannot write {kept}: File too large" in printed
    assert before.items() <= contents(".").items() and not list(Path().rglob("*.tmp"))


def wait_for(name):
    deadline = time.monotonic() + 120
    while not Path(name).exists() and time.monotonic() < deadline:
        time.sleep(0.02)


def held_up_in_the_final_pass():
    pack = final_pass.pack
    final_pass.pack = lambda *heads: Path("waiting").touch() or wait_for("go") or pack(*heads)
    return main(RESUME)


def test_two_runs_cannot_share_a_folder(capsys):
    first = Child(held_up_in_the_final_pass)
    wait_for("waiting")
    statuses = [main([*TRAIN, word]) for word in ("resume=true", "overwrite=true")]
    Path("go").touch()
    assert statuses == [2, 2] and capsys.readouterr().err.count("Another run is using run") == 2
    assert first.ended()[0] == 0 and same_as_whole()
