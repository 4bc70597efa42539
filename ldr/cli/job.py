"""One job of a command, in this process or in one for each device."""

from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from typing import Any

from ldr import launcher
from ldr.cli import terminal
from ldr.errors import check_at_least
from ldr.memory import memory_advice
from ldr.settings import check

_SMALLER_TABLE = "Parquet takes less than text, and a folder of .npy files is read as it is needed."
_LESS_MEMORY = {
    "train": _SMALLER_TABLE,
    "validate": f"Add baselines=false, or use fewer rows. {_SMALLER_TABLE}",
    "predict": f"Predict the rows in several smaller files. {_SMALLER_TABLE}",
    "evaluate": f"Add baselines=false, or score fewer rows. {_SMALLER_TABLE}",
    "explain": "Give data.path a sample of the run's rows.",
    "plan": "Give data.path a sample of the run's rows.",
    "adapt": "Adapt to fewer tasks at a time, in several smaller files.",
    "export": "Train with a lower model.megabytes, which keeps fewer draws.",
    "bounds": "Lower n, particles or repeats.",
    "curves": "Lower n, m or repeats.",
}


def run(command: str, config: Any, **options: Any) -> float | None:
    """Returns what the command does. The `options` go to its `run`."""
    work = partial(_run_here, command, config, options)
    devices = config.trainer.devices if command == "train" else None
    check_at_least("trainer.devices", devices, 1)
    if devices and devices > 1 and not launcher.topology().launcher:
        return launcher.launch(work, devices)
    return work()


def advice(command: str) -> AbstractContextManager[None]:
    """Turns a lack of memory into an error with the command's remedy."""
    remedy = f"{_LESS_MEMORY[command]} Or give the command more memory."
    return memory_advice(f"in `ldr {command}`", remedy)


def _run_here(command: str, config: Any, options: dict[str, Any]) -> float | None:
    check(config)
    follows = command == "train" and launcher.topology().rank > 0
    with terminal.silenced() if follows else terminal.warnings_shown(), advice(command):
        return import_module(f"ldr.cli.{command}").run(config, **options)
