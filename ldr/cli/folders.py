"""Where outputs go, without losing what is there."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from ldr.errors import LDRError
from ldr.files import expand, remove, remove_drafts, write_text

CONFIG, METRICS, CHECKPOINT, EVENTS = "config.yaml", "metrics.json", "last.ckpt", "tensorboard"
HOLDOUT, REPORT = "holdout.csv", "adapted.csv"
BUILT_IN_DATA = {"teacher": "teacher.parquet", "digits": "digits.npz"}
_RUN = (CONFIG, METRICS, CHECKPOINT, EVENTS, HOLDOUT, REPORT, *BUILT_IN_DATA.values(), "model")
_PREVIOUS, _LOCK = "previous-run", ".lock"


def fresh_folder(command: str) -> Path:
    """The suffix separates commands that start within one second."""
    return Path("runs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{command}_{secrets.token_hex(2)}")


def output_path(out: str | None, command: str) -> Path:
    """The given `out`, or else a fresh folder."""
    return expand(out) if out else fresh_folder(command)


def holds_run(folder: Path) -> bool:
    """Whether it has a model or a checkpoint."""
    return (folder / "model" / "model.json").exists() or (folder / CHECKPOINT).exists()


def begins_with(path: Path, text: str) -> bool:
    """Whether it is a file that begins with this text."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(text)) == text


def check_replaceable(path: Path, allowed: bool, table: str | None) -> None:
    """An output may take the place of a file only if that is allowed, and never of the input."""
    if not path.exists():
        return
    if table is not None and expand(table).resolve().is_relative_to(path.resolve()):
        raise LDRError(f"Writing {path} would destroy the input table. Choose another out.")
    if not allowed:
        raise LDRError(
            f"{path} exists, and this command did not write it. "
            "Choose another out, or add overwrite=true to replace it."
        )


def check_free(folder: Path, overwrite: bool, table: str | None = None) -> None:
    """Refuse a folder in which a run could destroy something that it may not."""
    if folder.exists() and not folder.is_dir():
        raise LDRError(f"out={folder} is a file. Name a folder.")
    taken = [name for name in _RUN if (folder / name).exists()]
    if taken and not overwrite:
        raise LDRError(
            f"{folder} already holds a run ({', '.join(taken)}). "
            "Choose another out, or add overwrite=true to replace it"
            + (
                ", or resume=true to finish it."
                if CHECKPOINT in taken and METRICS not in taken
                else "."
            )
        )
    a_run = holds_run(folder) or any(begins_with(folder / CONFIG, s) for s in ("out: ", "run: "))
    for name in taken:
        if not a_run or (name == "model" and not (folder / name / "model.json").exists()):
            raise LDRError(f"{folder} has a {name} that is not a run's. Choose another out.")
        check_replaceable(folder / name, True, table)


@contextmanager
def claimed(folder: Path, overwrite: bool, config: str, resume: bool = False) -> Iterator[None]:
    """Hold `folder` for one run. A run that it replaces is set aside until this one succeeds."""
    check_free(folder, overwrite or resume)
    previous = folder / _PREVIOUS
    with _locked(folder):
        check_free(folder, overwrite or resume)
        for name in _RUN:
            remove_drafts(folder / name)
        if not (resume and (folder / CHECKPOINT).exists()):
            if (folder / "model").exists() and not overwrite:
                raise LDRError(f"{folder} holds a finished run, and no checkpoint to resume from.")
            if overwrite or resume:
                _set_aside(folder, previous)
        try:
            write_text(folder / CONFIG, config)
            yield
        except BaseException:
            if not holds_run(folder):  # nothing worth keeping was made, so undo the claim
                _move_run(folder, None)
                _move_run(previous, folder)
                _discard(previous)
            raise
        if overwrite or resume:
            _discard(previous)


def earlier_run(init: str, out: Path) -> Path:
    """A run that goes on from the one in its own folder has set that aside."""
    aside = expand(init).resolve() == out.resolve() and not (out / METRICS).exists()
    return out / _PREVIOUS if aside and holds_run(out / _PREVIOUS) else expand(init)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system releases the lock however its holder ends."""
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise LDRError(f"Another run is using {folder}. Stop it, or choose another out.") from None
    except OSError as error:
        raise LDRError(f"Cannot write a run in {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def _set_aside(folder: Path, previous: Path) -> None:
    """Of two earlier runs, keep the one that finished."""
    if holds_run(previous) and not (folder / "model").exists():
        _move_run(folder, None)
        return
    _discard(previous)
    previous.mkdir(exist_ok=True)
    _move_run(folder, previous)


def _discard(previous: Path) -> None:
    """Anything else that someone has put there stays."""
    _move_run(previous, None)
    with suppress(OSError):
        previous.rmdir()


def _move_run(source: Path, target: Path | None) -> None:
    for entry in filter(Path.exists, (source / name for name in _RUN)):
        if target is None:
            remove(entry)
        else:
            entry.rename(target / entry.name)
