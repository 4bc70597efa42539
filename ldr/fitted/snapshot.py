"""A model's files as they were at one moment, whatever is done to its folder then or later.

No file is mapped, because a mapping shows later writes, and kills the process if the file shrinks.
"""

import json
import logging
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from ldr.errors import LDRError
from ldr.files import CHECKPOINT, PREVIOUS_RUN, displaced

log = logging.getLogger(__name__)

FOLDER, MANIFEST = "model", "model.json"

_SMALL_BYTES = 1 << 26
_SELDOM_NEEDED = ("heads-", "memory.", "marks.")

Result = TypeVar("Result")


@dataclass(frozen=True)
class StoredFile:
    """A safetensors file's `content`, or the means to read it later."""

    path: Path
    complete: bool
    content: bytes | None = None
    descriptor: int | None = None
    """Kept open, so that the file outlives its name."""

    @classmethod
    def at(cls, path: Path, deferred: bool) -> "StoredFile":
        """A `deferred` file is not read yet."""
        with path.open("rb") as file:
            path = path.absolute()  # the working folder may change
            complete = _is_complete(file)
            if not deferred:
                file.seek(0)
                return cls(path, complete, file.read())
            if not _may_stay_open(file.fileno()):
                return cls(path, complete)
            stored = cls(path, complete, descriptor=(descriptor := os.dup(file.fileno())))
        weakref.finalize(stored, os.close, descriptor)
        return stored

    def read(self) -> bytes:
        """Unless it was read at once, the file may have been changed, so check what this gives."""
        if self.content is not None:
            return self.content
        if self.descriptor is None:
            return self.path.read_bytes()
        # Threads and forked processes share the descriptor's position, which this does not use.
        return os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        """A descriptor means nothing to a copy."""
        return StoredFile, (self.path, self.complete, self.read())


class Snapshot(NamedTuple):
    """The files of one save."""

    folder: Path
    manifest: bytes
    files: dict[str, StoredFile]


def take(directory: Path) -> Snapshot:
    """Of the model in a run."""
    snapshot = _undisturbed(_read, directory)
    if snapshot.folder == directory / PREVIOUS_RUN / FOLDER:
        log.warning(
            f"The command that was to replace {directory} has not finished, "
            f"so the model in {directory / PREVIOUS_RUN} is used."
        )
    return snapshot


def manifest_of(directory: Path) -> bytes:
    """The one that `take` would find."""
    return _undisturbed(lambda folder: (folder / MANIFEST).read_bytes(), directory)


def _undisturbed(read: Callable[[Path], Result], directory: Path) -> Result:
    """A reader may be unable to write, so it takes no lock, and begins again after any save."""
    while True:
        before = _locate(directory)
        try:
            result = read(before.folder) if before else None
        except OSError as error:
            if _locate(directory) == before:
                raise LDRError(f"{error.filename} is unreadable: {error.strerror}.") from error
            continue
        if _locate(directory) != before:
            continue
        if result is None:
            raise LDRError(_why_none(directory))
        return result


class _Place(NamedTuple):
    folder: Path
    stamp: tuple[int, int, int]
    """Differs between any two saves."""


def _locate(run: Path) -> _Place | None:
    # A save displaces a model before it puts the next in its place, and may be killed in between.
    folders = [each for x in (run, run / FOLDER) for each in (x, displaced(x), x)]
    if not (run / CHECKPOINT).exists():
        folders.append(run / PREVIOUS_RUN / FOLDER)
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError):
            found = (folder / MANIFEST).stat()
            return _Place(folder, (found.st_ino, found.st_mtime_ns, found.st_ctime_ns))
    return None


def _read(folder: Path) -> Snapshot:
    manifest = (folder / MANIFEST).read_bytes()
    paths = sorted(path for path in folder.iterdir() if path.suffix == ".safetensors")
    seldom = {path for path in paths if path.name.startswith(_SELDOM_NEEDED)}
    large = sum(path.stat().st_size for path in seldom) > _SMALL_BYTES
    files = {path.name: StoredFile.at(path, large and path in seldom) for path in paths}
    return Snapshot(folder, manifest, files)


def _why_none(directory: Path) -> str:
    if (directory / CHECKPOINT).exists():
        return (
            f"{directory} holds an unfinished run, which resume=true continues. "
            f"Any run that it is replacing waits in its {PREVIOUS_RUN} folder."
        )
    state = "holds no model" if directory.exists() else "does not exist"
    return f"{directory} {state}. Name the folder that `ldr train` wrote."


def _is_complete(file: BinaryIO) -> bool:
    """Whether it is as long as its header says. safetensors would map it to find out."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, size)))
        ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
        return size == 8 + length + max(ends, default=0)
    except (ValueError, LookupError, TypeError, AttributeError):
        return False


def _may_stay_open(descriptor: int) -> bool:
    """Not on Windows, where it would stop a save; nor once half of the descriptors are in use."""
    return hasattr(os, "pread") and descriptor < os.sysconf("SC_OPEN_MAX") // 2
