"""Runs kernels on as many cores as torch may use."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy as np
import torch

Job = TypeVar("Job")
Result = TypeVar("Result")

_FEWEST_JOBS = 3  # below which waking the threads costs more than they save
_MOST_THREADS = 8  # a job holds the GIL between its kernels, so more would only queue for it


def each(work: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
    """The results in order, so that sums over them do not depend on the number of threads."""
    quiet = np.errstate(all="ignore")(work)  # a chain that diverges is dealt with by the sampler
    threads = min(torch.get_num_threads(), _MOST_THREADS)
    if threads == 1 or len(jobs) < _FEWEST_JOBS:
        return map(quiet, jobs)
    return _pool(threads, os.getpid()).map(quiet, jobs)


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, and so needs a pool of its own."""
    return ThreadPoolExecutor(threads, "ldr")
