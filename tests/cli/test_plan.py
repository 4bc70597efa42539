import json
import shutil
from pathlib import Path

import pytest
from matplotlib.image import imread

from ldr.cli import main
from ldr.errors import LDRError
from ldr.training import plain
from tests.support import table

BRIEF = ["trainer.max_steps=30", "model.hidden=4", "model.features=2", "hyperposterior.draws=4"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    table(tasks=10, rows=24).to_csv(home / "tasks.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        words = ["data.path=tasks.csv", "data.holdout_tasks=[t9]", "out=run", *BRIEF]
        assert main(["train", *words]) == 0
    return home


def test_a_plan_finds_the_runs_rows_from_another_folder_and_follows_the_prices(home, capsys):
    def planned(*words):
        assert main(["plan", f"run={home}/run", "out=plan", *words]) == 0
        return json.loads(Path("plan/plan.json").read_text())

    cheap_tasks, cheap_rows = planned("cost.task=1", "cost.row=500", "cost.budget=9"), planned()
    assert cheap_tasks["purchase"]["more_tasks"] == 9 and cheap_tasks["purchase"]["more_rows"] == 0
    assert cheap_rows["purchase"]["more_rows"] > 0 and "more rows" in capsys.readouterr().out
    assert cheap_rows["changes"] == cheap_tasks["changes"] and imread("plan/plan.png").std() > 0
    assert 0 < cheap_rows["a"]["value"] < 8


def test_a_plan_names_what_it_lacks(home, capsys):
    shutil.copytree(home / "run", "moved")
    table().assign(task="other").to_csv("other.csv", index=False)
    for words, said in [
        ([], "not found from here. Give data.path"),
        (["data.path=other.csv"], "no training rows of this run's tasks"),
        (["cost.row=0"], "cost.row must be above zero"),
    ]:
        assert main(["plan", "run=moved", *words]) == 2 and said in capsys.readouterr().err


def test_a_plan_says_when_the_data_is_too_thin(capsys):
    assert main(["train", "data.tasks=2", "out=run", *BRIEF]) == 0
    assert main(["plan", "run=run", "out=plan"]) == 0
    assert "too thin" in capsys.readouterr().out
    assert json.loads(Path("plan/plan.json").read_text())["too_thin"]


def test_refits_check_the_plan_of_an_adapted_run_as_it_was_trained(monkeypatch, capsys):
    def planned(*words):
        assert main(["plan", "run=next", "out=plan", *words]) == 0
        said = " ".join(capsys.readouterr().out.split())
        plan = json.loads(Path("plan/plan.json").read_text())
        assert plan["check"]["record"] in said
        return plan, said

    def watched(module, data, trainer, progress):
        seen.append((trainer.max_steps, data.batch_rows, len(data.dataset.train.labels)))
        return fit(module, data, trainer, progress)

    def failing(*_):
        raise LDRError("Training diverged.")

    table(8, 32).to_csv("old.csv", index=False)
    table(16, 16, seed=1).to_csv("new.csv", index=False)
    words = ["data.path=old.csv", "data.batch_rows=256", *BRIEF, "trainer.max_steps=4"]
    assert main(["train", *words, "out=run"]) == 0
    assert main(["adapt", "run=run", "data.path=new.csv", "out=next"]) == 0
    fit, seen = plain.fit, []
    monkeypatch.setattr(plain, "fit", watched)
    monkeypatch.setattr("ldr.planning.forecast._TASKS", 4)
    monkeypatch.setattr("ldr.planning.figure.Figure.savefig", lambda _, path, **__: path.touch())

    checked, said = planned()
    assert seen[0] == (4, 256, 288) and len(seen) == 4 and checked["check"]["rows_aside"] == 96
    assert "predicted {predicted:+.4f}, measured".format(**checked["check"]["rows"]) in said
    quick, said = planned("refits=false")
    assert len(seen) == 4 and "unchecked, because refits is false" in said
    assert quick["changes"] != checked["changes"] and quick["b"] == checked["b"]
    monkeypatch.setattr(plain, "fit", failing)
    failed, said = planned()
    assert failed["changes"] == quick["changes"] and "a refit failed (Training diverged)" in said
