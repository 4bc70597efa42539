"""Files beyond the limits are refused in little memory, and large inputs go to a mapped file."""

import gzip
import resource
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch

from ldr.data import limits, storage
from ldr.data.io.reader import read_table
from ldr.errors import LDRError
from tests.processes import Child
from tests.support import fit, prepared, table

_SPARE_BYTES, _BOMB_BYTES = 400_000_000, 600_000_000


def write_files():
    """Each file's name, and a part of its refusal."""
    Path("wide.csv").write_text("task" + ",x" * 500_000 + "\na" + ",1" * 500_000)
    Path("cell.csv").write_text(f"task,note\na,b\nb,{'x' * 200_000}\n")
    Path("quote.csv").write_text('task,note\na,"' + "b,1\n" * 10_000_000)
    Path("line.csv").write_text("x" * 5_000_000)
    Path("bomb.csv.gz").write_bytes(gzip.compress(b"a,1\n" * 2_500_000) * 70)
    with Path("sparse.csv").open("wb") as file:
        file.truncate(_BOMB_BYTES + 1)
    for name, entry in (("bomb.xlsx", "xl/workbook.xml"), ("bomb.npz", "x.npy")):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr(entry, b"")
            archive.infolist()[0].file_size = _BOMB_BYTES + 1
    Path("parts").mkdir()
    constant = pd.DataFrame(np.zeros((1_000_000, 10), np.int8)).add_prefix("x").to_parquet()
    for number in range(limits.CELLS // 10_000_000 + 1):
        Path(f"parts/{number}.parquet").write_bytes(constant)
    too_long = dict.fromkeys(("quote.csv", "line.csv"), "longer than 100,000 characters")
    bombs = ("bomb.csv.gz", "sparse.csv", "bomb.xlsx", "bomb.npz")
    return (
        too_long
        | dict.fromkeys(bombs, "0.6 GB once decompressed")
        | {
            "wide.csv": "more than 50,000 columns",
            "cell.csv": "column 'note', row 2: a cell is longer",
            "parts": "4,000,000,000 cells",
        }
    )


def refused_under_a_cap(expected):
    limits.BYTES = _BOMB_BYTES  # still more than there is room for, and sooner reached
    read_table("parts/0.parquet")  # Arrow reserves its address space at first use
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    cap = pages * resource.getpagesize() + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    for name, message in expected.items():
        with pytest.raises(LDRError, match=message):
            read_table(name)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
def test_a_file_beyond_a_limit_is_refused_under_a_cap_on_memory():
    status, printed = Child(refused_under_a_cap, write_files()).ended()
    assert status == 0, printed


def print_growth(path):
    """Of resident memory, which counts what Arrow and torch allocate as well as Python."""
    pyarrow.set_cpu_count(2)  # each thread has buffers of its own
    prepared("small.csv")  # so that imports and thread pools count for no size
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    prepared(path)
    print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of a process")
@pytest.mark.parametrize("shape", [(400_000, 10), (2000, 1000)], ids=["tall", "wide"])
@pytest.mark.slow
def test_below_the_limits_reading_takes_a_few_times_the_files_size(shape):
    x = pd.DataFrame(np.random.default_rng(0).integers(10_000, 100_000, shape)).add_prefix("x")
    x = x.assign(task=x.index // 4, label=x.index % 2)
    x.to_csv("large.csv", index=False)
    x.iloc[:100, -4:].to_csv("small.csv", index=False)
    status, printed = Child(print_growth, "large.csv").ended()
    assert status == 0, printed
    assert 1 < int(printed.split()[-1]) / Path("large.csv").stat().st_size < 15


def test_rare_levels_are_merged_with_a_warning_and_too_many_in_all_are_refused(caplog, monkeypatch):
    frame = read_table(table(40, 100).assign(code=[f"c{i // 2}" for i in range(4000)]))
    assert prepared(frame).schema.features[-1].width == 1024
    assert "1,024 commonest of its 2,000 levels" in caplog.text
    monkeypatch.setattr(limits, "LEVELS", 1000)
    with pytest.raises(LDRError, match=r"1,027 levels in all.*data\.ignore, such as 'code'"):
        prepared(frame)


def test_inputs_in_a_mapped_file_give_the_same_model_and_leave_nothing(monkeypatch, tmp_path):
    frame = table()
    expected = fit(frame, steps=5).fitted.predict(frame)
    monkeypatch.setattr(storage, "_LARGEST_IN_MEMORY", 100)
    monkeypatch.setattr(storage, "scratch_folder", lambda: tmp_path)
    assert isinstance(storage.allocate(100, 3).base, np.memmap)
    assert fit(frame, steps=5).fitted.predict(frame).equals(expected) and not any(
        tmp_path.iterdir()
    )


def test_without_a_disk_they_stay_in_memory(monkeypatch, caplog):
    expected = prepared(table()).train.inputs
    monkeypatch.setattr(storage, "_LARGEST_IN_MEMORY", 100)
    monkeypatch.setattr(storage, "scratch_folder", lambda: Path("absent"))
    assert torch.equal(prepared(table()).train.inputs, expected)
    assert "TMPDIR" in caplog.text
