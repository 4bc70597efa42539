"""A file's text. Libraries decompress and decode it."""

import io
from math import inf
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from ldr.data import limits
from ldr.errors import LDRError

_BLOCK_BYTES = 1 << 24
_ZIP = b"PK\x03\x04"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# A table is not prose. Judged by its letters, valid UTF-8 can lose to Windows-1252.
_UNJUDGED: Any = {"steps": 1, "chunk_size": 1, "threshold": inf, "preemptive_behaviour": False}


def read_text(path: Path) -> str:
    """Decompressed and decoded."""
    from xopen import xopen  # a machine that only runs the CUDA tests may lack it

    limits.check_bytes(path, path.stat().st_size)
    packed, size = path.read_bytes(), 0
    try:
        with xopen(io.BytesIO(packed), "rb", threads=0) as file:  # measured first, in little memory
            while block := file.read(_BLOCK_BYTES):
                limits.check_bytes(path, size := size + len(block))
        with xopen(io.BytesIO(packed), "rb", threads=0) as file:
            data = file.read()
    except LDRError:
        raise
    except Exception as error:  # each kind of compression has an error of its own
        raise LDRError(f"Cannot read {path}: {error}") from error
    text = from_bytes(data, cp_isolation=_ENCODINGS, **_UNJUDGED).best()
    if text is None or "\0" in str(text)[:1024] or data.startswith(_ZIP):
        raise LDRError(
            f"{path} is not a text table in UTF-8, UTF-16 or Windows-1252. If it is an archive, or "
            "a spreadsheet that is old, locked, damaged or not Excel's, save the table as .xlsx, "
            "CSV or Parquet."
        )
    return str(text).rstrip("\x1a")  # the end-of-file mark of old DOS tools
