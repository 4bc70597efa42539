"""One checkpoint file, replaced atomically: now and then, on a signal, and after the last step."""

import math
import pickle
import time
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer

from ldr import signals
from ldr.errors import LDRError
from ldr.files import replacing
from ldr.training import hardware
from ldr.training.monitor import is_logging_step

_KEY = "ldr_run"


class AtomicCheckpoint(Callback):
    """Lightning's own writes are not atomic across file systems, and swallow a PermissionError.

    Args:
        record: Saved with it, and returned by `read_record`.
    """

    def __init__(self, path: Path, seconds: float, record: dict[str, Any] | None = None) -> None:
        self.path, self.seconds, self.record = path, seconds, record
        self._saved, self._signal = -math.inf, 0

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        """Signals wait for the step to end. Lightning puts the handlers back after `fit`."""
        signals.handle(self._note)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        last = trainer.global_step == trainer.max_steps
        # Only just after a logging step is the loss known to have been finite.
        checked = last or is_logging_step(trainer)
        due, number = checked and time.monotonic() - self._saved >= self.seconds, self._signal
        if trainer.world_size > 1:  # the ranks must agree, and asking at every step would slow them
            due, number = self._agreed(trainer, due, number) if checked else (False, 0)
        if due or last or number:
            self._save(trainer)
        if last:  # the final pass can be cut short at any point
            signals.handle(signals.interrupt)
            number = number or self._signal
        if number:
            raise signals.Interrupted(
                number,
                f"Step {trainer.global_step:,} of {trainer.max_steps:,} is saved. "
                f"To go on, repeat the command with out={self.path.parent} resume=true.",
            )

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = self.record

    def _note(self, number: int) -> None:
        self._signal = number

    def _agreed(self, trainer: Trainer, due: bool, number: int) -> tuple[bool, int]:
        ranks = hardware.ranks(trainer)
        votes = torch.zeros(ranks.size, 2, dtype=torch.long)
        votes[ranks.rank] = torch.tensor([due, number])
        due, number = ranks.sum_(votes).amax(0).tolist()
        return bool(due), number

    def _save(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            with replacing(self.path) as draft:
                trainer.save_checkpoint(draft, weights_only=False)
        else:  # which writes nothing, and waits for the others
            trainer.save_checkpoint(self.path, weights_only=False)
        self._saved = time.monotonic()


def read_record(path: Path) -> tuple[int, dict[str, Any]]:
    """The step and the record, once the file has proved to be whole. Nothing in it is executed."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not look at the checksums that it writes
                raise zipfile.BadZipFile("a checksum differs")
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        return saved["global_step"], dict(saved[_KEY])
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, KeyError, TypeError) as error:
        raise LDRError(
            f"{path} is damaged, or is not a checkpoint of `ldr train`. "
            "Start again with overwrite=true in place of resume=true."
        ) from error
