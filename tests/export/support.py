"""Exporting a model, and holding the file to `predict`."""

import json
from functools import cache

import numpy as np
import onnxruntime

from tests.outcomes import SETTINGS, simulate
from tests.support import fit


def trained(frame, data=None, **settings):
    """Exporting does not care how good a model is, and needs no kernel."""
    return fit(frame, 6, data, solver="torch", **settings).fitted


@cache
def example(name, **settings):
    """A model, and rows with missing values, unseen levels, outliers and unknown tasks."""
    rng = np.random.default_rng(0)
    frame, _ = simulate(name, rng, tasks=6, rows=12, test_rows=0, inputs=2)
    frame["colour"] = rng.choice(["red", "green", "blue", None], len(frame))
    frame.loc[::7, "x0"] = np.nan
    model = trained(frame, {"likelihood": name, **SETTINGS.get(name, {})}, **settings)
    rows = frame.sample(frac=1, random_state=0).astype({"task": str}).reset_index(drop=True)
    rows.loc[1::5, "task"], rows.loc[2::6, "colour"] = "new", "mauve"
    rows.loc[::4, "x1"], rows.loc[5, "x1"] = np.nan, 6.0
    if "trials" in rows:
        rows.loc[2::9, "trials"], rows.loc[7, "trials"], rows.loc[8, "trials"] = np.nan, 0, 50_000
    return model, rows


def feed_of(description, rows):
    """As a user would make it from the metadata. A missing string is an empty one."""
    feed = {}
    for entry in description["inputs"]:
        given = rows[entry["column"]]
        if entry["type"] == "string":
            cells = zip(
                given, given.isna() if hasattr(given, "isna") else [0] * len(given), strict=True
            )
            given = ["" if missing else str(cell) for cell, missing in cells]
        feed[entry["name"]] = np.asarray(given, object if entry["type"] == "string" else float)
    return feed


class Exported:
    def __init__(self, model, **options):
        self.model = model
        model.export("model.onnx", **options)
        quiet = onnxruntime.SessionOptions()
        quiet.intra_op_num_threads, quiet.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession("model.onnx", quiet)
        self.description = json.loads(self.session.get_modelmeta().custom_metadata_map["ldr"])

    def __call__(self, rows, **replaced):
        found = self.session.run(None, feed_of(self.description, rows) | replaced)
        return dict(zip(self.description["outputs"], found, strict=True))

    def assert_matches(self, rows, tolerance=1e-6):
        found = self(rows)
        assert_same(found, self.model.predict(rows), tolerance)
        return found


def assert_same(found, expected, tolerance=1e-6):
    """Every column of `predict`, in its order, apart from the tasks that the rows name."""
    assert [*found] == [name for name in expected if name != "task" or "task" in found]
    for name, values in found.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(values, expected[name], 0, tolerance, err_msg=name)
        else:
            assert values.tolist() == expected[name].tolist(), name
