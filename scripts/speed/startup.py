"""How long a command takes when there is next to nothing to do."""

import tempfile
from collections.abc import Iterator
from functools import partial

from ldr.data.teacher import Teacher
from speed.timing import Figure, in_turn, process


def startup(device: str) -> Iterator[Figure]:
    def wall(*words: str) -> float:
        return process(*words)[0].seconds

    with tempfile.TemporaryDirectory() as folder:
        Teacher(tasks=10, rows=5, test_rows=5).sample(0)[0].to_csv(f"{folder}/a.csv", index=False)
        path = f"data.path={folder}/a.csv"
        wall("-m", "ldr", "train", path, f"out={folder}/run", "trainer.max_steps=50")
        predict = ["-m", "ldr", "predict", f"run={folder}/run", path, f"out={folder}/p.csv"]
        commands = ["-m", "ldr", "--help"], predict, ["-c", "import torch, pandas"]
        usage, ours, bare = in_turn(7, *(partial(wall, *words) for words in commands))
    yield Figure("`ldr --help`", f"{usage:.2f} s", "", f"{usage:.2f} s")
    what, beside = "`ldr predict` on 100 rows", f"{bare:.2f} s to import torch and pandas"
    yield Figure(what, f"{ours:.2f} s", beside, f"{ours / bare:.2f}x")


def compiling(device: str) -> Iterator[Figure]:
    """The demo with an empty cache of kernels, and again with what that left."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["train", f"out={folder}/run", "overwrite=true", f"trainer.accelerator={device}"]
        caches = {"NUMBA_CACHE_DIR": f"{folder}/numba", "TRITON_CACHE_DIR": f"{folder}/triton"}
        first, second = (
            process("-m", "ldr", *words, variables=caches)[0].seconds for _ in range(2)
        )
    beside, result = f"{second:.3g} s the second time", f"{first - second:.0f} s to compile"
    yield Figure("the first `ldr train`", f"{first:.3g} s", beside, result)
