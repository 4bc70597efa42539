"""Training again as a run was trained, by what its files say."""

import os
from pathlib import Path
from typing import Any

import yaml

from ldr.cli import folders, sources
from ldr.files import expand
from ldr.fitted.state import ModelState
from ldr.planning.check import Refit
from ldr.progress import Progress
from ldr.ragged.tasks import Tasks
from ldr.settings import BatchSettings, TrainerSettings, check


def like(model: ModelState, run: Path, seed: int) -> Refit:
    """With the run's steps and batches; or with the defaults, where its files do not have them."""
    trainer, batches = _settings(run.resolve())

    def trained(tasks: Tasks, progress: Progress | None) -> ModelState:
        from ldr.training.refit import refit  # Lightning takes seconds to import

        return refit(model, tasks, trainer, batches, seed, progress)

    return trained


def _settings(run: Path, later: tuple[Path, ...] = ()) -> tuple[TrainerSettings, BatchSettings]:
    """An adapted run has those of the run that it began from."""
    try:
        config: Any = yaml.safe_load((run / folders.CONFIG).read_bytes())
        if "run" in config:
            named = expand(config["run"])
            places = [run / os.path.relpath(named, config["out"]), named]
            parent, later = sources.Source(places, {}).find(), (*later, run)
            if parent and parent not in later:
                return _settings(parent, later)
        given, data = config["trainer"], config["data"]
        device = "cpu" if given["accelerator"] == "cpu" else "auto"  # its GPU may not be here
        trainer = TrainerSettings(max_steps=given["max_steps"], accelerator=device)
        batches = BatchSettings(batch_rows=data["batch_rows"], task_rows=data["task_rows"])
    except (OSError, LookupError, TypeError, ValueError, yaml.YAMLError):
        return TrainerSettings(), BatchSettings()
    check(trainer, f"{run / folders.CONFIG}: trainer.")
    check(batches, f"{run / folders.CONFIG}: data.")
    return trainer, batches
