"""Measure the figures of docs/performance.md, and print them as a Markdown table.

Run it on an idle machine. `startup`, `compiling`, `commands`, `large_report`, `wide_report`,
`million`, `crossed`, `streaming` and `beyond_memory` run the `ldr` command, and so need Hydra.
`race`, `peers`, `versus`, `latency` and `commands` need tables, and the first two their peers. The
others need neither Hydra nor any data.
"""

import argparse
import os
import platform
import sys
from importlib import import_module
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # a bare copy is enough

import torch

# Each benchmark is a function in a module of scripts/speed.
HOMES = {
    "kernel": "steps",
    "overhead": "steps",
    "default_fit": "steps",
    "long_tasks": "steps",
    "capture": "steps",
    "throughput": "steps",
    "new_heads": "new_heads",
    "likelihoods": "likelihoods",
    "race": "race",
    "peers": "tables",
    "versus": "tables",
    "commands": "tables",
    "latency": "latency",
    "serving": "serving",
    "exported": "exported",
    "streaming": "streaming",
    "reading": "reading",
    "growth": "scale",
    "skew": "scale",
    "million": "scale",
    "crossed": "scale",
    "large_report": "scale",
    "wide_report": "scale",
    "beyond_memory": "scale",
    "startup": "startup",
    "compiling": "startup",
}
NEEDS = {
    "race": ["teacher"],
    "peers": ["tables"],
    "versus": ["tables", "checkout"],
    "commands": ["tables"],
    "latency": ["teacher", "checkout"],
}
USUAL = {
    "cpu": [
        *("kernel", "overhead", "default_fit", "long_tasks", "new_heads"),
        *("reading", "growth", "skew", "startup", "compiling"),
    ],
    "cuda": ["kernel", "overhead", "default_fit", "capture", "throughput", "new_heads", "serving"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(HOMES))
    parser.add_argument("--device", choices=USUAL, default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--teacher", type=Path, help="teacher.csv, for `race` and `latency`")
    parser.add_argument(
        "--tables", type=Path, help="a folder, for `peers`, `versus` and `commands`"
    )
    parser.add_argument(
        "--checkout", type=Path, help="another checkout of ldr, for `versus` and `latency`"
    )
    arguments = parser.parse_args()
    device, names = arguments.device, arguments.names or USUAL[arguments.device]
    if unknown := set(names) - set(HOMES):
        parser.error(f"there is no benchmark {unknown.pop()}")
    for name in names:
        if missing := [need for need in NEEDS.get(name, ()) if not getattr(arguments, need)]:
            parser.error(f"{name} needs --{missing[0]}")
    if {"peers", "versus", "latency"} & set(names) and device != "cpu":
        parser.error("peers, versus and latency run on the CPU")
    if {"capture", "throughput"} & set(names) and device != "cuda":
        parser.error("capture and throughput need --device cuda")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")

    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    torch.set_num_threads(arguments.threads)
    card = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    print(f"{card}, {arguments.threads} of {os.cpu_count()} threads, torch {torch.__version__}\n")
    print("| what | ldr | beside | result |\n" + "| --- " * 4 + "|")
    for name in names:
        benchmark = getattr(import_module(f"speed.{HOMES[name]}"), name)
        for figure in benchmark(
            device, *(getattr(arguments, need) for need in NEEDS.get(name, ()))
        ):
            print(f"| {' | '.join(figure)} |", flush=True)


if __name__ == "__main__":
    main()
