import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import ldr
from ldr.fitted import format as model_format
from ldr.nn import store
from tests.support import fit, fitted, table

FRAME = table()


@pytest.fixture(scope="module")
def model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_CHUNK_BYTES", 3000)
        model = fit(FRAME, steps=20).fitted
    assert len(model.heads.chunks) > 2
    return model


def test_a_new_process_predicts_the_same_without_lightning_or_hydra(model):
    model.save("run")
    FRAME.to_parquet("rows.parquet")
    script = """
import sys, ldr
ldr.load("run").predict("rows.parquet").to_parquet("predicted.parquet")
assert not {"lightning", "pytorch_lightning", "hydra", "omegaconf"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    actual, expected = pd.read_parquet("predicted.parquet"), model.predict(FRAME)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True, check_dtype=False)


@pytest.mark.parametrize(
    "settings", [{"sharing": "soft"}, {"sharing": "none"}, {"features": 0}, {"posterior": "map"}]
)
def test_every_kind_of_model_survives_two_saves_and_the_loss_of_its_files(settings):
    frame = table(numeric=True)
    model = fitted(numeric=True, **settings)
    model.save("one")
    ldr.load("one").save("one")
    loaded = ldr.load("one")
    shutil.rmtree("one")
    pd.testing.assert_frame_equal(loaded.predict(frame), model.predict(frame), check_exact=True)


def test_the_budget_limits_the_draws_and_the_size():
    fit(table(100, 8), steps=40, draws=20, megabytes=0.1).fitted.save("run")
    assert 1 < ldr.load("run").heads.draws < 20
    assert sum(file.stat().st_size for file in Path("run/model").glob("*.safetensors")) < 0.11e6


def flip_last_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_only_the_heads_that_a_prediction_needs_are_read(model):
    model.save("run")
    flip_last_bit(Path("run/model/heads-00001.safetensors"))
    loaded = ldr.load("run")
    pd.testing.assert_frame_equal(loaded.predict(FRAME[:20]), model.predict(FRAME[:20]))
    with pytest.raises(ldr.LDRError, match=r"heads-00001\.safetensors is damaged"):
        loaded.predict(FRAME)


def edit(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.json", edit(format_version=3), "format version 3.*Upgrade"),
        ("model.json", edit(posterior="map"), r"model\.json is damaged"),
        ("model.json", lambda path: path.write_text("{"), r"model\.json is damaged"),
        ("model.json", Path.unlink, "holds no model"),
        ("weights.safetensors", flip_last_bit, r"weights\.safetensors is damaged"),
        ("tasks.safetensors", Path.unlink, r"tasks\.safetensors is missing"),
        ("heads-00000.safetensors", lambda p: p.write_bytes(p.read_bytes()[:-9]), "heads-00000"),
    ],
)
def test_a_damaged_or_newer_model_is_refused_by_name(model, name, damage, message):
    model.save("run")
    damage(Path("run/model", name))
    with pytest.raises(ldr.LDRError, match=message):
        ldr.load("run")


def test_a_failed_save_leaves_the_earlier_model_whole(model, monkeypatch):
    def full_disk(tensors):
        raise OSError(28, "No space left on device")

    model.save("run")
    monkeypatch.setattr(model_format, "save", full_disk)
    with pytest.raises(ldr.LDRError, match="No space left"):
        model.save("run")
    assert [path.name for path in Path("run").iterdir()] == ["model"]
    pd.testing.assert_frame_equal(ldr.load("run").predict(FRAME), model.predict(FRAME))


def test_saving_spares_a_folder_that_is_not_a_model(model):
    Path("project/model").mkdir(parents=True)
    Path("project/model/mine.py").touch()
    with pytest.raises(ldr.LDRError, match="something other than a model"):
        model.save("project")
