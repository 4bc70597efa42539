"""Measure, on fresh teacher environments, what only a known truth can show.

coverage   how often the 90% interval holds a test row's true probability
sharing    hard, soft and no sharing as the tasks' LDRs move apart
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

import ldr

# Few inputs and long tasks, so that a task has the rows to show how it deviates.
_SMALL = ["data.tasks=100", "data.rows=96", "data.inputs=6", "data.hidden=6", "data.features=2"]


def measure(*settings: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "ldr", "train", f"out={out}", *settings]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        model, rows = ldr.load(out), pd.read_parquet(Path(out, "teacher.parquet"))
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
    parser.add_argument("experiment", choices=["coverage", "sharing"])
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for ldr train")
    arguments = parser.parse_args()
    if arguments.experiment == "coverage":
        for seed in (101, 102, 103):
            show(f"seed {seed}", measure(f"seed={seed}", *arguments.settings))
        return
    for deviation in (0.0, 0.15, 0.3):
        for sharing in ("hard", "soft", "none"):
            chosen = [f"data.deviation={deviation}", f"sharing={sharing}", "seed=101"]
            show(
                f"true deviation {deviation}, {sharing}",
                measure(*_SMALL, *chosen, *arguments.settings),
            )


if __name__ == "__main__":
    main()
