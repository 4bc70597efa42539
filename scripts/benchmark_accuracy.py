"""Score `ldr train`, on its defaults, beside tuned peers on a folder of tables.

Each table is a CSV file with the columns task, split, label and any features. A column named
trials, exposure or event is given that role. The peers take binary and Gaussian labels, and need
`pip install ".[benchmark]"`. Results are appended to --results, and a rerun skips what is there.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from peers import PEERS, log_loss

_DETERMINISTIC_PEERS = ("pooled linear", "separate linear", "GPBoost mixed")
_ROLES = ("trials", "exposure", "event")


def run_ldr(path: Path, seed: int, settings: list[str]) -> dict[str, float]:
    """The whole command in a process of its own, as a user would run it."""
    with tempfile.TemporaryDirectory() as out:
        words = ["train", f"data.path={path}", f"seed={seed}", f"out={out}", *settings]
        words += [f"data.{role}={role}" for role in _ROLES if role in pd.read_csv(path, nrows=0)]
        process = subprocess.Popen([sys.executable, "-m", "ldr", *words], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"ldr failed on {path}")
        metrics = json.loads(Path(out, "metrics.json").read_text())
    return {
        **{key: metrics[key] for key in ("log_loss", "rmse", "coverage_90") if key in metrics},
        "gigabytes": usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6),
    }


def report(results: pd.DataFrame) -> str:
    """Markdown: a row for each table, with the best mean log loss in bold."""
    losses = results.pivot_table("log_loss", "table", "method")
    losses = losses[[method for method in ("ldr", *PEERS) if method in losses]]
    ours = results[results["method"] == "ldr"].groupby("table")
    lines = [["table", *losses, "ldr's s.d.", "seconds", "GB"], ["---"] * (losses.shape[1] + 4)]
    for name, row in losses.iterrows():
        cells = [f"**{x:.4f}**" if x == row.min() else f"{x:.4f}" for x in row]
        cost = [""] * 3
        if name in ours.groups:
            runs = ours.get_group(name)
            spread = f"{runs['log_loss'].std():.4f}" if len(runs) > 1 else ""
            cost = [spread, f"{runs['seconds'].max():.0f}", f"{runs['gigabytes'].max():.1f}"]
        lines.append([name, *cells, *cost])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", choices=["ldr", *PEERS], default=["ldr", *PEERS])
    parser.add_argument("--results", type=Path, default=Path("runs/accuracy.jsonl"))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for ldr train")
    parser.add_argument(
        "--likelihoods", nargs="+", default=[], metavar="TABLE=NAME", help="in place of auto"
    )
    arguments = parser.parse_args()
    named = {
        table: [f"likelihood={name}"]
        for table, name in (x.split("=") for x in arguments.likelihoods)
    }

    needed = {"task", "split", "label"}
    paths = sorted(arguments.folder.glob("*.csv"))
    paths = [path for path in paths if needed <= set(pd.read_csv(path, nrows=0))]
    if not paths:
        parser.error(f"{arguments.folder} has no CSV file with the columns task, split and label")
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    arguments.results.touch()

    def settings(table: str) -> list[str]:
        return arguments.set + named.get(table, [])

    def records() -> list[dict]:
        every = map(json.loads, arguments.results.read_text().splitlines())
        return [r for r in every if r["method"] != "ldr" or r["set"] == settings(r["table"])]

    for seed in range(arguments.seeds):
        for path in paths:
            for method in arguments.methods:
                job = {"table": path.stem, "method": method, "seed": seed}
                done = any(job.items() <= record.items() for record in records())
                if done or (seed and method in _DETERMINISTIC_PEERS):
                    continue
                started, used = time.perf_counter(), time.process_time()
                if method == "ldr":
                    job |= run_ldr(path, seed, settings(path.stem)) | {"set": settings(path.stem)}
                else:
                    job["log_loss"] = log_loss(method, pd.read_csv(path), seed)
                    job["cpu_seconds"] = time.process_time() - used
                job["seconds"] = time.perf_counter() - started
                print(job, file=sys.stderr, flush=True)
                with arguments.results.open("a") as file:
                    print(json.dumps(job), file=file)
    results = pd.DataFrame(records())
    print(report(results[results["table"].isin([path.stem for path in paths])]))


if __name__ == "__main__":
    main()
