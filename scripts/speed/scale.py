"""How time and memory grow with the data. Every run has a process of its own."""

import json
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback

from ldr import LDRModule, TaskDataModule, load
from ldr.training import runner
from speed.timing import Figure, commands_on, now, process, table, tasks

_INPUTS = 16
_SIZES = {
    "base": [16] * 10_000,
    "10x the tasks": [16] * 100_000,
    "10x the rows": [160] * 10_000,
    "even": [108] * 10_000,
    "skewed": [1_000_000] + [8] * 10_000,
}


class _Marks(Callback):
    def on_train_start(self, *_: Any) -> None:
        self.first = now()

    def on_train_batch_end(self, *_: Any) -> None:
        self.last = now()


def _measure(size: str, device: str) -> dict[str, float]:
    """Steps enough for one pass, were the rows spread evenly; then the final pass on one draw."""

    def fit(lengths: list[int]) -> tuple[float, float]:
        data, marks = TaskDataModule(tasks(lengths, _INPUTS), batch_rows=8192), _Marks()
        module, steps = (
            LDRModule(hidden=32, features=8, draws=1, chains=1),
            sum(lengths) // 8192 + 2,
        )
        settings = {"accelerator": device, "logger": False, "callbacks": [marks]}
        runner.fit(module, data, None, max_steps=steps, **settings)
        return marks.last - marks.first, now() - marks.last

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

    fit([4] * 4)  # so that imports and first calls count for neither size
    before = peak()
    epoch, heads = fit(_SIZES[size])
    return {"an epoch": epoch, "the final pass": heads, "memory": peak() - before}


def _compared(size: str, other: str, device: str, beside: dict) -> Iterator[Figure]:
    for name, value in _in_a_process(size, device).items():
        unit, result = "MB" if name == "memory" else "s", f"{value / beside[name]:.2f}x"
        ours, theirs = f"{value:.3g} {unit}", f"{beside[name]:.3g} {unit}, {other}"
        yield Figure(f"{name}, {size}", ours, theirs, result)


def _in_a_process(size: str, device: str) -> dict[str, float]:
    return json.loads(process("-m", "speed.scale", size, device)[1])


def growth(device: str) -> Iterator[Figure]:
    base = _in_a_process("base", device)
    for size in ("10x the tasks", "10x the rows"):
        yield from _compared(size, "10,000 tasks of 16 rows", device, base)


def skew(device: str) -> Iterator[Figure]:
    yield from _compared("skewed", "even", device, _in_a_process("even", device))


def million(device: str) -> Iterator[Figure]:
    """The commands themselves, on their defaults."""
    with tempfile.TemporaryDirectory() as folder:
        path, run = Path(folder, "rows.parquet"), Path(folder, "run")
        table([16] * 1_000_000, _INPUTS).to_parquet(path)
        yield from commands_on("a million tasks", path, Path(folder), device, "predict")
        size = sum(file.stat().st_size for file in (run / "model").iterdir())
        yield Figure("a million tasks: the model on disk", "", "", f"{size / 1e9:.2f} GB")


def crossed(device: str) -> Iterator[Figure]:
    """A million numeric rows of 100,000 tasks, crossed with 50,000 levels, on the defaults."""
    rng, rows = np.random.default_rng(1), table([10] * 100_000, _INPUTS)
    level, effects = rng.integers(50_000, size=len(rows)), 0.5 * rng.standard_normal(50_000)
    label = rows["label"] + effects[level] + 0.5 * rng.standard_normal(len(rows))
    with tempfile.TemporaryDirectory() as folder:
        path, run = Path(folder, "rows.parquet"), Path(folder, "run")
        rows.assign(item=level, label=label).to_parquet(path)
        words = f"data.path={path}", "data.groups=[item]", f"trainer.accelerator={device}"
        cost, _ = process("-m", "ldr", "train", *words, f"out={run}")
        model = load(run)
        found, scale = model.group_effects.loc["item"], model.group_scales["item"]
    truth = effects[found.index.astype(int)]
    covered = ((found["lower"] < truth) & (truth < found["upper"])).mean()
    yield Figure("crossed: `ldr train`", f"{cost.seconds:.0f} s", "", f"{cost.gigabytes:.2f} GB")
    yield Figure("crossed: the levels' s.d.", f"{scale:.3f}", "0.5", f"{covered:.1%} covered")


def large_report(device: str) -> Iterator[Figure]:
    """Each task has 8 training rows and 8 test rows."""
    with tempfile.TemporaryDirectory() as folder:
        path, rows = Path(folder, "rows.parquet"), table([16] * 100_000, _INPUTS)
        rows.assign(split=np.where(rows.index % 2, "test", "train")).to_parquet(path)
        yield from commands_on("100,000 tasks", path, Path(folder), device, "evaluate", "explain")
        size = Path(folder, "scores", "report.html").stat().st_size
        yield Figure("100,000 tasks: the report on disk", "", "", f"{size / 1e6:.1f} MB")


def wide_report(device: str) -> Iterator[Figure]:
    """The explanation of 200 tasks of 50 rows, with 1,000 features."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        table([50] * 200, 1000).to_parquet(path)
        yield from commands_on("1,000 features", path, Path(folder), device, "explain")
        size = Path(folder, "explanation", "report.html").stat().st_size
        yield Figure("1,000 features: the report on disk", "", "", f"{size / 1e6:.1f} MB")


def beyond_memory(device: str) -> Iterator[Figure]:
    """The limit is on all memory that no file backs, which is what the system cannot take back."""
    rows, width, limit = 500_000, 2048, 2_500_000_000
    with tempfile.TemporaryDirectory() as folder:
        small = tasks([100] * (rows // 100), _INPUTS)
        wide = np.lib.format.open_memmap(f"{folder}/x.npy", "w+", np.float32, (rows, width))
        for start in range(0, rows, 10_000):
            wide[start : start + 10_000] = np.tile(
                small["x"][start : start + 10_000], width // _INPUTS
            )
        for name in ("task", "label"):
            np.save(f"{folder}/{name}.npy", small[name])
        words = [f"data.path={folder}", f"out={folder}/run", "trainer.accelerator=cpu"]
        cost, _ = process(
            *("-m", "ldr", "train", *words, "trainer.max_steps=100", "hyperposterior.draws=1"),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
        )
    what, beside = (
        f"100 steps on a {wide.nbytes / 1e9:.1f} GB array",
        f"a limit of {limit / 1e9} GB",
    )
    yield Figure(what, f"{cost.seconds:.0f} s", beside, "trains")


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
