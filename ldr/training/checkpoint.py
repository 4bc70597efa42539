"""One checkpoint file, replaced atomically: now and then, on a signal, and after the last step."""

import io
import math
import time
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ldr import signals
from ldr.errors import LDRError
from ldr.files import replacing
from ldr.memory import is_exhaustion
from ldr.training import hardware

_KEY = "ldr_run"
_VOTE_SECONDS = 1.0


class _Direct(TorchCheckpointIO):
    """Lightning's goes by way of the temporary folder, which may be full."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        torch.save(checkpoint, buffer := io.BytesIO())  # torch would hide why a write failed
        Path(path).write_bytes(buffer.getbuffer())


class AtomicCheckpoint(Callback):
    """Lightning's own writes are not atomic across file systems, and swallow a PermissionError.

    Args:
        record: Saved with it, and returned by `read_record`.
    """

    def __init__(self, path: Path, seconds: float, record: dict[str, Any] | None = None) -> None:
        self.path, self.seconds, self.record = path, seconds, record
        self._saved, self._signal = -math.inf, 0
        self._next_vote, self._voted, self._period = 0, -math.inf, 1

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        """Signals wait for the step to end. Lightning puts the handlers back after `fit`."""
        trainer.strategy.checkpoint_io = _Direct()
        signals.handle(self._note)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        """Save if it is time to, and then obey any signal."""
        last = trainer.global_step == trainer.max_steps
        due, number = time.monotonic() - self._saved >= self.seconds, self._signal
        if trainer.world_size > 1:
            voting = last or trainer.global_step >= self._next_vote
            due, number = self._agreed(trainer, due, number) if voting else (False, 0)
        if last or number or (due and module.steady):  # a failing run keeps its earlier one
            self._save(trainer)
        if last:  # the final pass can be cut short at any point
            signals.handle(signals.interrupt)
            number = number or self._signal
        if number:
            note = f"Step {trainer.global_step:,} of {trainer.max_steps:,} is saved."
            raise signals.Interrupted(number, note * trainer.is_global_zero)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Add the `record`."""
        checkpoint[_KEY] = self.record

    def _note(self, number: int) -> None:
        self._signal = number

    def _agreed(self, trainer: Trainer, due: bool, number: int) -> tuple[bool, int]:
        """The ranks vote about once a second, because asking at every step would slow them."""
        context, now = hardware.context(trainer), time.monotonic()
        votes = torch.zeros(context.size, 3, dtype=torch.long)
        votes[context.rank] = torch.tensor([due, number, now - self._voted > _VOTE_SECONDS])
        due, number, late = context.sum_(votes).amax(0).tolist()
        self._period = max(self._period // 2, 1) if late else self._period + 1
        self._next_vote, self._voted = trainer.global_step + self._period, now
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
        saved = torch.load(path, "cpu", weights_only=True)
        return saved["global_step"], dict(saved[_KEY])
    except Exception as error:  # damage can surface as any kind
        if isinstance(error, PermissionError) or is_exhaustion(error):
            raise
        raise LDRError(
            f"{path} is damaged, or is not a checkpoint of `ldr train`. "
            "Start again with overwrite=true in place of resume=true."
        ) from error
