"""An exported model of each likelihood, in a process that has only onnxruntime and NumPy."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

from ldr.export import write_onnx
from ldr.likelihoods import LIKELIHOODS
from tests.export.support import Exported, assert_same, example, feed_of
from tests.support import python

SIZES = 0, 1, 3, 70  # none, those that are answered singly, and blocks of which the last is short

SERVER = """
import pickle, sys
import numpy, onnxruntime

answers = {}
with open(sys.argv[1], "rb") as file:
    requests = pickle.load(file)
for path, feeds in requests.items():
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    answers[path] = [dict(zip(names, session.run(None, feed))) for feed in feeds]
assert not {"torch", "ldr", "pandas", "scipy", "onnx"} & set(sys.modules)
with open(sys.argv[1], "wb") as file:
    pickle.dump(answers, file)
"""


def test_each_matches_predict_with_neither_torch_nor_ldr(tmp_path):
    requests, expected = {}, {}
    for name in LIKELIHOODS:
        (model, rows), path = example(name), str(tmp_path / f"{name}.onnx")
        description, expected[path] = write_onnx(model, path), model.predict(rows)
        onnx.checker.check_model(path, full_check=True)
        requests[path] = [feed_of(description, rows[:size]) for size in SIZES]
        assert 0 < expected[path]["known_task"].mean() < 1
    Path("exchange").write_bytes(pickle.dumps(requests))
    python("-c", SERVER, str(tmp_path / "exchange"))
    answers = pickle.loads(Path("exchange").read_bytes())
    for path in requests:
        for size, found in zip(SIZES, answers[path], strict=True):
            assert_same(found, expected[path][:size], 1e-4)


@pytest.mark.parametrize("name", ["bernoulli", "poisson", "categorical"])
def test_heads_without_uncertainty(name):
    model, rows = example(name, posterior="map")
    Exported(model).assert_matches(rows)


@pytest.mark.parametrize("name", ["student", "negative_binomial", "ordinal"])
def test_the_level(name):
    model, rows = example(name)
    found = Exported(model, level=0.5)(rows)
    assert_same(found, model.predict(rows, level=0.5))
    assert (found["upper"] != model.predict(rows)["upper"]).any()


def test_counts_from_none_to_billions():
    for name in ("poisson", "negative_binomial"):
        model, rows = example(name)
        rows = rows[:14].assign(exposure=10.0 ** np.arange(14))
        found, expected = Exported(model)(rows), model.predict(rows)
        assert expected["upper"].min() == 0 and expected["upper"].max() > 1e8
        for column in ("prediction", "std", "lower", "upper"):
            np.testing.assert_allclose(found[column], expected[column], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "column", "values"),
    [("poisson", "exposure", [0, -1, np.nan, np.inf]), ("binomial", "trials", [-1, 2.5])],
)
def test_an_impossible_exposure_or_number_of_trials_fails_by_name(name, column, values):
    model, rows = example(name)
    exported = Exported(model)
    for value in values:
        with pytest.raises(Exception, match=f"{column} is not a"):
            exported(rows[:2].assign(**{column: [3, value]}))
