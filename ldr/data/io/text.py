"""A file's text. Libraries decompress and decode it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from ldr.data import limits
from ldr.errors import LDRError

_BLOCK_BYTES = 1 << 24
_ZIP = "PK\x03\x04"
_END_OF_FILE = "\x1a"  # as old DOS tools mark it
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# A table is not prose. Judged by its letters, valid UTF-8 can lose to Windows-1252.
_UNJUDGED: Any = {"steps": 1, "chunk_size": 1, "threshold": inf, "preemptive_behaviour": False}


def read_text(path: Path) -> str:
    """Decompressed and decoded."""
    limits.check_bytes(path, path.stat().st_size)
    packed, size = path.read_bytes(), 0
    with _decompressed(io.BytesIO(packed), path) as file:  # measured first, in little memory
        while block := file.read(_BLOCK_BYTES):
            limits.check_bytes(path, size := size + len(block))
    with _decompressed(io.BytesIO(packed), path) as file:
        data = file.read()
    text = from_bytes(data, cp_isolation=_ENCODINGS, **_UNJUDGED).best()
    if text is None or _is_binary(str(text)):
        raise _not_text(path)
    return str(text).rstrip(_END_OF_FILE)


def is_longer(path: Path, size: int) -> bool:
    """Whether it has more bytes than this, once decompressed."""
    with path.open("rb") as packed, _decompressed(packed, path) as file:
        return len(file.read(size + 1)) > size


def encoding_of(path: Path) -> str:
    """That which `read_text` would find. Even the file's last byte can rule out UTF-8."""
    for encoding in _ENCODINGS:
        with suppress(UnicodeError):
            blocks = text_blocks(path, encoding, 1 << 20)
            if _is_binary(next(blocks)):
                break
            for _ in blocks:
                pass
            return encoding
    raise _not_text(path)


def text_blocks(path: Path, encoding: str, size: int) -> Iterator[str]:
    """The text of `read_text`, about `size` characters at a time. The last block is never short."""
    with path.open("rb") as packed, _decompressed(packed, path) as file:
        decoded = io.TextIOWrapper(file, encoding, newline="")
        text = decoded.read(size).removeprefix("\ufeff")
        while len(following := decoded.read(size // 4)) == size // 4:
            yield text
            text = following + decoded.read(size - len(following))
        yield (text + following).rstrip(_END_OF_FILE)


@contextmanager
def _decompressed(packed: IO[bytes], path: Path) -> Iterator[Any]:
    from xopen import xopen  # a machine that only runs the CUDA tests may lack it

    try:
        with xopen(packed, "rb", threads=0) as file:
            yield file
    except (LDRError, MemoryError, UnicodeError):
        raise
    except Exception as error:  # each kind of compression has an error of its own
        raise LDRError(f"Cannot read {path}: {error}") from error


def _is_binary(text: str) -> bool:
    return "\0" in text[:1024] or text.startswith(_ZIP)


def _not_text(path: Path) -> LDRError:
    return LDRError(
        f"{path} is not a text table in UTF-8, UTF-16 or Windows-1252. If it is an archive, or "
        "a spreadsheet that is old, locked, damaged or not Excel's, save the table as .xlsx, "
        "CSV or Parquet."
    )
