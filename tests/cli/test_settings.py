import inspect
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

import ldr
from ldr.cli import main
from ldr.cli.compose import jobs
from ldr.cli.settings import GROUPS, OBSERVERS
from ldr.cli.usage import describe
from ldr.data.teacher import Teacher
from tests.support import ROOT

OPTIONS = sorted((path.parent.name, path.stem) for path in ROOT.glob("configs/*/*.yaml"))


def config(*words, folder=None, name=None):
    (job,) = jobs("train", list(words), False, folder, name)
    return job.config


@pytest.mark.parametrize(("group", "option"), OPTIONS)
def test_every_config_file_composes_under_its_schema(group, option):
    composed = config(f"{group}={option}", *["data.path=x"] * (option == "table"))
    if group == "experiment":
        assert composed != config()
    elif group in OBSERVERS:
        assert option in OBSERVERS[group] and {*getattr(composed, group)} == {option} - {"none"}
    else:
        node = getattr(composed, group)
        assert (type(node), node.name) == (GROUPS[group][option][0], option)


def test_the_command_and_the_library_have_the_same_defaults():
    def defaults(function):
        return {name: p.default for name, p in inspect.signature(function).parameters.items()}

    composed, module = asdict(config()), defaults(ldr.LDRModule)
    for group in GROUPS:
        assert composed[group]["name"] == next(iter(GROUPS[group]))
        library = defaults(Teacher) | defaults(ldr.TaskDataModule) if group == "data" else module
        library = library | ({"features": Teacher.features} if group == "data" else {})
        assert module.get(group, composed[group]["name"]) == composed[group].pop("name")
        assert composed[group] == {key: library[key] for key in composed[group]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.hiden=3", "no setting model.hiden. Did you mean model.hidden?"),
        ("+model.hiden=3", "no setting model.hiden"),
        ("max_steps=3", "Did you mean trainer.max_steps?"),
        ("model.hidden=wide", "model.hidden: Value 'wide'"),
        ("posterior=exact", "posterior must be one of laplace, map, variational"),
        ("data=table", "Give data.path="),
        ("data=teacher data.path=x", "data.path applies to data=table only"),
        ("sharing.deviation=1", "applies to sharing=soft only"),
        ("seed=1,2", "--multirun"),
        ("model=null", "model must be one of"),
        ("-m seed=range(0,0)", "sweep is empty"),
        ("rows.csv", "KEY=VALUE"),
        ("~seed=0", "KEY=VALUE"),
        ("logger=wandb", "logger must be one of csv, none, tensorboard"),
        ("hydra/launcher=joblib", "Add --multirun"),
        ("hydra.sweep.dir=x", "Add --multirun"),
        ("-m hydra.run.dir=x", "A sweep takes hydra.sweep.dir"),
        ("-m hydra/launcher=absent", "Install a plugin"),
        ("-m model.megabytes=interval(1,2)", "does not support sweep type"),
        ("hydra.run.folder=x", "no setting hydra.run.folder"),
        ("hydra.job.chdir=true", "relative paths"),
        ("out=a hydra.run.dir=b", "Give one of them"),
        ("out=runs/${sead}", "'sead' not found"),
        ("out=runs/${seed", "out: no viable alternative"),
        ("-m init=a/${hydra:job.num}", "Sweep it"),
        ("--resolve", "--cfg only"),
        ("trainer.max_time=soon", "trainer.max_time must be a time"),
        ("trainer.max_time=0", "trainer.max_time must be a time"),
        ("trainer.max_epochs=0", "trainer.max_epochs must be at least 1"),
        ("--config absent", "Cannot read the settings in absent.yaml"),
    ],
)
def test_a_bad_setting_is_named(words, message, capsys):
    assert main(["train", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_users_yaml_is_checked_and_yields_to_the_command_line():
    Path("train.yaml").write_text("data: {path: a.csv}\nseed: 3\nmodel: {hidden: 5}")
    composed = config("seed=4", folder=".", name="train")
    assert (composed.data.path, composed.seed, composed.model.hidden) == ("a.csv", 4, 5)
    Path("train.yaml").write_text("model: {hiden: 5}")
    with pytest.raises(ldr.LDRError, match=r"no setting model\.hiden"):
        config(name="train.yaml")


def test_a_users_yaml_keeps_names_as_typed_and_its_choices_can_be_overruled():
    text = "data: {path: a, label: 007, ignore: [1.10]}\nmodel: baxter\nposterior: {name: map}"
    Path("mine.yaml").write_text(text)
    composed = config("posterior=laplace", name="mine.yaml")
    assert (composed.data.label, composed.data.ignore) == ("007", ["1.10"])
    assert (composed.model.direct_inputs, composed.posterior.name) == (0, "laplace")


def test_a_users_folder_adds_experiments():
    Path("mine/experiment").mkdir(parents=True)
    recipe = "# @package _global_\ndefaults:\n  - override /data: table\ndata: {path: a.csv}\n"
    Path("mine/experiment/ours.yaml").write_text(recipe)
    composed = config("experiment=ours", "data.features=[a b,c]", folder="mine")
    assert (composed.data.path, composed.data.features) == ("a.csv", ["a b", "c"])


def test_a_multirun_sweeps_ranges_and_paths():
    found = jobs("train", ["seed=range(2)", "data.path=a.csv,b c.csv"], True, None, None)
    pairs = [(job.config.seed, job.config.data.path) for job in found]
    assert pairs == [(0, "a.csv"), (0, "b c.csv"), (1, "a.csv"), (1, "b c.csv")]


def test_a_sweep_takes_globs_lists_and_the_params_of_a_file():
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/mini.yaml").write_text("defaults: [tables]\nhidden: 2")
    Path("mine/grid.yaml").write_text("hydra: {mode: MULTIRUN, sweeper: {params: {seed: '3,4'}}}")
    words = ["model=glob(m*)", "data.path=x", "data.features=[a b,1.10],[c]", "out=s"]
    found = [job.config for job in jobs("train", words, False, "mine", "grid")]
    assert [(x.seed, x.model.hidden, x.data.features) for x in found] == [
        (seed, hidden, features)
        for seed in (3, 4)
        for hidden in (2, None)
        for features in (["a b", "1.10"], ["c"])
    ]
    assert [x.out for x in found] == [f"s/{number}" for number in range(8)]


ODD = ["price (usd)", "dt=2024/x.parquet", "1.10", "007", "größe", "~/x.csv", "null", "${seed}"]
ODD += ["it's", "C:\\new\\", "a\\${b", "range(3)", "-", "1e3", "True"]


@pytest.mark.parametrize("multirun", [False, True])
def test_names_cross_hydra_as_typed(multirun):
    for name in [*ODD, '"a,b"' if multirun else "a,b"]:
        words = [f"data.path={name}", f"data.label={name}", f"data.ignore=[{name}]"]
        (job,) = jobs("train", words, multirun, None, None)
        data, name = job.config.data, name.strip('"')
        assert (data.path, data.label, ",".join(data.ignore)) == (name, name, name)


def test_a_folder_that_is_named_like_a_setting_is_no_group():
    Path("run").mkdir()
    (job,) = jobs("predict", ["run=run", "data.path=x"], False, ".", None)
    assert job.config.run == "run"


def test_interpolations_reach_across_files(monkeypatch):
    monkeypatch.setenv("TABLES", "/srv")
    Path("mine").mkdir()
    Path("mine/base.yaml").write_text("model: {hidden: '${seed}'}")
    Path("mine/ours.yaml").write_text(
        "defaults: [base, {override /posterior: map}]\n"
        "data: {path: '${oc.env:TABLES}/a.csv'}\n"
        "hydra: {run: {dir: 'runs/${posterior.name}-${model.hidden}'}}"
    )
    composed = config("seed=7", name="mine/ours.yaml")
    assert (composed.data.path, composed.model.hidden) == ("/srv/a.csv", 7)
    assert composed.out == "runs/map-7"
    assert config("out=${hydra:job.name}/${data.name}", name="mine/ours").out == "train/table"


def test_cfg_prints_interpolations_as_written_or_resolved(capsys):
    def printed(*words):
        assert main(["train", "seed=3", "out=s${seed}", *words]) == 0
        return list(yaml.safe_load_all(capsys.readouterr().out))

    assert printed("--cfg")[0]["out"] == "s${seed}"
    assert printed("--cfg", "job", "--resolve")[0]["out"] == "s3"
    assert printed("--cfg", "hydra", "--resolve")[0]["hydra"]["run"] == {"dir": "s3"}
    assert {"model", "hydra"} <= printed("--cfg", "all")[0].keys()
    assert [job["out"] for job in printed("seed=1,2", "-m", "--cfg")] == ["s1/0", "s2/1"]
    assert not any(Path().iterdir())


def test_a_files_loggers_replace_the_default_and_yield_to_the_command_line():
    for text, expected in [("csv", {"csv"}), ("[csv, tensorboard]", {"csv", "tensorboard"})]:
        Path("mine.yaml").write_text(f"logger: {text}")
        assert {*config(name="mine").logger} == expected
    Path("mine.yaml").write_text("logger: {ours: {_target_: a.B}, csv: {prefix: x}}")
    assert {*config(name="mine").logger} == {"ours", "csv"}
    assert config("logger=csv", name="mine").logger == {"csv": {"prefix": "x"}}


def test_a_typed_length_of_training_replaces_that_of_a_file():
    trainer = config("experiment=digits", "trainer.max_epochs=9").trainer
    assert (trainer.max_steps, trainer.max_epochs) == (None, 9)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ldr p", {"plan", "predict"}),
        ("ldr train model=b", {"model=baxter"}),
        ("ldr train --config-dir . logger=", {"logger=csv", "logger=none", "logger=tensorboard"}),
        ("ldr train data.path='a b.csv' data.dec", {"data.decimal="}),
        ("ldr train -m seed=1,2 hydra/launcher=j", {"hydra/launcher=joblib"}),
        ("ldr adapt mo", {"mode="}),
        ("ldr train sch", set()),
        ("ldr train nonsense=1 se", set()),
    ],
)
def test_tab_completion(line, expected, monkeypatch, capsys):
    monkeypatch.setenv("COMP_LINE", line)
    assert main(["-sc", "query=bash"]) == 0
    assert set(capsys.readouterr().out.split()) == expected


def test_bash_completes_a_command_line():
    script = """eval "$(ldr -sc install=bash)"; complete -p ldr
        COMP_LINE="ldr train posterior=l" COMP_CWORD=2; hydra_bash_completion; echo $COMPREPLY"""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path})
    assert printed.split()[-2:] == [b"ldr", b"posterior=laplace"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--help"], "ldr predict"),
        (["train", "--help"], "model=baxter"),
        (["predict", "-h"], "run="),
    ],
)
def test_help_is_useful_and_imports_nothing_heavy(words, expected):
    command = [sys.executable, "-X", "importtime", "-m", "ldr", *words]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert expected in result.stdout
    assert not any(name in result.stderr for name in ("torch", "pandas", "hydra"))


def test_the_help_of_validate_omits_the_keys_that_it_refuses():
    for key in ("data.holdout_rows=", "data.holdout_tasks="):
        assert key in describe("train")[1] and key not in describe("validate")[1]
