"""The loggers and callbacks that `ldr train` gives its Trainer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger

from ldr.cli import dashboard, folders, inputs
from ldr.cli.settings import Train
from ldr.errors import LDRError, listing

ADD_VALIDATION = "Give data.path a table whose split column says val for some rows of its tasks."
_HIGHER_IS_BETTER = ("auc", "accuracy", "concordance", "evidence_per_row")


def loggers(config: Train, out: Path, resumed_at: int) -> list[Logger]:
    """A resumed run's CSV is a new version, because Lightning would empty the earlier file."""
    built_in: dict[str, Callable[..., Any]] = {
        "tensorboard": partial(dashboard.begin, out / folders.EVENTS, resumed_at),
        "csv": partial(CSVLogger, (out / folders.CSV_LOGS).resolve(), name=""),
    }
    return list(_built("logger", config.logger, built_in, Logger).values())


def callbacks(config: Train, out: Path, validated: bool) -> list[Callback]:
    """Raises if one of them would choose by test rows, or by rows that the data lacks."""
    built_in: dict[str, Callable[..., Any]] = {
        "early_stopping": partial(_monitoring, EarlyStopping),
        "best": partial(_monitoring, ModelCheckpoint, filename="best"),
    }
    found = _built("callbacks", config.callbacks, built_in, Callback)
    monitors = {key: x.monitor for key, x in found.items() if getattr(x, "monitor", None)}
    for key, monitor in monitors.items():
        if str(monitor).startswith("test/"):
            raise LDRError(f"{key} would choose by the test rows. Monitor val/log_loss.")
        if str(monitor).startswith("val/") and not validated:
            raise LDRError(f"{key} monitors {monitor}, but no rows are for that. {ADD_VALIDATION}")
    for callback in found.values():
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            callback.dirpath = str((out / folders.KEPT_CHECKPOINTS).resolve())
    return [*([_Monitors(monitors)] if monitors else []), *found.values()]


def _built(
    group: str, node: dict[str, Any], built_in: dict[str, Callable[..., Any]], kind: type
) -> dict[str, Any]:
    """A group holds one `_target_`, or entries by name. An entry that is null is turned off."""
    entries = {group: node} if "_target_" in node else {f"{group}.{k}": x for k, x in node.items()}
    found = {}
    for key, entry in entries.items():
        if entry is None:
            continue
        name = key.removeprefix(f"{group}.")
        if isinstance(entry, dict) and "_target_" in entry:
            found[key] = inputs.build(entry, key, kind)
        elif isinstance(entry, dict) and name in built_in:
            with inputs.building(key):
                found[key] = built_in[name](**entry)
        else:
            raise LDRError(
                f"{key} must hold the settings of {' or '.join(built_in)}, or a _target_ and its "
                "arguments."
            )
    return found


def _monitoring(kind: type, monitor: str = "val/log_loss", **settings: Any) -> Any:
    mode = "max" if monitor.endswith(_HIGHER_IS_BETTER) else "min"
    return kind(monitor=monitor, **{"mode": mode, **settings})


class _Monitors(Callback):
    """Names a score that is never logged, before Lightning fails on it."""

    def __init__(self, monitors: dict[str, str]) -> None:
        self.monitors = monitors

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        self._check(trainer, self.monitors)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.should_stop:  # which may be before anything is logged
            self._check(
                trainer, {k: x for k, x in self.monitors.items() if not x.startswith("val/")}
            )

    def _check(self, trainer: Trainer, monitors: dict[str, str]) -> None:
        logged = list(trainer.callback_metrics)
        scores = [name for start in ("val/", "train/") for name in logged if name.startswith(start)]
        for key, monitor in monitors.items():
            if monitor not in logged:
                raise LDRError(f"{key} monitors {monitor}, but the scores are {listing(scores)}.")
