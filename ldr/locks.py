"""One writer at a time in a run's folder. The system releases a lock however its holder ends."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ldr.errors import LDRError

_LOCK, _QUEUE = ".lock", ".queue.lock"


@contextmanager
def locked(folder: Path, queue: bool = False) -> Iterator[None]:
    """Hold `folder`, or refuse if another writer does. It is not created for nothing.

    Writers that `queue` wait for one another, though not for the rest, which may take hours.
    """
    with ExitStack() as stack:
        try:
            for each in (*reversed(folder.parents), folder):
                if not each.exists():
                    stack.callback(_remove_if_empty, each)
            if queue:
                stack.enter_context(_holding(folder / _QUEUE, wait=True))
            stack.enter_context(_holding(folder / _LOCK, wait=False))
        except Timeout:
            raise LDRError(
                f"Another run is using {folder}. Try again when it has ended, or write elsewhere."
            ) from None
        except OSError as error:
            raise LDRError(f"Cannot write a run in {folder}: {error.strerror}.") from error
        yield


@contextmanager
def _holding(path: Path, wait: bool) -> Iterator[None]:
    """A holder removes the file as it leaves, so a lock counts only if its file is still there."""
    lock = FileLock(path, blocking=wait)
    while not lock.is_locked:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            lock.acquire()
            if not _is_at(file.fileno(), path):
                lock.release()
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes no open file
            path.unlink()
        lock.release()


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
