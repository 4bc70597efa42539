"""Measure, on fresh teacher environments, what only a known truth can show.

coverage   how often the 90% interval holds a test row's true probability
sharing    hard, soft and no sharing as the tasks' LDRs move apart
adapt      a fifth of the tasks left out and then adapted, against training with them
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import ldr

# Few inputs and long tasks, so that a task has the rows to show how it deviates.
_SMALL = ["data.tasks=100", "data.rows=96", "data.inputs=6", "data.hidden=6", "data.features=2"]


def train(out: str, *settings: str) -> ldr.FittedModel:
    command = [sys.executable, "-m", "ldr", "train", f"out={out}", *settings]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return ldr.load(out)


def adapt(*settings: str) -> None:
    """On the built-in teacher, or on the binary table that data.path names."""
    with tempfile.TemporaryDirectory() as out:
        whole = train(f"{out}/whole", *settings)
        part = train(f"{out}/part", "data.holdout_tasks=0.2", *settings)
        path = dict(word.split("=", 1) for word in settings).get("data.path")
        rows = (
            pd.read_csv(path, dtype={"task": str})
            if path
            else pd.read_parquet(f"{out}/whole/teacher.parquet")
        )
        new = rows[~rows["task"].isin(part.tasks.index)]
        started = time.perf_counter()
        adapted = part.adapt(new)
        seconds, test = time.perf_counter() - started, new[new["split"] == "test"]

        def losses(model: ldr.FittedModel, scored: pd.DataFrame = test) -> pd.Series:
            chance = (1 - scored["label"] - model.predict(scored)["prediction"]).abs()
            return (-np.log(chance)).groupby(scored["task"]).mean()

        after, trained = losses(adapted), losses(whole)
        gap = {"difference": (after - trained).mean(), "stderr": (after - trained).sem()}
        show("log loss", {"adapted": after.mean(), "trained": trained.mean(), **gap})
        others = rows[rows["split"] == "test"].drop(test.index)
        lost = losses(part, others) - losses(whole, others)
        show("tasks that both trained on", {"difference": lost.mean(), "stderr": lost.sem()})
        assert adapted.report is not None
        warned = adapted.report["warning"].ne("").mean()
        show("adapting", {"seconds a task": seconds / len(after), "share warned": warned})
        halves = part.adapt(new.iloc[::2]).adapt(new.iloc[1::2])
        for title, one, other in (
            ("replace against training", whole.adapt(new, mode="replace"), whole),
            ("two updates against one", halves, adapted),
        ):
            change = (one.predict(test)["prediction"] - other.predict(test)["prediction"]).abs()
            show(title, {"mean change": change.mean(), "largest": change.max()})


def measure(*settings: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        model, rows = train(out, *settings), pd.read_parquet(Path(out, "teacher.parquet"))
        test = rows[rows["split"] == "test"]
        predicted = model.predict(test)
        covered = test["true_probability"].between(predicted["lower"], predicted["upper"])
        loss = json.loads(Path(out, "metrics.json").read_text())["log_loss"]
        learned = {k: w.mean().item() for k, w in model.weights.items() if k == "deviation"}
        return {"log_loss": loss, "coverage": covered.mean(), **learned}


def show(title: str, result: dict[str, float]) -> None:
    print(title, *(f"{name} {value:.4f}" for name, value in result.items()), sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("experiment", choices=["coverage", "sharing", "adapt"])
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for ldr train")
    arguments = parser.parse_args()
    if arguments.experiment == "coverage":
        for seed in (101, 102, 103):
            show(f"seed {seed}", measure(f"seed={seed}", *arguments.settings))
        return
    if arguments.experiment == "adapt":
        return adapt(*arguments.settings)
    for deviation in (0.0, 0.15, 0.3):
        for sharing in ("hard", "soft", "none"):
            chosen = [f"data.deviation={deviation}", f"sharing={sharing}", "seed=101"]
            show(
                f"true deviation {deviation}, {sharing}",
                measure(*_SMALL, *chosen, *arguments.settings),
            )


if __name__ == "__main__":
    main()
