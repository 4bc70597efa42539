import inspect
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

import ldr
from ldr.cli import main
from ldr.cli.compose import jobs
from ldr.cli.settings import GROUPS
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
