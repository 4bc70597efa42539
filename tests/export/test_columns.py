"""Raw values mean in the graph what they mean to `predict`."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

from ldr.errors import LDRError
from tests.export.support import Exported, assert_same, trained

TOWNS = ["Paris", "New York", "Zürich", "St. Louis (MO)", "a|b", None]


@pytest.fixture(scope="module")
def rows():
    rng, count = np.random.default_rng(0), 120
    moments = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 4e7, count), "s")
    sizes = pd.CategoricalDtype(["small", "medium", "large"], ordered=True)
    frame = pd.DataFrame(
        {
            "task": np.resize(["101", "007", "a b", "true", "2024-01-01", "3.0"], count),
            "std": rng.normal(size=count),
            "income": np.where(rng.random(count) < 0.1, np.nan, rng.lognormal(0, 1.5, count)),
            "visits": np.floor(rng.lognormal(0, 1.2, count)),
            "code": rng.choice([0, 1, 2, 5, np.nan], count),
            "town": rng.choice(TOWNS, count),
            "gene": rng.choice(["AA", "Aa", "aa"], count),
            "zip": rng.choice([0, 10, 1.5, -3], count),
            "member": rng.random(count) < 0.5,
            "size": pd.Series(rng.choice(sizes.categories, count), dtype=sizes),
            "when": moments.where(rng.random(count) < 0.9),
            "wait": pd.to_timedelta(rng.integers(0, 1e6, count), "s"),
            "ward": rng.choice(["1", "2", "x", None], count),
        }
    )
    return frame.assign(label=frame["std"] + rng.normal(size=count))


@pytest.fixture(scope="module")
def exported(rows, tmp_path_factory):
    model = trained(rows, {"categorical": ["zip"], "groups": ["ward"]})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("export"))
        return Exported(model)


def in_days(rows):
    return rows.assign(wait=rows["wait"] / pd.Timedelta(days=1))


def test_the_training_rows(exported, rows):
    features = exported.model.schema.features
    assert {type(x).__name__ for x in features} == {"Numeric", "Category", "Rank"}
    assert sum(bool(getattr(x, "knots", 0)) for x in features) == 2
    assert_same(exported(in_days(rows)), exported.model.predict(rows))


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("task", ["101.0", " 101 ", "7", "007", "A B", "TRUE", "1", "3", "3.0", "0101", "NA"]),
        ("task", ["2024-01-01 00:00:00", "2024-01-01T00:00:00Z", "2024-01-02"]),
        ("ward", ["1.0", "X", "", None, "3"]),
        ("std", [np.nan, 1e6, -40, 5.5, 0]),
        ("income", [-1, 0, 1e9, np.nan]),
        ("visits", [0, 1, 2, 2.5, 1000, np.nan]),
        ("code", [0, 5, 3, 0.5, np.nan]),
        ("town", ["PARIS", "pArIs.", " Paris", "Paris\t", "new  york", "Pari", "Paris, TX"]),
        ("town", ["ZÜRICH", unicodedata.normalize("NFD", "Zürich"), "st. louis (mo)", "a", "A|B"]),
        ("town", ["", " ", "NA", "n/A", "NaN", "null", "?", None, "-", "New\u00a0York"]),
        ("gene", ["AA", "Aa", " aa ", "aA", "", "NA"]),
        ("zip", ["10", "10.0", "010", "+10.", "1.50", "-3.0", "0.0", "00", "3", "100", "1"]),
        ("member", ["True", "FALSE", "tRUE", "1", "0", "1.0", "yes", ""]),
        ("size", ["LARGE", "small.", "huge", ""]),
        ("when", ["2023-03-01", "2024-02-29", "2023-05", "1900-03-01", "9999-12-31", "", "NaT"]),
        ("when", ["2023-06-01T12:30", "2023-06-01 02:30:15.25", "2023-06-01T23:00:00Z"]),
        ("when", ["2023-06-01 23:00:00+05:30", "2023-06-01T01:00:00-08:00"]),
    ],
)
def test_values_that_training_did_not_have(exported, rows, column, values):
    given = rows[: len(values)].assign(**{column: values})
    assert_same(exported(in_days(given)), exported.model.predict(given), 1e-7)


def test_missing_objects_among_strings_are_missing(exported, rows):
    gaps, given = np.array([None, np.nan, pd.NA], object), rows[:3].assign(town=None, ward=None)
    found = exported(in_days(given), town=gaps, ward=gaps)
    assert_same(found, exported.model.predict(given))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("task", " ", "task is empty"),
        ("std", np.inf, "infinite or too large"),
        ("when", "2023-02-29", "when is not a date"),
        ("when", "soon", "when is not a date"),
    ],
)
def test_what_predict_refuses_fails_with_the_reason(exported, rows, column, value, message):
    given = rows[:1].assign(**{column: value})
    with pytest.raises(LDRError):
        exported.model.predict(given)
    with pytest.raises(Exception, match=message):
        exported(in_days(given))


def test_columns_of_unequal_length_fail(exported, rows):
    with pytest.raises(Exception, match="Concat"):
        exported(in_days(rows[:3]), income=np.ones(2))


def test_no_rows(exported, rows):
    assert {len(x) for x in exported(in_days(rows[:0])).values()} == {0}


def test_the_metadata_describes_the_inputs(exported):
    described = {x["column"]: x for x in exported.description["inputs"]}
    assert {x.name: x.type for x in exported.session.get_inputs()} == {
        x["name"]: {"string": "tensor(string)", "float64": "tensor(double)"}[x["type"]]
        for x in described.values()
    }
    assert described["std"]["name"] == "std_input"  # as `std` is an output
    assert described["size"]["levels"] == ["small", "medium", "large"]
    roles = [described[x]["role"] for x in ("task", "ward", "code", "zip", "when", "wait")]
    assert roles == ["task id", "group id", "number", "category", "date", "days"]
