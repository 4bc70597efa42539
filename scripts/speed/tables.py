"""Default fits and predictions on a folder of tables, each in a process of its own."""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import pandas as pd

from ldr import LDRModule, TaskDataModule
from ldr.training import defaults, runner
from speed.timing import ROOT, Figure, commands_on, now, process, seconds

_SEEDS = range(3)
_PEERS = ("GPBoost mixed", "LightGBM")


def _measure(path: str, seed: str) -> dict[str, float]:
    """It uses nothing that the first release lacks, so that any checkout can be measured."""
    table = pd.read_csv(path)
    test = table[table["split"] == "test"]

    def fit(steps: int | None) -> tuple[LDRModule, TaskDataModule, float]:
        module, data = LDRModule(seed=int(seed)), TaskDataModule(table, seed=int(seed))
        started = now()  # before the architecture, for which the rows are screened
        steps = steps or defaults.steps(data.stream, module.architecture_for(data))
        runner.fit(module, data, None, accelerator="cpu", max_steps=steps, logger=False)
        return module, data, now() - started

    fit(2)  # so that imports and the loading of kernels are not timed
    module, data, fitting = fit(None)
    predicting = statistics.median(seconds(lambda: module.fitted.predict(test)) for _ in range(5))
    loss = module.trainer.test(module, data, verbose=False)[0]["test/log_loss"]
    return {"fit": fitting, "predict": predicting, "rows": len(test), "log loss": loss}


def _paths(folder: Path) -> list[Path]:
    needed = {"task", "split", "label"}
    return [p for p in sorted(folder.glob("*.csv")) if needed <= set(pd.read_csv(p, nrows=0))]


def _runs(path: Path, *checkouts: Path) -> list[pd.DataFrame]:
    """For each checkout, a row for each seed. The checkouts take turns."""
    rows = [
        [json.loads(process(__file__, str(path), str(seed), root=root)[1]) for root in checkouts]
        for seed in _SEEDS
    ]
    return [pd.DataFrame(list(column)) for column in zip(*rows, strict=True)]


def _fitted(runs: pd.DataFrame) -> str:
    loss = runs["log loss"]
    return f"{runs['fit'].median():.3g} s to {loss.mean():.4f} (s.d. {loss.std():.4f})"


def peers(device: str, folder: Path) -> Iterator[Figure]:
    """A peer's time includes its search over settings, which `ldr` does without."""
    from peers import log_loss

    for library in ("gpboost", "lightgbm"):  # or the first table's times would include this
        import_module(library)
    for path in _paths(folder):
        (ours,) = _runs(path, ROOT)
        for name in _PEERS:
            table, started = pd.read_csv(path), now()
            loss, elapsed = log_loss(name, table, 0), now() - started
            beside, ratio = f"{elapsed:.3g} s to {loss:.4f}, {name}", elapsed / ours["fit"].median()
            yield Figure(f"fitting {path.stem}", _fitted(ours), beside, f"{ratio:.1f}x as fast")
        rate = ours["rows"][0] / ours["predict"].median()
        yield Figure(
            f"predicting {path.stem}",
            f"{ours['predict'].median():.3g} s",
            "",
            f"{rate:,.0f} rows a second",
        )


def commands(device: str, folder: Path) -> Iterator[Figure]:
    """The commands themselves, on their defaults."""
    later = "evaluate", "validate", "explain", "plan"
    for path in _paths(folder):
        with tempfile.TemporaryDirectory() as scratch:
            yield from commands_on(path.stem, path, Path(scratch), device, *later)


def versus(device: str, folder: Path, other: Path) -> Iterator[Figure]:
    """Beside another checkout of `ldr`."""
    speedups = []
    for path in _paths(folder):
        ours, theirs = _runs(path, ROOT, other.resolve())
        ratios = theirs.median() / ours.median()
        speedups.append(ratios["fit"])
        yield Figure(
            f"fitting {path.stem}", _fitted(ours), _fitted(theirs), f"{ratios['fit']:.1f}x as fast"
        )
        times = (f"{runs['predict'].median():.3g} s" for runs in (ours, theirs))
        yield Figure(f"predicting {path.stem}", *times, f"{ratios['predict']:.1f}x as fast")
    yield Figure(
        "fitting, the geometric mean", "", "", f"{statistics.geometric_mean(speedups):.1f}x as fast"
    )


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
