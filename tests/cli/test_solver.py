"""The `solver` setting, from the command line and from Python."""

import numpy as np
import pandas as pd
import pytest

import ldr
from ldr.cli import main
from ldr.inference.kernels import cpu
from tests.support import fitted, python, table

FRAME = table(30, 100)
TRAIN = [
    "train",
    "data.path=rows.csv",
    "trainer.max_steps=50",
    "trainer.accelerator=cpu",
    "out=run",
]
USES = [
    ["predict", "run=run", "data.path=rows.csv", "out=p.csv"],
    ["adapt", "run=run", "data.path=new.csv", "out=adapted"],
]


@pytest.fixture(autouse=True)
def _files(_own_folder_and_seed):
    FRAME.to_csv("rows.csv", index=False)
    table(3, 10, seed=1).to_csv("new.csv", index=False)


def test_the_commands_say_that_the_kernels_ran(capsys):
    for words in (TRAIN, *USES):
        assert main(words) == 0
        assert "Solver    compiled CPU kernels" in capsys.readouterr().out
    reference = ldr.load("run", solver="torch").predict(FRAME)
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), reference, check_dtype=False, atol=1e-7)
    assert main([*TRAIN, "resume=true", "solver=torch"]) == 0


def test_with_torch_no_kernel_is_touched(capsys, monkeypatch):
    for name in cpu.__all__:
        monkeypatch.setattr(cpu, name, None)
    for words in (TRAIN, *USES):
        assert main([*words, "solver=torch"]) == 0
        assert "Solver    torch" in capsys.readouterr().out
    estimator = ldr.LDRClassifier("task", solver="torch", max_steps=3, accelerator="cpu")
    x = FRAME[["task", "x1"]]
    assert estimator.fit(x, FRAME["label"]).predict(x).shape == (len(x),)


def test_a_few_predictions_do_not_wait_for_numba(tmp_path):
    fitted().save("run")
    words = [
        "predict",
        f"run={tmp_path}/run",
        f"data.path={tmp_path}/new.csv",
        f"out={tmp_path}/p.csv",
    ]
    printed = python(
        "-c", f"import sys, ldr.cli; ldr.cli.main({words}); print('numba' in sys.modules)"
    )
    assert printed.endswith("Solver    torch\nFalse\n")


def test_an_unknown_solver_is_refused(capsys):
    assert main([*TRAIN, "solver=fast"]) == 2
    assert "solver must be one of auto, torch" in capsys.readouterr().err
    fitted().save("run")
    with pytest.raises(ldr.LDRError, match="solver must be one of"):
        ldr.load("run", solver="fast")


@pytest.mark.parametrize("sharing", ["hard", "soft", "none"])
@pytest.mark.parametrize("numeric", [False, True])
def test_both_solvers_train_the_same_model(numeric, sharing):
    frame = table(numeric=numeric)
    ours, theirs = (fitted(numeric, sharing=sharing, solver=x) for x in ("auto", "torch"))
    np.testing.assert_allclose(ours.tasks["evidence"], theirs.tasks["evidence"], atol=0.01)
    pd.testing.assert_frame_equal(ours.predict(frame), theirs.predict(frame), atol=1e-3, rtol=1e-3)


def test_where_numba_is_switched_off_torch_runs(capsys, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    for words in (TRAIN, *USES):
        assert main(words) == 0 and "Solver    torch" in capsys.readouterr().out
