"""Any table, written in any of the ways that people write one, reads back as it was."""

import csv
import gzip
import io
import tempfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from ldr.data.io.reader import read_table
from ldr.data.layouts import layout_of

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)

IDS = st.sampled_from(["007", "7", "NA", "null", "1.10", "1e3", "#1", "-1", "true"]) | st.text(
    "ab \"',;|\té€ß-", min_size=1, max_size=6
).map(lambda text: f"t{text}t")
NUMBERS = st.none() | st.integers(-(10**9), 10**9) | st.floats(-1e12, 1e12, allow_subnormal=False)
ROWS = st.lists(st.tuples(IDS, NUMBERS, st.sampled_from(["yes", "no"])), min_size=1, max_size=8)
LAYOUTS = st.fixed_dictionaries(
    {
        "titles": st.sampled_from([[], [["Export, March"]], [["Report"], [], ["by", "us"]]]),
        "spelling": st.sampled_from([str, str.upper, " {} ".format]),
        "missing": st.sampled_from(["", "NA", "n/a", "NaN", "NULL", "-"]),
        "index": st.booleans(),
        "trailing": st.integers(0, 2),
        "blank": st.booleans(),
    }
)


def grid(rows, number, titles, spelling, missing, index, trailing, blank):
    header = [""] * index + [spelling(name) for name in ("task", "x", "label")] + [""] * trailing
    body = [
        [i] * index + [task, missing if x is None else number(x), spelling(label)] + [""] * trailing
        for i, (task, x, label) in enumerate(rows)
    ]
    return [*titles, header, body[0], *[[""] * len(header)] * blank, *body[1:]]


def check(content, rows, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "table").write_bytes(content)
        table = read_table(Path(folder, "table"), **options)
    ids, numbers, labels = zip(*rows, strict=True)
    values, unparseable = table.numbers(table.find("x"))
    assert len(table.names) == 3 and not unparseable.any()
    assert tuple(layout_of().task_ids(table)) == ids
    assert tuple(table.classes(table.find("label"))) == labels
    np.testing.assert_allclose(values, np.array(numbers, float), rtol=1e-14)


@seeded
@given(
    ROWS,
    LAYOUTS,
    st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|.", ",,"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([bytes, gzip.compress]),
)
def test_text(rows, layout, marks, encoding, ending, quoting, packing):
    delimiter, decimal = marks
    writer = csv.writer(
        text := io.StringIO(), delimiter=delimiter, lineterminator=ending, quoting=quoting
    )
    writer.writerows(grid(rows, lambda x: repr(x).replace(".", decimal), **layout))
    check(packing(text.getvalue().encode(encoding)), rows, usual_decimal=decimal)


@settings(seeded, max_examples=25)
@given(ROWS, LAYOUTS, st.sampled_from([None, ".", ","]))
def test_excel(rows, layout, usual):
    book = openpyxl.Workbook()
    for row in grid(rows, lambda x: x, **layout):
        book.active.append(row)
    book.save(file := io.BytesIO())
    check(file.getvalue(), rows, usual_decimal=usual)


@settings(seeded, max_examples=25)
@given(ROWS, st.sampled_from(["str", "category", "object"]), st.booleans())
def test_parquet(rows, kind, indexed):
    frame = pd.DataFrame(rows, columns=["task", "x", "label"]).astype({"task": kind, "x": float})
    check((frame.set_index("task") if indexed else frame).to_parquet(), rows)
