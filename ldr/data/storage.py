"""Where encoded inputs are kept: in memory or, if they are large, in a memory-mapped file."""

import logging
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

_LARGEST_IN_MEMORY = 1 << 31


def allocate(rows: int, width: int) -> NDArray[np.float32]:
    """The system caches as much of a mapped file as fits, so it is slower only when it must be."""
    size = 4 * rows * width
    if size <= _LARGEST_IN_MEMORY:
        return np.empty((rows, width), np.float32)
    folder = scratch_folder()
    try:
        with tempfile.TemporaryFile(dir=folder) as file:  # gone with its mapping
            if shutil.disk_usage(folder).free < size:
                raise OSError("there is not enough room")
            if hasattr(os, "posix_fallocate"):  # or a disk that fills up would end the process
                os.posix_fallocate(file.fileno(), 0, size)
            return np.asarray(np.memmap(file, np.float32, "w+", shape=(rows, width)))
    except OSError as error:
        log.warning(
            f"{size / 1e9:.1f} GB of inputs stay in memory, because they cannot go in {folder}: "
            f"{error}. Set TMPDIR to a folder on a larger disk."
        )
        return np.empty((rows, width), np.float32)


def scratch_folder() -> Path:
    """For large temporary files. /tmp is often itself in memory."""
    usual = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if usual else tempfile.gettempdir())
