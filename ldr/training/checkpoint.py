"""One checkpoint file, replaced atomically."""

import math
import time
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ldr.files import replacing
from ldr.training.monitor import is_logging_step


class AtomicCheckpoint(Callback):
    """Save early, then every so many seconds, and at the end.

    Lightning's own writes are not atomic across file systems, and swallow a PermissionError.
    """

    def __init__(self, path: Path, seconds: float) -> None:
        self.path, self.seconds = path, seconds
        self._saved = -math.inf

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # Only just after a logging step is the loss known to have been finite.
        if is_logging_step(trainer) and time.monotonic() - self._saved >= self.seconds:
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        with replacing(self.path) as draft:
            trainer.save_checkpoint(draft, weights_only=False)
        self._saved = time.monotonic()
