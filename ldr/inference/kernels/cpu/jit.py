"""Compiling kernels at their first use, and keeping them on disk for every later process."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core import event
from numba.core.caching import FunctionCache

log = logging.getLogger(__name__)

# Kernels allocate nothing, so they can do without Numba's reference counts.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
# The kernels also take constants from the reference code beside them.
_HERE = Path(__file__).parent
_FILES = [*_HERE.glob("*.py"), *_HERE.parents[1].glob("*.py")]
_FILES += [_HERE.parent / "polynomials.py", _HERE.parents[2] / "likelihoods" / "mixture.py"]
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_FILES))).hexdigest()


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled function that Python calls. It releases the GIL."""
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    try:
        compiled._cache = _Cache(function)
    except RuntimeError:  # Numba found no folder that it may write to
        _say(_UNCACHED)
    return compiled


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled function that only kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


class _Cache(FunctionCache):
    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        """Numba would not notice a change to a helper in another file."""
        return *super()._index_key(signature, codegen), _SOURCES

    def load_overload(self, signature: Any, context: Any) -> Any:
        """A file that was cut short, or that names another release's classes, counts as none."""
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling can raise any kind
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Without the lock, two processes can file different code under one name."""
        try:
            with FileLock(Path(self.cache_path, "kernels.lock")):
                super().save_overload(signature, compiled)
        except Exception:  # the cache only saves time, so its failure stops nothing
            _say(_UNCACHED)


class _Announcer(event.Listener):
    def on_start(self, started: event.Event) -> None:
        # It hears of the user's functions too, and one made by `exec` has no module.
        if (started.data["dispatcher"].py_func.__module__ or "").startswith(__package__):
            _say(_COMPILING)

    def on_end(self, ended: event.Event) -> None:
        pass


_COMPILING = "Compiling kernels for this processor. That is done once, and takes some seconds."
_UNCACHED = (
    "The compiled kernels cannot be saved, so each process compiles them again. "
    "Set NUMBA_CACHE_DIR to a folder that you can write to."
)


@cache
def _say(message: str) -> None:
    """Once in a process. Python shows no record below a warning unless it is asked to."""
    log.warning(message, extra={"title": "Note"})


event.register("numba:compile", _Announcer())
