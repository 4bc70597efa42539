"""What the commands print. Users' text is never read as markup."""

import csv
import io
import json
import logging
import sys
import textwrap
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ldr.errors import counted, printable
from ldr.wording import short

if TYPE_CHECKING:
    import pandas as pd

_SCORES = {
    "log_loss": "log loss",
    "weighted_log_loss": "weighted",
    "auc": "AUC",
    "accuracy": "accuracy",
    "rmse": "RMSE",
    "concordance": "concordance",
    "coverage_90": "90% interval covers",
}


def say(text: str) -> None:
    """Print a line, with any control characters escaped."""
    print(printable(text), flush=True)


def item(title: str, text: str) -> None:
    """Print a line of a summary."""
    say(f"{title:<10}{text}")


def paragraph(title: str, text: str) -> None:
    """Print an item of several lines."""
    for number, line in enumerate(textwrap.wrap(text, 88, break_on_hyphens=False)):
        item("" if number else title, line)


def solver(used: Collection[str]) -> None:
    """Print which head solvers ran."""
    item("Solver", " and ".join(sorted(used)) or "torch")


def scores(overall: dict[str, Any], title: str | None = None) -> None:
    """Print the `overall` of some `Scores`."""
    found = {title: overall[k] for k, title in _SCORES.items() if overall.get(k) is not None}
    shown = [f"{title} {short(value, 4)}" for title, value in found.items()]
    where = f"on {counted(overall['rows'], 'row')} of {counted(overall['tasks'], 'task')}"
    title = title or ("In-sample" if overall["in_sample"] else overall["split"].capitalize())
    item("Scores" if title == "All" else title, f"{', '.join(shown)}, {where}")
    if overall["in_sample"]:
        item("", "Training rows are among these, so new rows will score worse. For honest scores,")
        item("", "run `ldr validate` on the table, or train with data.holdout_rows=0.2.")
    if new := overall["unknown_tasks"]:
        whose = "their" if new > 1 else "its"
        lacking = f"{new:,} of the tasks had no training rows"
        item("", f"{lacking}, so {whose} predictions come from the learned prior.")
    for group, rows in overall.get("unknown_levels", {}).items():
        unknown_levels(group, rows)


def unknown_levels(group: str, rows: int) -> None:
    """Print how many rows had a level that the model lacks, if any had."""
    if rows:
        new = f"{group!r} is new in {counted(rows, 'row')}"
        item("", f"{new}, so its effect there comes from the learned prior.")


def as_csv(table: "pd.DataFrame") -> str:
    """Such a table is for people, whose spreadsheets would run some text as formulas."""

    def as_text(cells: "pd.Series") -> "pd.Series":
        cells = cells.astype("string").fillna("")
        formulas = cells.str.match(r"[=+@-]") & ~cells.str.fullmatch(r"[+-][\d.,]+")
        return cells.mask(formulas, "'" + cells)

    safe = table.assign(**{str(k): as_text(x) for k, x in table.items() if x.dtype.kind == "O"})
    return safe.to_csv(index=False, lineterminator="\n", quoting=quoting(safe))


def quoting(frame: "pd.DataFrame") -> Any:
    """Python's writer leaves a carriage return bare, and readers take that for a row's end."""
    texts = [cells for _, cells in frame.items() if cells.dtype.kind == "O"]
    texts.append(frame.columns.to_series())
    returns = any(cells.astype(str).str.contains("\r", regex=False).any() for cells in texts)
    return csv.QUOTE_NONNUMERIC if returns else csv.QUOTE_MINIMAL


def overrides(key: str, value: Any) -> list[str]:
    """The words that would give a module's settings again."""

    def spelt(part: Any) -> str:
        if isinstance(part, dict):
            return "{" + ",".join(f"{k}:{spelt(v)}" for k, v in part.items()) + "}"
        if isinstance(part, list):
            return f"[{','.join(map(spelt, part))}]"
        plain = isinstance(part, str) and part.replace(".", "_").isidentifier()
        return part if plain else json.dumps(part, ensure_ascii=False)

    return [f"{key}.{k}={spelt(v)}" for k, v in value.items()] if isinstance(value, dict) else []


@contextmanager
def progress_bars() -> Iterator[Callable[[str], Callable[[int, int], None]]]:
    """Yield a maker of bars. A bar appears when first told its progress.

    A log file gets a line for each quarter instead, if the work takes long enough to matter.
    """
    console = Console(stderr=True)
    columns = (TextColumn("{task.description:<14}"), BarColumn(), TaskProgressColumn())
    live = console.is_terminal
    with Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, disable=not live
    ) as bars:

        def bar(title: str) -> Callable[[int, int], None]:
            number = bars.add_task(title, visible=False, start=False)
            task = bars.tasks[number]

            def update(done: int, total: int) -> None:
                new_quarter = 4 * done // total > 4 * task.completed // total
                bars.start_task(number)
                bars.update(number, completed=done, total=total, visible=True)
                if not live and new_quarter and (task.elapsed or 0) > 3:
                    print(f"{title}: {done / total:.0%}", file=sys.stderr, flush=True)

            return update

        yield bar


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because a live progress bar replaces it.
        title = getattr(record, "title", "Warning")
        print(printable(f"{title}: {record.getMessage()}"), file=sys.stderr)


def warnings_shown() -> AbstractContextManager[None]:
    """Print the package's logged warnings to stderr."""
    return _handled_by(_Warnings(logging.WARNING))


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def plugins_heard() -> Iterator[None]:
    """Print what Hydra's plugins log, such as a sweeper's best settings."""
    logger = logging.getLogger("hydra_plugins")
    level = logger.level
    logger.setLevel(logging.INFO)
    try:
        with _handled_by(_Notes(), logger.name):
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def silenced() -> Iterator[None]:
    """For the ranks that would only repeat what the first one says."""
    with _handled_by(logging.NullHandler()), redirect_stdout(io.StringIO()):
        yield


@contextmanager
def _handled_by(handler: logging.Handler, name: str = "ldr") -> Iterator[None]:
    logger = logging.getLogger(name)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
