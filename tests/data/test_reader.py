"""A table gives the same tensors however it was saved."""

import gzip
import io
from contextlib import nullcontext
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import torch

from ldr.data.io.reader import read_table
from ldr.data.layouts import layout_of
from ldr.errors import LDRError
from tests.support import prepared, table

FRAME = table(4, 8, numeric=True).replace({"red": "rouge foncé"})
FRAME.loc[[1, 9], "x1"] = None
FRAME.loc[[2], "colour"] = None


def text(frame=FRAME, **options):
    return frame.to_csv(**{"index": False} | options)


def excel(sheets, **options):
    with pd.ExcelWriter(file := io.BytesIO()) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, **{"index": False} | options)
    return file.getvalue()


SAVED = {
    "plain": text().encode(),
    "semicolons and decimal commas": text(sep=";", decimal=",").encode(),
    "tabs": text(sep="\t").encode(),
    "bom": text().encode("utf-8-sig"),
    "utf-16": text(sep="\t").encode("utf-16"),
    "windows": text(lineterminator="\r\n").encode("cp1252"),
    "carriage returns": text(lineterminator="\r").encode(),
    "titles": f"Export, March\n,,,,,\n\n{text()}".encode(),
    "blank rows": text().replace("\nt1", "\n\n,,,,,\nt1").encode(),
    "trailing columns": text().replace("\n", ",,\n").encode(),
    "spaces": text().replace(",", " , ").encode(),
    "capitals": text(FRAME.rename(columns=str.upper)).replace("train", "Train").encode(),
    "index": text(index=True).encode(),
    "spelt missing": text(na_rep="N/A").encode(),
    "a total": f"{text()}Total,,1,2,,1500\n".encode(),
    "commas after the rows only": text().replace("\n", ",\n").replace(",\n", "\n", 1).encode(),
    "a comma after the header only": text().replace("\n", ",\n", 1).encode(),
    "R's row numbers": text(FRAME.set_axis(FRAME.index + 1), index=True)[1:].encode(),
    "a title about the task": f"Task,credit risk,,,,\n{text()}".encode(),
    "joined files": text(FRAME[:16]).encode() + text(FRAME[16:]).encode(),
    "spaces before quotes": text(quoting=1).replace('","', '", "').encode(),
    "quoted": text(quoting=1).encode(),
    "gzip": gzip.compress(text().encode()),
    "excel": excel({"rows": FRAME}),
    "excel with notes": excel({"notes": FRAME[["x1"]], "rows": FRAME}, startrow=3, index=True),
    "parquet": FRAME.to_parquet(),
    "parquet with an index": FRAME.set_index("task").to_parquet(),
}


def read(content, **options):
    Path("table").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table("table", **options)


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_tasks(form):
    expected, actual = (prepared(t) for t in (read_table(FRAME), read(SAVED[form])))
    assert (
        actual.task_ids == expected.task_ids
        and actual.schema.likelihood == expected.schema.likelihood
    )
    torch.testing.assert_close(actual.train.inputs, expected.train.inputs)
    torch.testing.assert_close(actual.train.labels, expected.train.labels)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["é", "Größe", "µ°±½", "€\u2019…", "coding: cp1252 é"])
def test_text_is_decoded_however_little_it_looks_like_prose(word, encoding):
    found = read(f"{word},task\n{word},a\n".encode(encoding))
    assert found.names[0] == found.text(word).item() == word


def test_a_partitioned_parquet_folder():
    FRAME.to_parquet("parts", partition_cols=["task"])
    assert prepared("parts").task_ids == ["t0", "t1", "t2", "t3"]


@pytest.mark.parametrize("ids", [["007", "7"], pd.array([7, 10], "Int64")])
def test_a_partitions_name_is_text_and_stray_files_are_passed_over(ids):
    pd.DataFrame({"task": ids, "x": [1, 2]}).to_parquet("dt=1", partition_cols=["task"])
    for name in ("_SUCCESS", "README.md"):
        Path("dt=1", name).write_text("done")
    found = read_table("dt=1")
    assert sorted(layout_of().task_ids(found)) == sorted(map(str, ids)) and len(found.names) == 2


@pytest.mark.parametrize(
    ("later", "message"),
    [({"task": ["007"]}, "does not fit.*task"), ({"split": ["test"]}, "columns 'split'"), ({}, "")],
)
def test_the_parts_of_a_parquet_folder_must_agree(later, message):
    Path("parts").mkdir()
    pd.DataFrame({"task": [7], "x": [1], "note": [None]}).to_parquet("parts/0.parquet")
    pd.DataFrame({"task": [8], "x": [2.5], "note": ["a"]} | later).to_parquet("parts/1.parquet")
    with pytest.raises(LDRError, match=message) if message else nullcontext():
        assert read_table("parts").numbers("x")[0].tolist() == [1, 2.5]


def test_a_typed_decimal_is_never_thousands():
    content = pd.DataFrame({"task": ["a"], "x": [Decimal("1.250")]}).to_parquet()
    assert read(content, usual_decimal=",").numbers("x")[0].tolist() == [1.25]


@pytest.mark.parametrize(
    ("content", "usual"),
    [
        ("task;x\na;950\na;1.200\n", None),
        ("task;version;w;x\na;1.2;2,5;1,250\n", None),
        ("task,x\na,1.250\n", ","),
        ("task;x\na;1,250\n", "."),
    ],
)
def test_signs_that_disagree_about_the_decimal_mark_are_refused(content, usual):
    with pytest.raises(LDRError, match=r"data\.decimal"):
        read(content, usual_decimal=usual)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d%b%Y", "%m/%d/%Y %I:%M %p"])
def test_a_stray_word_among_dates_is_reported_with_its_row(form):
    frame = FRAME.assign(split="train", day=pd.date_range("2022-01-01", periods=32).strftime(form))
    frame.loc[3, "day"] = "-"
    day = next(f for f in prepared(frame).schema.features if f.name == "day")
    assert day.centre == pytest.approx(18993 + (496 - 3) / 31)
    frame.loc[7, "day"] = "unknown"
    with pytest.raises(LDRError, match="'day', row 8: 'unknown' is not a date"):
        prepared(frame)


def test_a_note_in_most_cells_does_not_make_numbers_into_categories():
    frame = table().astype({"x1": str})
    frame.loc[100:, "x1"] = "not measured"
    with pytest.raises(LDRError, match=r"'x1', row 101 .* 'not measured' is not a number"):
        prepared(frame)


def test_a_task_whose_labels_are_all_minus_signs_is_kept():
    dataset = prepared(read("x,A,B\n1,+,-\n2,-,-\n3,+,-\n"), labels=["A", "B"])
    assert dataset.train.lengths.tolist() == [3, 3]


def test_every_spelling_of_a_split():
    rows = "".join(f"a,1,{split}\n" for split in ("Train", "val", "valid", " Validation", "test"))
    found = layout_of().examples(read(f"task,label,split\n{rows}")).splits
    assert list(found) == ["train", "val", "val", "val", "test"]


def test_a_workbook_with_two_tables_needs_its_sheet_named():
    with pytest.raises(LDRError, match=r"'March', 'April', as in data\.path=table/March"):
        read(excel({"March": FRAME, "April": FRAME[:5]}))
    assert len(read_table("table/april")) == 5
    with pytest.raises(LDRError, match="no sheet 'May'"):
        read_table("table/May")


def test_a_workbooks_cells_are_read_as_they_are_shown():
    book = openpyxl.Workbook()
    book.active.append(["task", "x", "share", "day", "note"])
    book.active.append([7, 1.234, 0.07, datetime(2024, 2, 1), 'a,"b"\nc'])
    book.active.append([1.234, 2.345, 0.5, datetime(2024, 2, 2, 12)])
    book.active["A2"].number_format = "000"
    book.active["C2"].number_format = book.active["C3"].number_format = "0%"
    book.save("book.xlsx")
    found = read_table("book.xlsx", usual_decimal=",")
    assert list(layout_of().task_ids(found)) == ["007", "1.234"]
    assert [found.numbers(name)[0].tolist() for name in ("x", "share")] == [[1.234, 2.345], [7, 50]]
    assert list(found.text("day")) == ["2024-02-01", "2024-02-02T12:00:00"]
    assert list(found.text("note")) == ['a,"b"\nc', ""]


def test_task_ids_are_text_as_typed():
    ids = ["007", "7", "NA", "1.10", "1.1", "null"]
    assert list(layout_of().task_ids(read("task,x\n" + "".join(f"{i},1\n" for i in ids)))) == ids


def test_typed_ids_match_the_same_digits_in_text():
    big = 2**60 + 1
    for ids in ([7, big], pd.array([7, big], "Int64"), pd.Categorical([7, big])):
        found = layout_of().task_ids(read(pd.DataFrame({"task": ids}).to_parquet()))
        assert list(found) == ["7", str(big)]
    assert list(layout_of().task_ids(read_table(pd.DataFrame({"task": [7.0, 7.5]})))) == [
        "7",
        "7.5",
    ]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "(2.5)", "$3", "4%", "\u22125"], [1234.5, -2.5, 3, 4, -5]),
        (["1.234,5", "2,5", "1 000"], [1234.5, 2.5, 1000]),
        (["2.5-", "\uff11\uff12", "1\u202f000"], [-2.5, 12, 1000]),
        (["1,234", "1,234,567"], [1234, 1234567]),
    ],
)
def test_numbers_as_spreadsheets_write_them(cells, expected):
    values, unparseable = read("task;x\n" + "".join(f"a;{cell}\n" for cell in cells)).numbers("x")
    assert values.tolist() == expected and not unparseable.any()


def test_one_columns_commas_do_not_rescale_another():
    content = 'task,x,tags\na,0.542,"1,2"\na,3.245,"3,4"\na,2.5,"line\nbreak, too"\n'
    assert read(content).numbers("x")[0].tolist() == [0.542, 3.245, 2.5]


def test_later_tables_are_read_with_the_training_tables_decimal_mark():
    schema = prepared(read(SAVED["semicolons and decimal commas"])).schema
    Path("later").write_text("task;x\na;5.200\n")
    assert schema.read("later").numbers("x")[0].tolist() == [5200]


def test_a_doubtful_comma_is_refused_until_it_is_settled():
    content = "task;x\na;1,234\n"
    with pytest.raises(LDRError, match=r"'1,234'.*data\.decimal"):
        read(content)
    assert [read(content, decimal=mark).numbers("x")[0][0] for mark in ",."] == [1.234, 1234]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"task,x,x\na,1,2\n", "more than one column named 'x'"),
        (b"task,x\na,1\nb,2,3\nc,4\n", "row 2: 3 cells under a header of 2"),
        (b"task,x,y\na,1,2\nb,2\n", "row 2: 2 cells"),
        (b'task,x\na,1\nb,"2\nc,3\n', "row 2: a quote is not closed"),
        (b'task,x\na,"1\nb,2\nc,"3\nd,4\n', "row 1: a quote is not closed"),
        (b'task,n,y\ra,"x,0\rb,"y,1\rc,z,1\r', "row 1: a quote is not closed"),
        (b"task,x\n#a,1\n#b,2,3\n#c,4\n", "row 2: 3 cells"),
        (b"PK\x03\x04", "spreadsheet"),
        (b"\x89PNG\0\0", "not a text table"),
        (SAVED["gzip"][:50], "Cannot read"),
        (SAVED["parquet"][:200], "Cannot read"),
        (SAVED["excel"][:2000], "damaged"),
        (SAVED["excel"].replace(b"sheet1.xml", b"sheet1.xmm", 1), "Cannot read the workbook"),
    ],
    ids=range(14),
)
def test_a_bad_file_is_refused_by_its_cause(content, message):
    with pytest.raises(LDRError, match=message):
        read(content)
