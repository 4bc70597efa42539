"""Where outputs go, without losing what is there."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from ldr.errors import LDRError
from ldr.files import CHECKPOINT, PREVIOUS_RUN, expand, recover, remove, replacing, write_text
from ldr.fitted.snapshot import FOLDER, MANIFEST
from ldr.locks import locked

CONFIG, METRICS, EVENTS, MODEL = "config.yaml", "metrics.json", "tensorboard", FOLDER
HOLDOUT, REPORT, SOURCES = "holdout.csv", "adapted.csv", "learned-from.json"
BUILT_IN_DATA = {"teacher": "teacher.parquet", "digits": "digits.npz"}
CSV_LOGS, KEPT_CHECKPOINTS = "csv-logs", "kept-checkpoints"
_OF_TRAINING = (CHECKPOINT, KEPT_CHECKPOINTS, EVENTS, CSV_LOGS, HOLDOUT, *BUILT_IN_DATA.values())
# The model is the last to be set aside and the first to be put back, so no kill hides it.
_RUN = (CONFIG, METRICS, *_OF_TRAINING, REPORT, SOURCES, MODEL)


def fresh_folder(command: str) -> Path:
    """The suffix separates commands that start within one second."""
    return Path("runs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{command}_{secrets.token_hex(2)}")


def output_path(out: str | None, command: str) -> Path:
    """The given `out`, or else a fresh folder."""
    return expand(out) if out else fresh_folder(command)


@contextmanager
def provisional(folder: Path) -> Iterator[None]:
    """Make the folder that Hydra would, and take it away again if nothing is written there."""
    if folder.exists() and not folder.is_dir():
        raise LDRError(f"out={folder} is a file. Name a folder.")
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LDRError(f"Cannot write a run in {folder}: {error.strerror}.") from error
        yield
    finally:
        for each in new:
            with suppress(OSError):
                each.rmdir()


def holds_run(folder: Path) -> bool:
    """Whether it has a model or a checkpoint."""
    return (folder / MODEL / MANIFEST).exists() or (folder / CHECKPOINT).exists()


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
        if not a_run or (name == MODEL and not (folder / name / MANIFEST).exists()):
            raise LDRError(f"{folder} has a {name} that is not a run's. Choose another out.")
        check_replaceable(folder / name, True, table)


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Lock `folder`, before anything in it is read, and clear up after any killed writer."""
    if folder.exists() and not folder.is_dir():
        raise LDRError(f"out={folder} is a file. Name a folder.")
    with locked(folder):
        for name in _RUN:
            recover(folder / name)
        yield


@contextmanager
def training(folder: Path, overwrite: bool, config: str, resume: bool) -> Iterator[None]:
    """Train in a `held` folder. A run that it replaces is set aside until this one succeeds."""
    previous = folder / PREVIOUS_RUN
    if not (resume and (folder / CHECKPOINT).exists()):
        if (folder / MODEL).exists() and not overwrite:
            raise LDRError(f"{folder} holds a finished run, and no checkpoint to resume from.")
        if overwrite or resume:
            _set_aside(folder, previous)
    try:
        write_text(folder / CONFIG, config)
        yield
    except BaseException:
        if not holds_run(folder):  # nothing worth keeping was made
            _put_back(folder)
        raise
    if overwrite or resume:
        _discard(previous)


@contextmanager
def adapting(folder: Path, run: Path, texts: dict[str, str]) -> Iterator[None]:
    """Put these files in a `held` folder, once the caller has saved a model adapted from `run`.

    They are drafted first, so that a failure changes nothing. A model is there throughout.
    """
    with ExitStack() as drafts:
        for name, text in texts.items():
            drafts.enter_context(replacing(folder / name)).write_text(text, encoding="utf-8")
        yield
    if run.resolve() not in (folder.resolve(), folder.resolve() / MODEL):
        for name in _OF_TRAINING:  # which was another model's
            remove(folder / name)
        _discard(folder / PREVIOUS_RUN)


def restore(folder: Path) -> None:
    """Bring back a run that was set aside by a command that then made nothing."""
    if holds_run(folder / PREVIOUS_RUN) and not holds_run(folder):
        _put_back(folder)


def earlier_run(init: str, out: Path) -> Path:
    """A run that goes on from the one in its own folder has set that aside."""
    aside = expand(init).resolve() == out.resolve() and not (out / METRICS).exists()
    return out / PREVIOUS_RUN if aside and holds_run(out / PREVIOUS_RUN) else expand(init)


def _put_back(folder: Path) -> None:
    _move_run(folder, None)
    _move_run(folder / PREVIOUS_RUN, folder, _RUN[::-1])
    _discard(folder / PREVIOUS_RUN)


def _set_aside(folder: Path, previous: Path) -> None:
    """Of two earlier runs, keep the one that finished."""
    if holds_run(previous) and not (folder / MODEL).exists():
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


def _move_run(source: Path, target: Path | None, names: tuple[str, ...] = _RUN) -> None:
    for entry in filter(Path.exists, (source / name for name in names)):
        if target is None:
            remove(entry)
        else:
            entry.rename(target / entry.name)
