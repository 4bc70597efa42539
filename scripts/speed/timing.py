"""Clocks, synthetic tasks and the row of a report."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

ROOT = Path(__file__).resolve().parents[2]

# A child's peak starts from its parent's size, so a small process stands between.
_METER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.check_call(sys.argv[1:])
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Figure(NamedTuple):
    what: str
    ours: str
    beside: str
    result: str


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    started = now()
    for _ in range(repeats):
        work()
    return (now() - started) / repeats


def in_turn(rounds: int, *timers: Callable[[], float]) -> list[float]:
    """Each timer's median. They take turns, so that a busy spell falls on all of them."""
    times = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def process(
    *words: str, root: Path = ROOT, variables: dict[str, str] | None = None, **options: Any
) -> tuple[Cost, str]:
    """The wall time and peak resident memory of `python WORDS`, and what it printed.

    It imports `ldr` from the checkout at `root`.
    """
    paths = [str(root), str(ROOT / "scripts"), os.environ.get("PYTHONPATH", "")]
    variables = (
        os.environ | (variables or {}) | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    )
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", _METER, sys.executable, "-P", *words]
    printed = subprocess.check_output(command, text=True, env=variables, **options).splitlines()
    elapsed, peak = map(float, printed.pop().split())
    return Cost(elapsed, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)), "\n".join(
        printed
    )


def commands_on(what: str, path: Path, folder: Path, device: str, *later: str) -> Iterator[Figure]:
    """The cost of `ldr train` on a table, into `folder/run`, and of `later` commands."""
    data, run = f"data.path={path}", folder / "run"
    settings = {
        "train": [data, f"out={run}", f"trainer.accelerator={device}"],
        "predict": [data, f"run={run}", f"out={folder}/predictions.parquet"],
        "evaluate": [data, f"run={run}", f"out={folder}/scores"],
        "validate": [data, f"out={folder}/validation", f"trainer.accelerator={device}"],
        "explain": [f"run={run}", f"out={folder}/explanation"],
        "plan": [f"run={run}", f"out={folder}/plan"],
    }
    for name in ("train", *later):
        cost, _ = process("-m", "ldr", name, *settings[name])
        yield Figure(
            f"{what}: `ldr {name}`", f"{cost.seconds:.0f} s", "", f"{cost.gigabytes:.2f} GB"
        )


def tasks(lengths: Sequence[int] | np.ndarray, inputs: int) -> dict[str, np.ndarray]:
    """Arrays of binary tasks, each a random head on four shared tanh features."""
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    x = rng.standard_normal((len(task), inputs), np.float32)
    features = np.tanh(x @ rng.normal(0, 1.5 * inputs**-0.5, (inputs, 4)).astype(np.float32))
    heads = 1.5 * rng.standard_normal((len(lengths), 4), np.float32)
    logits = np.einsum("ij,ij->i", features, heads[task])
    return {"task": task, "x": x, "label": (rng.logistic(logits) > 0).astype(np.int8)}


def table(lengths: Sequence[int], inputs: int) -> pd.DataFrame:
    """The same tasks, with a column for each input."""
    columns = tasks(lengths, inputs)
    return pd.DataFrame(columns.pop("x")).add_prefix("x").assign(**columns)
