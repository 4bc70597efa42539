"""Each recipe, from a tiny made-up copy of its data as the authors lay it out."""

import gzip
import json
import runpy
import sys
import wave
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score

import ldr
from ldr.cli import main
from tests.support import ROOT, trainer

# The last breaks RDKit's rules of valence.
SMILES = [*(f"C1{'C' * size}C1{end}" for size in range(1, 11) for end in "ON"), "C[AlH3](C)(C)C"]


def picture(name, shape):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(torch.randint(256, shape, dtype=torch.uint8).numpy()).save(name)


def fsmol():
    pytest.importorskip("rdkit")
    for number, split in enumerate(["train", "train", "valid", "test"]):
        Path("raw", split).mkdir(parents=True, exist_ok=True)
        rows = [{"SMILES": s, "Property": f"{float(s[-1] == 'O')}"} for s in SMILES]
        with gzip.open(f"raw/{split}/CHEMBL{number}.jsonl.gz", "wt") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return {"split": "train", "tasks": 2, "rows": 42}, 2


def tox21():
    pytest.importorskip("rdkit")
    labels = {"NR-AR": np.arange(21) % 2, "SR-p53": [0, 1, None] * 7}
    pd.DataFrame(labels | {"mol_id": range(21), "smiles": SMILES}).to_csv("raw", index=False)
    return {"split": "test", "tasks": 2}, 0


def omniglot():
    for name in ("Latin/character01", "Gurmukhi/character42", "Hebrew/character01"):
        for drawer in range(4):
            picture(f"raw/images_background/{name}/{drawer}.png", (105, 105))
    return {"tasks": 4, "rows": 16}, 2


def faces():
    for person in (1, 2, *range(31, 41)):
        for shot in (1, 2):
            picture(f"raw/s{person}/{shot}.pgm", (112, 92))
    return {"tasks": 2, "rows": 4}, 10


def speech():
    Path("raw").mkdir()
    for speaker in ("george", "lucas", "nicolas", "theo", "yweweler"):
        for take in (0, 1):
            with wave.open(f"raw/7_{speaker}_{take}.wav", "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                noise = torch.randint(-999, 999, [500 + 3000 * take], dtype=torch.int16)
                file.writeframes(noise.numpy().tobytes())
    return {"tasks": 2, "rows": 4}, 3


@pytest.mark.parametrize("make", [fsmol, tox21, omniglot, faces, speech])
def test_a_recipe_trains_on_what_the_script_prepares(make, monkeypatch):
    expected, held_out = make()
    monkeypatch.setattr(sys, "argv", ["", make.__name__, "raw"])
    runpy.run_path(str(ROOT / "scripts/prepare_data.py"), run_name="__main__")
    small = ["trainer.max_steps=2", "model.hidden=4", "model.features=4", "trainer.threads=1"]
    assert main(["train", f"experiment={make.__name__}", *small, "out=run"]) == 0
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert {key: metrics[key] for key in expected} == expected
    assert metrics.get("holdout", [{"tasks": 0}])[0]["tasks"] == held_out


def test_the_fsmol_benchmark_scores_each_support_set_as_if_it_were_alone():
    rng = np.random.default_rng(0)
    inputs, labels = rng.normal(size=(40, 60)), np.arange(40) % 2
    module = ldr.LDRModule(backbone="mlp", hidden=8, features=4, hyperposterior="point")
    tasks = {"task": np.repeat(["a", "b"], 20), "label": labels, "x": inputs}
    trainer(2).fit(module, ldr.TaskDataModule(tasks))
    script = runpy.run_path(str(ROOT / "scripts/benchmark_few_shot.py"))
    supports, gains = np.array([script["stratified"](labels, 8, rng) for _ in range(3)]), []
    for own in supports:
        adapted = module.fitted.adapt({"task": ["new"] * 8, "label": labels[own], "x": inputs[own]})
        scores = adapted.predict({"task": ["new"] * 32, "x": inputs[~own]})["prediction"]
        gains.append(average_precision_score(labels[~own], scores) - 0.5)
    assert script["gain"](module.fitted, inputs, labels, supports) == pytest.approx(np.mean(gains))


def test_only_training_molecules_set_the_scale_of_the_inputs():
    pytest.importorskip("rdkit")
    script = runpy.run_path(str(ROOT / "scripts/prepare_data.py"))
    few, every = (
        script["molecule_inputs"](script["describe"](smiles), np.arange(10))
        for smiles in (SMILES[:10], SMILES)
    )
    assert every.shape == (21, 2127) and np.isfinite(every).all()
    np.testing.assert_array_equal(every[:10], few)


def test_a_tone_lands_in_its_mel_band():
    with wave.open("tone.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((9999 * np.sin(np.pi * np.arange(4000) / 4)).astype("<i2").tobytes())
    bands = runpy.run_path(str(ROOT / "scripts/prepare_data.py"))["log_mel"](Path("tone.wav"))
    # 1000 Hz is 1000 mel, and 25 equal steps end at 2146 mel.
    assert bands.shape == (24, 12) and set(bands.argmax(0)) == {round(25 * 1000 / 2146) - 1}
