"""How the memory of `ldr predict` grows with the file. Every run has a process of its own."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from speed.timing import Cost, Figure, process, table

_INPUTS, _TASKS, _ROWS = 16, 500, 500_000


def _predicted(rows: pa.Table, suffix: str, folder: str) -> tuple[Cost, int]:
    """And the bytes of the file. A Parquet file is one row group, which is the hardest case."""
    path = Path(folder, f"rows{suffix}")
    if suffix == ".csv":
        pyarrow.csv.write_csv(rows, path)
    else:
        pyarrow.parquet.write_table(rows, path, row_group_size=len(rows))
    words = f"run={folder}/run", f"data.path={path}", f"out={folder}/predictions{suffix}"
    return process("-m", "ldr", "predict", *words)[0], path.stat().st_size


def streaming(device: str) -> Iterator[Figure]:
    """The default model, briefly trained, on rows whose tasks come in no order."""
    rows = table([_ROWS // _TASKS] * _TASKS, _INPUTS).sample(frac=1, random_state=0)
    once = pa.Table.from_pandas(rows, preserve_index=False)
    with tempfile.TemporaryDirectory() as folder:
        rows[: 40 * _TASKS].to_parquet(path := Path(folder, "train.parquet"), index=False)
        words = f"data.path={path}", f"out={folder}/run", f"trainer.accelerator={device}"
        process("-m", "ldr", "train", *words, "trainer.max_steps=100")
        _predicted(once[:10_000], ".csv", folder)  # so that compiling counts for neither size
        for name, suffix in (("CSV", ".csv"), ("Parquet", ".parquet")):
            small, _ = _predicted(once, suffix, folder)
            large, size = _predicted(pa.concat_tables([once] * 10), suffix, folder)
            yield Figure(
                f"`ldr predict` on {10 * _ROWS:,} rows, {size / 1e9:.2f} GB of {name}",
                f"{large.gigabytes:.2f} GB, {large.seconds:.0f} s",
                f"{small.gigabytes:.2f} GB, {small.seconds:.0f} s for {_ROWS:,} rows",
                f"{large.gigabytes / small.gigabytes:.2f}x the memory",
            )
