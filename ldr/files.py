"""Paths, and writes that either finish or leave what was there."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ldr.errors import LDRError

_NAME_LENGTH = 40  # so that a draft's name is never too long


def expand(path: str | Path) -> Path:
    """Expand ~ and, unlike `Path.expanduser`, take an unknown ~name as typed."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or a flat folder, which then becomes `target`.

    It lies beside the target, because a rename is atomic only within one file system.
    """
    draft = target.with_name(f".{target.name[:_NAME_LENGTH]}.{uuid.uuid4().hex}.tmp")
    previous = draft.with_suffix(".old")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for file in draft.iterdir() if draft.is_dir() else [draft]:
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        if draft.is_dir() and target.is_dir():  # a folder cannot be renamed over a full one
            target.rename(previous)
        draft.replace(target)
        remove(previous)
    except OSError as error:
        raise LDRError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            if previous.exists() and not target.exists():
                previous.rename(target)
            remove(draft)


def remove_drafts(target: Path) -> None:
    """Those that a killed writer left. No other may be at work."""
    for draft in target.parent.glob(f".{target.name[:_NAME_LENGTH]}.{'[0-9a-f]' * 32}.tmp"):
        remove(draft)


def write_text(target: Path, text: str) -> None:
    """Atomically, in UTF-8."""
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
