"""Paths, and writes that either finish or leave what was there."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ldr.errors import LDRError

CHECKPOINT, PREVIOUS_RUN = "last.ckpt", "previous-run"

_NAME_LENGTH = 40  # so that a draft's name is never too long


def expand(path: str | Path) -> Path:
    """Expand ~ and, unlike `Path.expanduser`, take an unknown ~name as typed."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or a flat folder, which then becomes `target`.

    It lies beside the target, because a rename is atomic only within one file system. Only the
    holder of a lock may replace a folder.
    """
    draft = _draft(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for file in draft.iterdir() if draft.is_dir() else [draft]:
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        if draft.is_dir() and target.is_dir():  # a folder cannot be renamed over a full one
            target.rename(displaced(target))
        draft.replace(target)
    except OSError as error:
        raise LDRError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            remove(draft)
        with suppress(OSError):
            _settle(target)


def displaced(target: Path) -> Path:
    """Where a folder waits, whole, for the moment that it takes to put another in its place."""
    return target.parent / f".{target.name[:_NAME_LENGTH]}.ldr-old"


def recover(target: Path) -> None:
    """Undo or finish what a killed writer left. No other may be at work."""
    _settle(target)
    for draft in target.parent.glob(f".{target.name[:_NAME_LENGTH]}.{'[0-9a-f]' * 32}.tmp"):
        with suppress(OSError):  # NFS removes no folder with a file that is open
            remove(draft)


def _settle(target: Path) -> None:
    """Put a displaced folder back; or, if it has been replaced, remove it as a draft."""
    if not (old := displaced(target)).is_dir():
        return
    if target.exists():
        remove(old.rename(_draft(target)))
    else:
        old.rename(target)


def _draft(target: Path) -> Path:
    return target.with_name(f".{target.name[:_NAME_LENGTH]}.{uuid.uuid4().hex}.tmp")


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
