"""Running out of memory, which each library reports in its own way."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ldr.errors import LDRError

# What torch, the system's loader and Python's threads say in place of a MemoryError.
_EXHAUSTED = re.compile(
    "allocate memory|not enough memory|out of memory|bad_alloc|bad allocation"
    "|failed to map segment|can't start new thread|Failed to launch worker thread",
    re.IGNORECASE,
)


class _AdvisedError(LDRError):
    """It has the remedy of the innermost work, which knows best."""


@contextmanager
def memory_advice(work: str, remedy: str) -> Iterator[None]:
    """Turns running out of memory into an error that names the remedy."""
    try:
        yield
    except _AdvisedError:
        raise
    except Exception as error:
        if not is_exhaustion(error):
            raise
        where = "GPU" if _on_gpu(error) else "machine"
        said = f"{str(error).rstrip('.')}. " if isinstance(error, LDRError) else ""
        raise _AdvisedError(f"{said}The {where} ran out of memory {work}. {remedy}") from error


def is_exhaustion(error: BaseException) -> bool:
    """Whether the error, or its cause, is a lack of memory."""
    # Our own messages quote the user's text, which may say anything.
    says_so = not isinstance(error, LDRError) and _EXHAUSTED.search(str(error))
    if says_so or isinstance(error, MemoryError) or _on_gpu(error):
        return True
    return error.__cause__ is not None and is_exhaustion(error.__cause__)


def _on_gpu(error: BaseException) -> bool:
    """By name, since a command may fail before it has imported torch."""
    return type(error).__name__ == "OutOfMemoryError"
