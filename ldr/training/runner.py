"""A Trainer that says nothing, for the command line and the estimators."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ldr.launcher import Topology
from ldr.memory import memory_advice
from ldr.progress import Progress
from ldr.training import cluster, hardware
from ldr.training.datamodule import TaskDataModule
from ldr.training.module import LDRModule

# Warnings for a Trainer's author, on which the user of a command or an estimator cannot act.
_NOT_THE_USERS = (
    "GPU available but not used",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"Found \d+ module\(s\) in eval mode",  # which is how part of a backbone is frozen
    "Checkpoint directory .* exists and is not empty",  # as it is when a run is resumed
)


class Reporting(Callback):
    """Tells a `Progress` of each step."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.progress(trainer.global_step, trainer.max_steps)


def fit(
    module: LDRModule,
    data: TaskDataModule,
    threads: int | None,
    topology: Topology | None = None,
    checkpoint: Path | None = None,
    **settings: Any,
) -> int:
    """Returns the step reached. `settings` go to the Trainer, which resumes any `checkpoint`."""
    callbacks = settings.get("callbacks", ())
    with _quiet(threads), memory_advice("in training", hardware.SMALLER_STEP):
        trainer = Trainer(
            # Under SLURM, Lightning resumes any hpc_ckpt_*.ckpt that it finds in this folder.
            default_root_dir=os.devnull,
            num_sanity_val_steps=0,
            limit_val_batches=None if len(data.val_dataloader()) else 0,
            enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
            enable_model_summary=False,
            enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
            **cluster.trainer_settings(topology or Topology(), settings["accelerator"]),
            **settings,
        )
        # Lightning reads some relative paths as addresses, and those without `weights_only`.
        path = checkpoint and checkpoint.resolve()
        try:
            trainer.fit(module, datamodule=data, ckpt_path=path, weights_only=True)
        except SIGTERMException:  # which would exit with status 0
            raise SystemExit(143) from None
        except SystemExit as error:  # Lightning's answer to Ctrl-C
            raise KeyboardInterrupt from error
        return trainer.global_step


@contextmanager
def _quiet(threads: int | None) -> Iterator[None]:
    """No banners or tips, and every global is put back."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels, before = [logger.level for logger in loggers], torch.get_num_threads()
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        torch.set_num_threads(threads or before)
        with warnings.catch_warnings():
            for message in _NOT_THE_USERS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        torch.set_num_threads(before)
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
