"""`ldr export`."""

import json
from pathlib import Path

import onnxruntime
import pytest

import ldr.export
from ldr.cli import main
from tests.support import fitted


@pytest.fixture(autouse=True)
def _run(_own_folder_and_seed):
    fitted().save("run")


def level_of(path):
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    return json.loads(metadata["ldr"])["level"]


def test_it_writes_one_file_and_says_what_that_takes(capsys):
    assert main(["export", "run=run", "out=served/model.onnx"]) == 0
    assert [path.name for path in Path("served").iterdir()] == ["model.onnx"]
    printed = capsys.readouterr().out
    assert "string: 'task', 'colour'" in printed and "float64: 'x1', 'x2'" in printed
    assert level_of("served/model.onnx") == 0.9
    assert main(["export", "run=run", "out=served", "level=0.5"]) == 0  # which replaces its own
    assert level_of("served/model.onnx") == 0.5


def test_it_replaces_another_file_only_if_told_to(capsys):
    Path("model.onnx").write_text("mine")
    assert main(["export", "run=run", "out=model.onnx"]) == 2
    assert "overwrite=true" in capsys.readouterr().err and Path("model.onnx").read_text() == "mine"
    assert main(["export", "run=run", "out=model.onnx", "overwrite=true"]) == 0
    assert level_of("model.onnx") == 0.9


@pytest.mark.parametrize(
    ("word", "message"), [("level=90", "between 0 and 1"), ("solver=torch", "solver")]
)
def test_a_mistake_writes_nothing(capsys, word, message):
    assert main(["export", "run=run", word]) == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()


def test_without_the_extra_it_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setattr(ldr.export, "find_spec", lambda name: None)
    assert main(["export", "run=run"]) == 2
    assert 'pip install "ldr[onnx]"' in capsys.readouterr().err
