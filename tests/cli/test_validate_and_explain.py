import base64
import json
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ldr
from ldr.cli import main
from tests.browser import Page, browse
from tests.support import table

SCRIPT, IMAGE, MATHS = "<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "=$\\x{$\x1b"
FRAME = (
    table(tasks=6)
    .drop(columns="split")
    .replace({"task": {"t0": SCRIPT, "t1": MATHS}, "colour": {"red": IMAGE, "blue": MATHS}})
    .rename(columns={"label": "<b>died</b>", "x1": "=1+1", "x2": SCRIPT})
)
BRIEF = ["trainer.max_steps=30", "model.hidden=4", "model.features=2", "hyperposterior.chains=1"]
COLUMNS = ["data.label=<b>died</b>"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    FRAME.to_csv(home / "rows.csv", index=False)
    words = [f"data.path={home}/rows.csv", *COLUMNS, *BRIEF]
    assert main(["train", *words, "data.holdout_rows=0.25", f"out={home}/run"]) == 0
    assert main(["explain", f"run={home}/run", "row=21", f"out={home}/why"]) == 0
    assert main(["validate", *words, "folds=2", f"out={home}/folds"]) == 0
    return home


def read(path):
    return json.loads(Path(path).read_text())


def test_evaluate_finds_the_rows_that_training_held_out(home):
    assert main(["evaluate", f"run={home}/run", f"data.path={home}/rows.csv", "out=scores"]) == 0
    trained, scored = read(home / "run/metrics.json"), read("scores/metrics.json")
    assert (scored["rows"], scored["in_sample"], scored["caveat"]) == (30, False, None)
    assert scored["log_loss"] == pytest.approx(trained["log_loss"]) and len(scored["methods"]) > 1


def test_training_rows_are_never_passed_off_as_test_rows(home, capsys):
    FRAME[::-1].to_csv("other.csv", index=False)
    words = [f"run={home}/run", "data.path=other.csv", "baselines=false", "out=scores"]
    assert main(["evaluate", *words]) == 0 and read("scores/metrics.json")["in_sample"]
    assert "every row is scored" in capsys.readouterr().err
    again = ["train", f"data.path={home}/rows.csv", f"init={home}/run", "trainer.max_steps=2"]
    assert main([*again, "data.holdout_rows=0.25"]) == 0
    assert main([*again, "data.holdout_rows=0.5"]) == 2
    assert "cannot test it" in capsys.readouterr().err


def test_a_run_that_is_cut_short_says_so_everywhere_and_names_the_next_step(home, capsys):
    assert main(["train", f"data.path={home}/rows.csv", *COLUMNS, *BRIEF, "out=run"]) == 0
    said, check = capsys.readouterr(), read("run/metrics.json")["convergence"]
    assert "ldr validate" in said.out and "data.holdout_rows" in said.out
    assert not check["converged"] and "Converged NO" in said.out and "trainer.max_steps" in said.err
    assert "30 steps may be too few" in said.out
    logged = EventAccumulator("run/tensorboard").Reload().Scalars("convergence/r_hat")
    assert logged[-1].value == pytest.approx(check["r_hat"])
    for report in ("why", "folds"):
        assert "has not converged" in (home / report / "report.html").read_text()


def test_the_files_of_validate_agree(home):
    metrics, rows = read(home / "folds/metrics.json"), pd.read_csv(home / "folds/predictions.csv")
    assert [*rows["task"]] == [*FRAME["task"]]
    assert metrics["log_loss"] == pytest.approx(rows["log_loss"].mean())
    by_fold = rows.groupby("fold")["log_loss"].mean().tolist()
    assert [fold["log_loss"] for fold in metrics["folds"]] == pytest.approx(by_fold)
    assert metrics["verdict"] in Page((home / "folds/report.html").read_text()).text


def test_the_files_of_explain_are_the_librarys_tables_with_no_formulas(home):
    found = ldr.load(home / "run").explain(FRAME)
    features, tasks = (pd.read_csv(home / f"why/{name}.csv") for name in ("features", "tasks"))
    assert [*features][:6] == [
        "feature",
        "importance",
        "effect",
        "lower",
        "upper",
        "between_task_sd",
    ]
    assert [*tasks][:7] == ["task", "effect", "lower", "upper", "rank", "rank_lower", "rank_upper"]
    assert [*features["effect"]] == pytest.approx([*found.features["effect"]])
    assert [*tasks["effect"]] == pytest.approx([*found.tasks["effect"]])
    assert "'=1+1" in [*features["feature"]] and f"'{MATHS}" in [*tasks["task"]]
    parts = pd.read_csv(home / "why/contributions.csv")
    assert [*parts["effect"]] == pytest.approx([*found.contributions(20)["effect"]])


@pytest.mark.parametrize("report", ["why", "folds"])
def test_a_browser_shows_names_as_text(home, report):
    page = Page(browse(home / report / "report.html", "--dump-dom", "--window-size=390,800"))
    assert SCRIPT in page.text and "<b>died</b>" in page.text and "\x1b" not in page.text
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.elements}
    images = [attributes["src"] for tag, attributes in page.elements if tag == "img"]
    drawings = [ElementTree.fromstring(base64.b64decode(x.partition(",")[2])) for x in images]
    texts = [text for drawing in drawings for text in drawing.itertext()]
    assert "=$\\x{$\\x1b" in texts and not any(
        "script" in x.tag for d in drawings for x in d.iter()
    )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["explain", "run=HOME/run", "row=500"], "has no row 500"),
        (["explain", "run=HOME/run", "out=HOME/folds"], "this command did not write it"),
        (["validate", "data.path=HOME/rows.csv", "out=HOME/run"], "this command did not write it"),
        (["explain", "run=HOME/run", "task=typo"], "has no task 'typo'"),
        (["validate"], "Give data.path"),
        (["validate", "data.path=HOME/rows.csv", "logger=csv"], "logger"),
        (["validate", "data.path=HOME/rows.csv", "init=HOME/run"], "no setting init"),
        (["evaluate", "run=HOME/run", "data.path=HOME/rows.csv", "data.time=x"], "no column 'x'"),
    ],
)
def test_mistakes_are_named(home, words, said, capsys):
    assert main([word.replace("HOME", str(home)) for word in words]) == 2
    assert said in capsys.readouterr().err
