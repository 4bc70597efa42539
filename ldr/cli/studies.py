"""What `ldr bounds` and `ldr curves` share: a folder of tables, figures and TensorBoard events."""

import os
import shlex
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.image import imread
from torch.utils.tensorboard import SummaryWriter

from ldr.cli import folders, terminal
from ldr.cli.compose import to_yaml
from ldr.cli.settings import Study
from ldr.errors import LDRError
from ldr.files import remove, replacing, write_text
from ldr.theory.estimate import Progress

Tables = Mapping[str, pd.DataFrame]

_TABLES = ("results", "slopes", "j", "entropic", "dimension", "distances", "rows", "spectrum")
_FIGURES = (*_TABLES[2:], "bounds", "task_prior", "risk", "instantaneous")
_OUTPUTS = (*(f"{n}.csv" for n in _TABLES), *(f"{n}.png" for n in _FIGURES), folders.EVENTS)
_SCALARS = ("lower", "information", "upper", "instantaneous", "cumulative")


def conduct(
    command: str,
    config: Study,
    measure: Callable[[Progress], Tables],
    draw: Callable[[Tables], Mapping[str, Figure]],
    shown: tuple[str, ...],
) -> None:
    out = folders.output_path(config.out, command)
    _check_free(out, config.overwrite)
    with terminal.progress_bars() as bar:
        tables = measure(bar("Measuring"))
    for name in filter(tables.__contains__, shown):
        terminal.say(tables[name].to_string(index=False, float_format="{:.4g}".format) + "\n")
    for name in _OUTPUTS:  # or an earlier study's would pass for this one's
        remove(out / name)
    write_text(out / folders.CONFIG, to_yaml(replace(config, out=str(out))))
    for name, table in tables.items():
        write_text(out / f"{name}.csv", table.to_csv(index=False, lineterminator="\n"))
    with SummaryWriter(str(out / folders.EVENTS)) as writer, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Data has no positive values")  # all of it left blank
        _log_scalars(writer, tables["results"])
        for name, figure in draw(tables).items():
            with replacing(out / f"{name}.png") as draft:
                figure.savefig(draft, format="png", dpi=130)
            writer.add_image(name, imread(out / f"{name}.png"), dataformats="HWC")
    terminal.item("Wrote", f"{', '.join(f'{name}.csv' for name in tables)} and figures in {out}")
    terminal.item("Curves", shlex.join(["tensorboard", "--logdir", str(out)]))


def _check_free(out: Path, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise LDRError(f"out={out} is a file. Name a folder.")
    if folders.holds_run(out):
        raise LDRError(f"{out} holds a trained run. Choose another out.")
    taken = [name for name in (folders.CONFIG, *_OUTPUTS) if (out / name).exists()]
    if taken and not overwrite:
        raise LDRError(
            f"{out} already holds {', '.join(taken[:3])}. "
            "Choose another out, or add overwrite=true to replace it."
        )
    if taken and not folders.begins_with(out / folders.CONFIG, "out: "):
        raise LDRError(f"{out} has a {taken[0]} that is not a study's. Choose another out.")
    # Better to find out now than after minutes of work.
    existing = next(folder for folder in (out.resolve(), *out.resolve().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise LDRError(f"Cannot write in {existing}.")


def _log_scalars(writer: SummaryWriter, results: pd.DataFrame) -> None:
    """The step is the number of examples, or of tasks."""
    for row in results.to_dict("records"):
        curve = f"/{row['learner']}, n={row['n']}" if "m" in row else ""
        for name in filter(row.__contains__, _SCALARS):
            writer.add_scalar(name + curve, row[name], row.get("m", row["n"]))
