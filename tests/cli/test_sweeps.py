"""Hydra's folders, sweepers and launchers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hydra.experimental.callback import Callback

import ldr
from ldr.cli import main
from tests.support import log_loss, table

FRAME = table(6, 16)
FRAME.loc[FRAME.index % 4 == 2, "split"] = "val"
TRAIN = ["train", "data.path=größe (1).csv", "trainer.max_steps=4", "trainer.accelerator=cpu"]
TRAIN += ["model.hidden=2", "logger=none"]
OPTUNA = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.sampler.seed=0"]
OPTUNA += ["hyperposterior.learning_rate=tag(log,interval(0.01,0.5))", "out=sweep"]


@pytest.fixture(autouse=True)
def _rows(_own_folder_and_seed):
    FRAME.to_csv("größe (1).csv", index=False)


def settings(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def runs():
    return sorted(path.parent.as_posix() for path in Path().rglob("metrics.json"))


def command(*words):
    """A process of its own, whose launcher's workers end with it."""
    ended = subprocess.run([sys.executable, "-m", "ldr", *words], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("seed=3 out=runs/s${seed}", ["runs/s3"]),
        ("seed=3 hydra.run.dir=ü/${seed}", ["ü/3"]),
        ("-m seed=1,2 out=s${seed}", ["s1/0", "s2/1"]),
        ("-m seed=1,2 hydra.sweep.dir=all hydra.sweep.subdir=s${seed}", ["all/s1", "all/s2"]),
    ],
)
def test_folders_are_named_after_settings(words, expected):
    assert main([*TRAIN, *words.split()]) == 0
    assert runs() == expected == [settings(run)["out"] for run in expected]
    assert set(names()) == {"größe (1).csv", *(run.split("/")[0] for run in expected)}
    assert names(expected[0]) == ["config.yaml", "last.ckpt", "metrics.json", "model"]


@pytest.mark.parametrize("words", [[], ["out=runs/${now:%H%M%S%f}"]])
def test_the_jobs_of_a_sweep_share_a_new_folder(words):
    assert main([*TRAIN, "-m", "seed=1,2", *words]) == 0
    (folder,) = Path("runs").iterdir()
    assert names(folder) == ["0", "1", "multirun.yaml"]


def test_each_job_goes_on_from_its_own_init_and_other_commands_sweep_too():
    assert main([*TRAIN, "-m", "seed=0,1", "posterior=map", "out=first"]) == 0
    assert main([*TRAIN, "-m", "seed=0,1", "init=first/${seed}", "out=second"]) == 0
    found = [(x["init"], x["posterior"]["name"]) for x in map(settings, ("second/0", "second/1"))]
    assert found == [("first/0", "map"), ("first/1", "map")]
    assert main(["predict", "-m", "run=first/0,second/1", TRAIN[1], "out=p"]) == 0
    assert len({Path(f"p/{number}/predictions.csv").read_text() for number in range(2)}) == 2


def test_a_mistake_in_any_job_is_found_before_the_first_trains(capsys):
    assert main([*TRAIN, "-m", "model.features=2,many"]) == 2
    assert "model.features: Value 'many'" in capsys.readouterr().err and not runs()


def test_a_sweep_replaces_no_other_and_goes_on_after_a_failed_job(capsys):
    assert main([*TRAIN, "-m", "data.label=absent,label", "out=sweep"]) == 2
    printed = capsys.readouterr()
    assert "no column 'absent'" in printed.out and "no column 'absent'" in printed.err
    assert runs() == ["sweep/1"]
    assert main([*TRAIN, "-m", "seed=0,1", "out=sweep", "overwrite=true"]) == 0
    before = Path("sweep/multirun.yaml").read_text()
    assert main([*TRAIN, "-m", "seed=2,3,4", "out=sweep"]) == 2
    assert "already holds a run" in capsys.readouterr().err and len(runs()) == 2
    assert Path("sweep/multirun.yaml").read_text() == before


class Witness(Callback):
    def on_job_end(self, config, job_return, **_):
        folder = Path(config.hydra.runtime.output_dir)
        (folder / "returned").write_text(str(job_return.return_value))


def test_a_hydra_block_takes_effect_and_train_returns_the_validation_loss():
    block = {
        "run": {"dir": "runs/${posterior.name}"},
        "output_subdir": ".hydra",
        "callbacks": {"witness": {"_target_": f"{__name__}.Witness"}},
    }
    Path("mine.yaml").write_text(yaml.safe_dump({"hydra": block}))
    assert main([*TRAIN, "--config", "mine.yaml"]) == 0
    run = Path("runs/variational")
    validation = FRAME[FRAME["split"] == "val"].assign(split="test")
    assert float((run / "returned").read_text()) == pytest.approx(
        log_loss(ldr.load(run), validation)
    )
    assert (run / ".hydra/overrides.yaml").exists()


def test_optuna_minimises_the_validation_loss_and_a_seeded_search_resumes(capsys):
    for words in ([], ["resume=true"]):
        assert (
            main([*TRAIN, *OPTUNA, "data.features=[x1,x2],[x2]", "posterior=glob(*a*p*)", *words])
            == 0
        )
        losses = {run: json.loads(Path(run, "metrics.json").read_text())["val"] for run in runs()}
        best = min(losses, key=lambda run: losses[run]["log_loss"])
        found = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
        assert runs() == ["sweep/0", "sweep/1", "sweep/2"]
        assert found["best_value"] == losses[best]["log_loss"]
        rate = found["best_params"]["hyperposterior.learning_rate"]
        assert rate == settings(best)["hyperposterior"]["learning_rate"]
        printed = capsys.readouterr().out
        assert "Best parameters" in printed and printed.count("left as it is") == 3 * len(words)


@pytest.mark.parametrize("frame", [table(6, 8), table(6, 8).drop(columns="split")])
def test_only_a_grid_may_sweep_without_validation_rows(frame, capsys):
    frame.to_csv("größe (1).csv", index=False)
    assert main([*TRAIN, *OPTUNA]) == 2
    assert "split column says val" in capsys.readouterr().err and not runs()
    assert main([*TRAIN, "-m", "seed=0,1", "out=sweep"]) == 0 and len(runs()) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*TRAIN, *OPTUNA, "hydra.sweeper.direction=maximize"], "direction=minimize"),
        (["bounds", "-m", "hydra/sweeper=optuna", "seed=0,1"], "Only `ldr train`"),
    ],
)
def test_a_search_that_cannot_find_the_best_is_refused(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err and len(names()) == 1


def test_joblib_trains_in_other_processes_what_one_run_would():
    Path("mine.yaml").write_text(
        "defaults: [{override hydra/launcher: joblib}]\nhydra: {launcher: {n_jobs: 2}}\n"
        "posterior: laplace"
    )
    printed = command(*TRAIN, "-m", "seed=1,2", "--config", "mine.yaml", "out=my sweep")
    assert "Joblib.Parallel(n_jobs=2" in printed and runs() == ["my sweep/0", "my sweep/1"]
    assert main([*TRAIN, "seed=2", "posterior=laplace", "out=alone"]) == 0
    assert ldr.load("my sweep/1").predict(FRAME).equals(ldr.load("alone").predict(FRAME))


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["hydra/launcher=submitit_local"],
        ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "trainer.devices=2"],
    ],
    ids=["submitit", "joblib, with two processes a job"],
)
def test_a_score_comes_back_through_a_launcher(words):
    command(*TRAIN, *OPTUNA, "hydra.sweeper.n_trials=1", *words)
    found = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    metrics = json.loads(Path("sweep/0/metrics.json").read_text())
    assert found["best_value"] == metrics["val"]["log_loss"]
