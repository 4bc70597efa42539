"""`ldr predict` gives the same file and the same words, wherever the chunks' borders fall."""

import gzip
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest

from ldr.cli import inputs, predict, prediction_file, terminal
from ldr.cli.settings import NewRows, Predict
from ldr.data.io import blocks
from ldr.errors import LDRError
from ldr.fitted.model import FittedModel
from tests.support import fit, table

ROWS = 240
NUMBERS = [f"z{i}" for i in range(5)]
FRAME = table().assign(
    task=lambda rows: rows["task"].replace({"t0": "7", "t1": "007", "t2": "12"}),
    day=pd.date_range("2024-01-01", periods=ROWS).strftime("%d/%m/%Y"),
    site=np.resize(["a", "b", "c"], ROWS),
    **dict(zip(NUMBERS, np.random.default_rng(0).normal(size=(5, ROWS)).round(2), strict=True)),
)
LATE = FRAME.index >= 200
# The first twelve days of each month come first, and show neither the day nor the month.
DAYS = pd.Series(sorted(pd.date_range("2024-01-01", periods=ROWS), key=lambda day: day.day))


@pytest.fixture(scope="module")
def model():
    return fit(FRAME, steps=2, draws=1, data={"groups": ["site"]}).fitted


@pytest.fixture
def predicted(model, monkeypatch, capsys):
    """What the command writes and prints, with blocks of so many bytes; and its chunks' rows."""

    def run(path, out="p.csv", size=1 << 30, model=model, **data):
        chunks, original = [], FittedModel.predict_table

        def counting(self, table, *others, **named):
            chunks.append(len(table))
            return original(self, table, *others, **named)

        with monkeypatch.context() as patch, terminal.warnings_shown():
            patch.setattr(blocks, "BLOCK_BYTES", size)
            patch.setattr(inputs, "model", lambda _: model)
            patch.setattr(FittedModel, "predict_table", counting)
            capsys.readouterr()
            predict.run(Predict(run="run", data=NewRows(path, **data), out=out))
        read = partial(pd.read_csv, sep="\t" if ".tsv" in out else ",", dtype={"task": str})
        return (pd.read_parquet if ".parquet" in out else read)(out), capsys.readouterr(), chunks

    return run


def assert_streams(predicted, path, out="p.csv", **settings):
    whole, said, one = predicted(path, out, **settings)
    streamed, also_said, chunks = predicted(path, out, 9000, **settings)
    assert len(one) == 1 < len(chunks)
    pd.testing.assert_frame_equal(streamed, whole, rtol=1e-12, atol=1e-12, check_categorical=False)
    assert also_said == said
    return streamed, said


def text(frame=FRAME, **options):
    return frame.to_csv(index=False, **options)


def late(column, cells, early=None):
    """With other cells in the last rows, and perhaps in the rest."""
    return FRAME.assign(**{column: np.where(LATE, cells, early or FRAME[column].astype(str))})


TEXTS = {
    "decimal commas": text(sep=";", decimal=",").encode(),
    "a mark that only the last rows show": text(late("x1", "0,5", "1,234")).encode(),
    "marks of both kinds": text(FRAME.assign(x1=["1.5", "1.234"] * 60 + ["0,5"] * 120)).encode(),
    "a column that begins empty": text(late("x1", "0.5", " ")).encode(),
    "windows only at the end": text(late("task", "é"), lineterminator="\r\n").encode("cp1252"),
    "utf-16": text(late("task", "\N{GRINNING FACE}"), sep="\t").encode("utf-16"),
    "gzip, a title and a mark": gzip.compress(f"Export\n\n{text()}\x1a".encode("utf-8-sig")),
    "quoted line breaks": text(FRAME.assign(note='a,"b"\n\n5" c\r\nd')).encode(),
    "joined files": (text() + ",,\n# more\n" + text()).replace("\n", "\r").encode(),
    "another form of dates": text(FRAME.assign(day=DAYS.dt.strftime("%m-%d-%Y"))).encode(),
    "a nameless column": text(FRAME.assign(**{" ": 1})).encode(),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_is_read_in_blocks_as_it_is_whole(predicted, name):
    Path("rows.csv").write_bytes(TEXTS[name])
    assert_streams(predicted, "rows.csv")


@pytest.mark.parametrize("out", ["p.tsv", "p.csv.gz", "p.parquet"])
def test_every_kind_of_output_has_what_python_predicts(predicted, model, out):
    FRAME.to_csv("rows.csv", index=False)
    found, _ = assert_streams(predicted, "rows.csv", out)
    pd.testing.assert_frame_equal(found, model.predict(FRAME), check_dtype=False)


@pytest.mark.parametrize("ids", [["a,b", 'c"'], ["a\rb", None], np.float32([0.1, np.nan])])
def test_text_is_written_as_pandas_writes_it(ids):
    numbers = np.random.default_rng(0).normal(size=(2, 40)) * 10.0 ** np.arange(-20, 20)
    odd = {"task": ids, "std": [-0.0, np.nan], "upper": [2.0, np.inf], "known": True}
    rows = pd.DataFrame(numbers).add_prefix("x").assign(**odd)
    expected = rows.to_csv(index=False, quoting=terminal.quoting(rows))
    prediction_file.write(Path("p.csv"), iter([rows]))
    assert Path("p.csv").read_bytes() == expected.encode()


def records(path):
    """The first have no x1, and ids that are numbers."""
    early = FRAME[~LATE].drop(columns="x1").assign(task=2**60 + 1)
    lines = (x.to_json(orient="records", lines=True) for x in (early, FRAME[LATE]))
    Path(path).write_text("".join(lines))


def categories(path):
    """Each part has its own, and the second has more than one byte can number."""
    Path(path).mkdir()
    for number, ids in enumerate((FRAME["task"], FRAME.index.astype(str))):
        part = pyarrow.Table.from_pandas(FRAME).drop_columns("task")
        part = part.append_column("task", pyarrow.array(ids).dictionary_encode())
        pyarrow.parquet.write_table(part, f"{path}/{number}.parquet")


MOMENTS = pd.Timestamp("2024-01-01") + pd.to_timedelta(LATE.astype(int), "h")
TYPED = {
    "rows.jsonl": records,
    "rows.feather": FRAME.to_feather,
    "partitions": partial(FRAME.to_parquet, partition_cols=["task"]),
    "categories": categories,
    "index.parquet": FRAME.drop(columns="task").rename_axis("task").to_parquet,
    "gaps.parquet": FRAME.assign(task=np.where(LATE, None, True)).to_parquet,
    "moments.parquet": FRAME.assign(task=MOMENTS, day=DAYS).to_parquet,
}


@pytest.mark.parametrize("path", TYPED)
def test_typed_columns_keep_one_type(predicted, path):
    TYPED[path](path)
    out = "p.csv" if "moments" in path else "p.parquet"
    assert_streams(predicted, path, out, missing_task="skip")


def test_warnings_and_totals_come_once_with_the_counts_of_the_file(predicted, model, caplog):
    rows = late("task", "new").assign(site=np.where(FRAME.index % 8, "a", "other"))
    rows.loc[::4, ["x2", *NUMBERS]] = 1e6
    rows.loc[LATE, ["x1", "colour"]] = 1e6, "mauve"
    rows.to_csv("rows.csv", index=False)
    _, said = assert_streams(predicted, "rows.csv")
    assert "'x1': 40 of 240 rows" in said.err and "'x2': 60 of 240 rows" in said.err
    assert "also in 3 more columns: 'z3', 'z4', 'colour'" in said.err
    assert "40 are for new tasks" in said.out and "'site' is new in 30 rows" in said.out
    caplog.clear()
    model.predict("rows.csv")
    assert said.err.splitlines() == [f"Warning: {message}" for message in caplog.messages]


def test_skipped_rows_may_fill_several_blocks(predicted):
    FRAME.to_csv("rows.csv", index=False)
    assert predicted("rows.csv", size=6000, skip_rows=150)[0]["task"].equals(
        predicted("rows.csv")[0]["task"][150:].reset_index(drop=True)
    )
    assert predicted("rows.csv", size=6000, skip_rows=ROWS)[0].shape == (0, 7)


SWAPPED = FRAME.assign(day=DAYS.dt.strftime("%m/%d/%Y"))
BAD = {
    "row 201 .*'high' is not a number": text(late("x2", "high")).encode(),
    "row 241: 2 cells under a header": f"{text()}a,b\n".encode(),
    "row 241: a quote is not closed": f'{text()}{"," * 12}"a\nb\n'.encode(),
    "row 97 .*is not a date of the form": text(SWAPPED).encode(),
    "could separate decimals or thousands": text(
        late("x1", "1.234", "1").assign(**dict.fromkeys(["x2", *NUMBERS], 1)), sep=";"
    )
    .replace("1.234", "1,234")
    .encode(),
    "Cannot read rows.csv": gzip.compress(text().encode())[:-100],
    "is not a text table": text().encode() + b"\x81\x00",
}


@pytest.mark.parametrize("message", BAD)
def test_a_late_mistake_names_its_row_and_leaves_the_earlier_output(predicted, message):
    Path("rows.csv").write_bytes(BAD[message])
    Path("p.csv").write_text(earlier := "task,prediction,std,lower,upper,known_task\n")
    for size in (1 << 30, 4000):
        with pytest.raises(LDRError, match=message):
            predicted("rows.csv", size=size)
    assert Path("p.csv").read_text() == earlier and len([*Path().iterdir()]) == 2


def test_a_count_of_one_chunks_bad_cells_is_given_as_the_least(predicted):
    FRAME.assign(x1="high").to_csv("rows.csv", index=False)
    for size, count in ((1 << 30, "239"), (6000, r"at least \d+")):
        with pytest.raises(LDRError, match=rf"row 1 \(and {count} more\)"):
            predicted("rows.csv", size=size)


def test_the_bar_runs_once_through_all_the_rows(predicted, monkeypatch):
    told = []

    @contextmanager
    def bars():
        yield lambda _: lambda *progress: told.append(progress)

    monkeypatch.setattr(terminal, "progress_bars", bars)
    FRAME.to_csv("rows.csv", index=False)
    predicted("rows.csv", size=6000)
    assert told == sorted(told) and told[-1] == (ROWS, ROWS) and len(told) > 2
    assert {total for _, total in told} == {ROWS}


@pytest.mark.parametrize(
    ("layout", "numbers"), [({"labels": ["a", "b"]}, 1 + 2 * 4), ({"classes": "a"}, 1 + 2)]
)
def test_a_chunk_has_fewer_rows_where_every_task_answers(predicted, monkeypatch, layout, numbers):
    rows = FRAME[["x1"]].assign(a=FRAME["label"], b=1 - FRAME["label"])
    rows = rows.drop(columns="b") if "classes" in layout else rows
    model = fit(rows, steps=2, draws=1, data=layout).fitted
    rows.to_csv("rows.csv", index=False)
    whole, said, _ = predicted("rows.csv", model=model)
    monkeypatch.setattr(predict, "_CHUNK_NUMBERS", 100 * numbers)
    cut, also_said, chunks = predicted("rows.csv", model=model)
    pd.testing.assert_frame_equal(cut, whole, rtol=1e-12)
    assert chunks == [80, 80, 80] and also_said == said
