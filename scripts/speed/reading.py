"""How the time to read and code a CSV file grows with its size."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ldr.data.dataset import prepare
from ldr.data.io.reader import read_table
from ldr.settings import DataSettings
from speed.timing import Figure, in_turn, seconds, table

_ROWS_A_TASK = 10
_SHAPES = (((100_000, 16), (1_000_000, 16)), ((1000, 1000), (1000, 10_000)))


def _read_seconds(path: Path) -> float:
    return seconds(lambda: prepare(read_table(path), DataSettings(path)))


def reading(device: str) -> Iterator[Figure]:
    for pair in _SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            paths = Path(folder, "small.csv"), Path(folder, "large.csv")
            for path, (rows, width) in zip(paths, pair, strict=True):
                table([_ROWS_A_TASK] * (rows // _ROWS_A_TASK), width).to_csv(path, index=False)
            small, large = in_turn(3, *(partial(_read_seconds, path) for path in paths))
        fewer, more = (f"{rows:,} rows of {width:,} features" for rows, width in pair)
        beside, result = f"{small:.3g} s for {fewer}", f"{large / small:.1f}x"
        yield Figure(f"reading {more}", f"{large:.3g} s", beside, result)
