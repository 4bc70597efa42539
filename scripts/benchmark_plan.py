"""Back-test `ldr plan`: forecast from a part of the data, train on the whole, and compare.

python scripts/benchmark_plan.py teachers WORK
python scripts/benchmark_plan.py tables WORK FOLDER

Runs, forecasts and refits are kept in WORK, and used again. Every run of a case is scored on the
same test rows. Each forecast is shown as it is with `refits=false`, and as the refits correct it.
"""

import argparse
import io
import pickle
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import ldr
from ldr.cli import main as command
from ldr.cli import refits
from ldr.data.teacher import Teacher
from ldr.evaluation.scores import evaluate
from ldr.planning import check
from ldr.planning.correction import corrected
from ldr.planning.forecast import Forecast, forecast, too_thin
from ldr.planning.rows import known_tasks

_TEST_ROWS = 6000
_TEACHER_PURCHASES = ((4, 1), (1, 4), (1, 1.5))
_LIKELIHOODS = {"visits": "negative_binomial", "soup": "ordinal"}  # which `auto` cannot tell
_ROLES = ("trials", "exposure", "event")
_SHARES = (1 / 4, 1 / 2, 2 / 3)


class Case(NamedTuple):
    name: str
    before: Path
    after: dict[tuple[float, float], Path]
    """By how many times the tasks, and the rows of each, were multiplied."""


class Measured(NamedTuple):
    forecast: Forecast
    check: check.Check | None
    changes: dict[tuple[float, float], pd.Series]
    """In each test row's log loss."""
    seconds: tuple[float, float]
    """Of the forecast, and of the refits."""


def trained(table: pd.DataFrame, run: Path, *words: str) -> Path:
    if not (run / "metrics.json").exists():
        run.parent.mkdir(parents=True, exist_ok=True)
        table.to_parquet(path := run.with_name(f"{run.name}.parquet"))
        with redirect_stdout(io.StringIO()):
            words = "train", f"data.path={path}", f"out={run}", "overwrite=true", *words
            assert command(list(words)) == 0
    return run


def teachers(work: Path, seeds: range) -> Iterator[Case]:
    for seed in seeds:
        rng = np.random.default_rng([seed, 1])
        tasks, rows = round(16 * 8 ** rng.random()), 2 * round(4 * 6 ** rng.random())
        inputs, hidden, features = map(int, rng.integers((4, 4, 2), (21, 17, 5)))
        teacher = Teacher(4 * tasks, 4 * rows, _TEST_ROWS // tasks, inputs, hidden, features)
        table, _ = teacher.sample(seed)
        task, row = pd.factorize(table["task"])[0], table.groupby("task").cumcount()
        test = (table["split"] == "test") & (task < tasks)
        runs = {
            (n, m): trained(
                table[test | (task < n * tasks) & (row < m * rows)], work / f"{seed}-{n}-{m}"
            )
            for n, m in ((1, 1), *_TEACHER_PURCHASES)
        }
        name = f"{seed}: {tasks} x {rows}, {inputs}-{hidden}-{features}"
        yield Case(name, runs.pop((1, 1)), runs)


def tables(work: Path, folder: Path) -> Iterator[Case]:
    for path in sorted(folder.glob("*.csv")):
        table, rng = pd.read_csv(path), np.random.default_rng(0)
        if "label" not in table or "split" not in table:
            continue
        words = [f"likelihood={_LIKELIHOODS.get(path.stem, 'auto')}"]
        words += [f"data.{role}={role}" for role in _ROLES if role in table]
        whole, train = trained(table, work / path.stem, *words), table["split"] == "train"
        if ldr.load(whole).schema.likelihood.outputs > 1:
            continue
        ids = table["task"].unique()
        some = table["task"].isin(rng.permutation(ids)[: round(len(ids) / 4)])
        order = pd.Series(rng.random(len(table)))[train].groupby(table["task"])
        for share in _SHARES:  # the least that leaves enough rows a task for a forecast
            kept = (order.rank(pct=True) <= share + 1e-9) | (order.rank() == 1)
            if kept.sum() >= 1.5 * len(ids):
                break
        few = ~train | kept.reindex(table.index, fill_value=False)
        for part, kept, factors in (
            ("tasks", some, (len(ids) / round(len(ids) / 4), 1.0)),
            ("rows", few, (1.0, train.sum() / (train & few).sum())),
        ):
            before = trained(table[kept], work / f"{path.stem}-{part}", *words)
            yield Case(f"{path.stem}, from some {part}", before, {factors: whole})


def measured(case: Case) -> Measured | None:
    if (kept := case.before.with_name(f"{case.before.name}.pickle")).exists():
        return pickle.loads(kept.read_bytes())
    model = ldr.load(case.before)
    if reason := too_thin(model):
        print(f"{case.name}: {reason}")
        return None
    table = model.schema.read(case.before.with_name(f"{case.before.name}.parquet"))
    now = evaluate(model, table).rows["log_loss"]
    changes = {
        k: evaluate(ldr.load(x), table).rows["log_loss"] - now for k, x in case.after.items()
    }
    real, started = known_tasks(model, table), time.process_time()
    found, checked, halfway = forecast(model, real, backwards=True), None, time.process_time()
    if not check.obstacle(model, real):
        checked = check.measure(model, real, found, refits.like(model, case.before, seed=0))
    result = Measured(found, checked, changes, (halfway - started, time.process_time() - halfway))
    kept.write_bytes(pickle.dumps(result))
    return result


def outcomes(case: Case) -> Iterator[dict[str, Any]]:
    if not (found := measured(case)):
        return
    quick = found.forecast
    forecasts = {False: quick, True: corrected(quick, found.check) if found.check else quick}
    for (tasks, rows), changes in found.changes.items():
        for refitted, each in forecasts.items():
            value, lower, upper = each.change(tasks, rows)
            yield (
                {"case": case.name, "purchase": f"{tasks:.2g}x tasks, {rows:.2g}x rows"}
                | {"forecast": value, "lower": lower, "upper": upper, "real": changes.mean()}
                | {"covered": lower <= changes.mean() <= upper, "changes": changes}
                | {"refits": refitted, "seconds": sum(found.seconds[: 1 + refitted])}
            )


def summarise(results: pd.DataFrame) -> None:
    error = (results["forecast"] - results["real"]).abs().mean()
    width, seconds = (results["upper"] - results["lower"]).mean(), results["seconds"].mean()
    print(
        f"covered {results['covered'].sum()} of {len(results)}; mean width {width:.4f}; "
        f"mean error {error:.4f}; {seconds:.0f} CPU seconds a plan"
    )


def compare_purchases(results: pd.DataFrame) -> None:
    """Two purchases really differ if the gap between them is over two standard errors."""
    errors = (results["forecast"] - results["real"]).abs()
    by_purchase = results.assign(error=errors).groupby("purchase", sort=False)
    print(by_purchase[["forecast", "real", "error", "covered"]].mean().round(4))
    (tasks, first), *others = by_purchase
    for rows, second in others:
        gaps = [a - b for a, b in zip(first["changes"], second["changes"], strict=True)]
        real = np.array([gap.mean() for gap in gaps])
        differ = np.abs(real) > 2 * np.array([gap.sem() for gap in gaps])
        right = (first["forecast"].to_numpy() < second["forecast"].to_numpy()) == (real < 0)
        print(
            f"{tasks} against {rows}: right in {right[differ].sum()} of the {differ.sum()} that "
            f"differ, of which tasks win {(real[differ] < 0).sum()}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", choices=["teachers", "tables"])
    parser.add_argument("work", type=Path)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 20), metavar=("FROM", "TO"))
    arguments = parser.parse_args()
    if arguments.cases == "teachers":
        cases = teachers(arguments.work, range(*arguments.seeds))
    else:
        cases = tables(arguments.work, arguments.folder)
    results = pd.DataFrame([outcome for case in cases for outcome in outcomes(case)])
    for refitted, some in results.groupby("refits"):
        print(f"\nrefits={str(refitted).lower()}")
        print(some.drop(columns=["changes", "refits"]).round(4).to_string(index=False))
        summarise(some)
        if arguments.cases == "teachers":
            compare_purchases(some)


if __name__ == "__main__":
    main()
