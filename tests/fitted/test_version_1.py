"""Models of format version 1, which every later release must open whole.

Never write `version_1/` again once it is released. Each folder has a model that was trained for a
few steps on the synthetic rows beside it, and its predictions before and after adapting to other
labels.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ldr
from tests.support import trainer

SAVED = Path(__file__).parent / "version_1"


def rows(kind):
    path = next((SAVED / kind).glob("rows.*"))
    return dict(np.load(path)) if path.suffix == ".npz" else pd.read_csv(path)


def answers(model, data):
    some = {name: values[::2] for name, values in data.items()}
    some = pd.DataFrame(some) if isinstance(data, pd.DataFrame) else some
    return pd.concat([model.predict(data), model.adapt(some).predict(data)], ignore_index=True)


@pytest.mark.parametrize("kind", ["binary", "numeric_soft", "wide", "images"])
def test_it_predicts_adapts_is_saved_again_and_is_trained_further(kind):
    assert json.loads((SAVED / kind / "model/model.json").read_text())["format_version"] == 1
    ldr.load(SAVED / kind).save("again")
    assert json.loads(Path("again/model/model.json").read_text())["format_version"] == 2
    expected = pd.read_csv(SAVED / kind / "predictions.csv", dtype={"task": str})
    for folder in (SAVED / kind, "again"):
        model = ldr.load(folder)
        found = answers(model, rows(kind))
        before = slice(len(found) // 2)
        pd.testing.assert_frame_equal(found[before], expected[before], check_dtype=False, atol=1e-5)
        pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=5e-3)
    module = ldr.LDRModule(**model.settings)
    trainer(1).fit(module, ldr.TaskDataModule(rows(kind), init=model))
    assert module.fitted.tasks.index.equals(model.tasks.index)
