"""What `ldr bounds` and `ldr curves` share: a folder of tables, figures and TensorBoard events."""

import logging
import os
import re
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
from ldr.progress import Progress
from ldr.theory.figures import Tables

log = logging.getLogger(__name__)

_MARK = "# Beside: "
"""Begins a study's config.yaml and lists its files, so that only those are ever replaced."""
_SCALARS = ("lower", "information", "upper", "instantaneous", "cumulative")


def conduct(
    command: str,
    config: Study,
    measure: Callable[[Progress], Tables],
    draw: Callable[[Tables], Mapping[str, Figure]],
    shown: tuple[str, ...],
) -> None:
    """Measure and draw; print the tables that are to be `shown`; and write everything."""
    out = folders.output_path(config.out, command)
    _replaceable(out, config.overwrite, ["results.csv"])
    with terminal.progress_bars() as bar:
        tables = measure(bar("Measuring"))
    for name in filter(tables.__contains__, shown):
        terminal.say(tables[name].to_string(index=False, float_format="{:.4g}".format) + "\n")
    figures = draw(tables)
    names = [*(f"{name}.csv" for name in tables), *(f"{name}.png" for name in figures)]
    try:
        for earlier in _replaceable(out, config.overwrite, names):
            remove(out / earlier)
    except LDRError as error:  # minutes of work are not to be lost either
        out = out / folders.fresh_folder(command).name
        log.warning(f"{error} These results go to {out}.")
    settings = to_yaml(replace(config, out=str(out)))
    write_text(out / folders.CONFIG, f"{_MARK}{' '.join(names)}\n{settings}")
    for name, table in tables.items():
        write_text(out / f"{name}.csv", table.to_csv(index=False, lineterminator="\n"))
    with SummaryWriter(str(out / folders.EVENTS)) as writer, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Data has no positive values")  # all of it left blank
        _log_scalars(writer, tables["results"])
        for name, figure in figures.items():
            with replacing(out / f"{name}.png") as draft:
                figure.savefig(draft, format="png", dpi=130)
            writer.add_image(name, imread(out / f"{name}.png"), dataformats="HWC")
    terminal.item("Wrote", f"{', '.join(f'{name}.csv' for name in tables)} and figures in {out}")
    terminal.item("Curves", shlex.join(["tensorboard", "--logdir", str(out)]))


def _replaceable(out: Path, overwrite: bool, names: list[str]) -> list[str]:
    """The files of an earlier study in `out`, if these `names` may be written there."""
    if out.exists() and not out.is_dir():
        raise LDRError(f"out={out} is a file. Name a folder.")
    earlier = []
    if folders.begins_with(out / folders.CONFIG, _MARK):
        listed = (out / folders.CONFIG).read_text(encoding="utf-8").partition("\n")[0].split()
        earlier = [name for name in listed if re.fullmatch(r"\w+\.(csv|png)", name)]
        earlier += [folders.CONFIG, folders.EVENTS]
    if earlier and not overwrite:
        raise LDRError(f"{out} already holds results. Choose another out, or add overwrite=true.")
    for name in (folders.CONFIG, folders.EVENTS, *names):
        if (out / name).exists() and name not in earlier:
            raise LDRError(f"{out} has a {name} that is not a study's. Choose another out.")
    # Better to find out now than after minutes of work.
    existing = next(folder for folder in (out.resolve(), *out.resolve().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise LDRError(f"Cannot write in {existing}.")
    return earlier


def _log_scalars(writer: SummaryWriter, results: pd.DataFrame) -> None:
    """The step is the number of examples, or of tasks."""
    for row in results.to_dict("records"):
        curve = f"/{row['learner']}, n={row['n']}" if "m" in row else ""
        for name in filter(row.__contains__, _SCALARS):
            writer.add_scalar(name + curve, row[name], row.get("m", row["n"]))
