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

STOPPED = "stopped"
"""In a record, whether a callback had told the Trainer to stop."""

_KEY = "ldr_run"
_VOTE_SECONDS = 1.0


class _Atomic(TorchCheckpointIO):
    """Lightning's own writes are not atomic across file systems, and swallow a PermissionError."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):  # the address of another callback's store
            return super().save_checkpoint(checkpoint, path, storage_options)
        torch.save(checkpoint, buffer := io.BytesIO())  # torch would hide why a write failed
        with replacing(Path(path)) as draft:
            draft.write_bytes(buffer.getbuffer())


class AtomicCheckpoint(Callback):
    """The checkpoint that a run resumes from. It makes other callbacks' writes atomic too.

    Args:
        record: Saved with it, and returned by `read_record`.
    """

    def __init__(self, path: Path, seconds: float, record: dict[str, Any] | None = None) -> None:
        self.path, self.seconds, self.record = path, seconds, record
        self._saved, self._signal, self._ended = -math.inf, 0, False
        self._next_vote, self._voted, self._period = 0, -math.inf, 1

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        """Signals wait for the step to end. Lightning puts the handlers back after `fit`."""
        trainer.strategy.checkpoint_io = _Atomic()
        self._ended = False
        signals.handle(self._note)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        """Save if it is time to, and then obey any signal."""
        if trainer.global_step == trainer.max_steps or trainer.should_stop:
            return self._end(trainer)
        due, number = time.monotonic() - self._saved >= self.seconds, self._signal
        if trainer.world_size > 1:
            voting = trainer.global_step >= self._next_vote
            due, number = self._agreed(trainer, due, number) if voting else (False, 0)
        if number or (due and module.steady):  # a failing run keeps its earlier one
            self._save(trainer)
        self._obey(trainer, number)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        """Early stopping decides after a step has ended. The final pass comes after this."""
        if not self._ended:
            self._end(trainer)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Add the `record`."""
        checkpoint[_KEY] = self.record and self.record | {STOPPED: trainer.should_stop}

    def _end(self, trainer: Trainer) -> None:
        number, self._ended = self._signal, True
        if trainer.world_size > 1:
            _, number = self._agreed(trainer, True, number)
        self._save(trainer)
        signals.handle(signals.interrupt)  # the final pass can be cut short at any point
        self._obey(trainer, number or self._signal)

    def _obey(self, trainer: Trainer, number: int) -> None:
        if number:
            note = f"Step {trainer.global_step:,} of {trainer.max_steps:,} is saved."
            raise signals.Interrupted(number, note * trainer.is_global_zero)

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
        """Without the heads, which are saved beside it, and which it should not wait for."""
        module: Any = trainer.lightning_module
        held, module.checkpoints_hold_model = module.checkpoints_hold_model, False
        try:
            trainer.save_checkpoint(self.path, weights_only=False)
        finally:
            module.checkpoints_hold_model = held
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
