"""Measure the figures of docs/groups.md.

python scripts/benchmark_groups.py published FOLDER [--folds 1 2 3 4 5]
python scripts/benchmark_groups.py coverage

FOLDER holds Sigrist's wages, spotify and imdb as Parquet files, with the columns task, label and
fold. The rows whose fold is k are that fold's test rows.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

import ldr

GROUPS = {"wages": [], "spotify": ["album_id", "playlist_id", "subgenre_id"], "imdb": ["type_id"]}


def published(folder: Path, folds: list[int]) -> None:
    for name, groups in GROUPS.items():
        table, errors = pd.read_parquet(folder / f"{name}.parquet"), []
        x, y = table.drop(columns=["fold", "label"]), table["label"]
        for fold in folds:
            test, started = table["fold"] == fold, time.process_time()
            model = ldr.LDRRegressor("task", groups=groups).fit(x[~test], y[~test])
            seconds = time.process_time() - started
            errors.append(np.mean((model.predict(x[test]) - y[test]) ** 2))
            print(
                f"{name}, fold {fold}: MSE {errors[-1]:.4g}, {seconds:.0f} CPU seconds", flush=True
            )
        print(f"{name}: mean MSE {np.mean(errors):.4g}", flush=True)


def coverage() -> None:
    """400 tasks of 12 rows, in 80 schools and crossed with 300 items of unequal popularity."""
    for seed in range(3):
        rng, task = np.random.default_rng(seed), np.repeat(np.arange(400), 12)
        item = rng.choice(300, len(task), p=rng.dirichlet(np.ones(300)))
        x = pd.DataFrame({"task": task, "item": item, "school": task % 80})
        x[["x1", "x2"]] = rng.standard_normal((len(task), 2))
        truth = {"item": rng.normal(0, 0.8, 300), "school": rng.normal(0, 0.6, 80)}
        intercept, slope = rng.normal(0, 0.5, (2, 400))
        z = intercept[task] + slope[task] * x["x1"] + np.tanh(2 * x["x2"])
        z += sum(effects[x[name]] for name, effects in truth.items())
        for estimator, y in (
            (ldr.LDRRegressor, z + rng.standard_normal(len(z))),
            (ldr.LDRClassifier, z + rng.logistic(size=len(z)) > 0),
        ):
            model = estimator("task", groups=list(truth), random_state=seed).fit(x, y).model_
            for name, effects in truth.items():
                found = model.group_effects.loc[name]
                true = effects[found.index.astype(int)]
                covered = ((found["lower"] < true) & (true < found["upper"])).mean()
                scales = f"s.d. {model.group_scales[name]:.2f} for {true.std():.2f}"
                print(f"{model.schema.likelihood.name}, {name}: {covered:.1%} covered, {scales}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["published", "coverage"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--folds", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    if arguments.study == "coverage":
        coverage()
    elif arguments.folder:
        published(arguments.folder, arguments.folds)
    else:
        parser.error("published needs the FOLDER of the tables")


if __name__ == "__main__":
    main()
