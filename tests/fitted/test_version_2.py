"""Models of format version 2, one of each likelihood, which every later release must open whole.

Never write `version_2/` again once it is released. Each folder has a model that was trained for a
few steps on the weighted synthetic rows beside it, and its predictions before and after adapting to
half of them. One of the Student model's tasks has units of its own. `grouped` is a Student model
with every kind of effect and selected direct inputs, beside some of its unweighted rows.
"""

import json
from pathlib import Path

import pandas as pd
import pytest

import ldr
from tests.fitted.test_version_1 import answers
from tests.support import trainer

SAVED = Path(__file__).parent / "version_2"
NAMES = "bernoulli student gaussian binomial poisson negative_binomial ordinal categorical"


@pytest.mark.parametrize("name", [*NAMES.split(), "lognormal", "weibull", "grouped"])
def test_it_predicts_adapts_is_saved_again_and_is_trained_further(name):
    assert json.loads((SAVED / name / "model/model.json").read_text())["format_version"] == 2
    ldr.load(SAVED / name).save("again")
    rows, expected = (pd.read_csv(SAVED / name / f"{x}.csv") for x in ("rows", "predictions"))
    for folder in (SAVED / name, "again"):
        model = ldr.load(folder)
        found, before = answers(model, rows), slice(len(rows))
        assert model.schema.likelihood.name == name.replace("grouped", "student")
        pd.testing.assert_frame_equal(found[before], expected[before], check_dtype=False, atol=1e-5)
        pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=5e-3, rtol=5e-3)
    module = ldr.LDRModule(**model.settings)
    trainer(1).fit(module, ldr.TaskDataModule(rows, init=model))
    assert module.fitted.schema == model.schema.with_levels_of(model.schema.read(rows))
