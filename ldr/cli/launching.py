"""Handing a command to Hydra: as one job, or to the sweeper and the launcher that were chosen."""

import io
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Glob, IntervalSweep, Override
from hydra.core.plugins import Plugins
from hydra.core.utils import run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from ldr import launcher, signals
from ldr.cli import compose, folders, job, mistakes, private, terminal, verbatim
from ldr.cli.compose import PRIMARY, Composer
from ldr.cli.settings import OBSERVERS
from ldr.errors import LDRError
from ldr.files import expand

_NAMES_A_SETTING = re.compile(r"\$\{(?!now:)")


def run(
    command: str, words: list[str], multirun: bool, folder: str | None, name: str | None
) -> None:
    """Run the job or the sweep that a command line describes."""
    with mistakes.explained(command):
        composer = Composer(command, folder, name)
        config = composer.start(words, multirun)
        context = HydraContext(composer, private.Callbacks(config))
        key = compose.folder_key(config)
        typed = any(word.lstrip("+").startswith(f"{key}=") for word in words)
        (_sweep if compose.is_sweep(config) else _single)(
            composer, config, context, key if typed else "out"
        )


def _single(composer: Composer, config: DictConfig, context: HydraContext, key: str) -> None:
    command = composer.command
    with compose.as_job(config) as first:
        out = compose.settings(command, first).out or composer.fresh_folder
    folder = path = expand(out)
    if command in ("predict", "export") and folder.suffix and not folder.is_dir():
        folder = folder.parent
    config.out, config.hydra.run.dir = (verbatim.escaped(str(x)) for x in (path, folder))
    with folders.provisional(folder), _resumable(key, verbatim.escaped(out)):
        context.callbacks.on_run_start(config=config, config_name=PRIMARY)
        ended = run_job(partial(_job, command), config, "hydra.run.dir", None, context)
        context.callbacks.on_run_end(config=config, config_name=PRIMARY, job_return=ended)
    with redirect_stderr(io.StringIO()):  # Hydra would say which job failed, of only one
        _ = ended.return_value


def _sweep(composer: Composer, config: DictConfig, context: HydraContext, key: str) -> None:
    command, written = composer.command, compose.unresolved(config, "hydra.sweep.dir")
    # Sweepers write their files before they compose a job, so the first one is tried here.
    first = composer.load_sweep_config(config, _first_job(composer.swept(config)))
    with compose.as_job(first) as composed:
        settings, folder = compose.settings(command, composed), composed.hydra.sweep.dir
    if command in ("train", "adapt") and not launcher.topology().rank:
        free = settings.overwrite or getattr(settings, "resume", False)
        folders.check_free(Path(settings.out), free)
    scored = _optimises(command, config.hydra.sweeper)
    config.hydra.sweep.dir = verbatim.escaped(folder)
    OmegaConf.copy_cache(first, config)

    again = written if _NAMES_A_SETTING.search(written) else verbatim.escaped(folder)
    with folders.provisional(Path(folder)), _resumable(key, again), terminal.plugins_heard():
        context.callbacks.on_multirun_start(config=config, config_name=PRIMARY)
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=partial(_swept_job, command, scored), config=config
        )
        typed = composer.parse(compose.unresolved(config, "hydra.overrides.task"))
        sweeper.sweep([_without_glob(override) for override in typed])
        context.callbacks.on_multirun_end(config=config, config_name=PRIMARY)


def _first_job(overrides: list[Override]) -> list[str]:
    words = {}
    for override in overrides:
        key, values = override.get_key_element(), override.value()
        if isinstance(values, IntervalSweep):
            words[key] = f"{key}={values.start}"
        elif not override.is_sweep_override():
            words[key] = str(override.input_line)
        elif (first := next(override.sweep_string_iterator(), None)) is not None:
            words[key] = f"{key}={first}"
        else:
            raise LDRError(f"The sweep is empty, because {override.input_line} has no values.")
    return list(words.values())


def _without_glob(override: Override) -> str:
    """Optuna's sweeper cannot look a group's choices up."""
    if not isinstance(override.value(), Glob):
        return str(override.input_line)
    return f"{override.get_key_element()}={','.join(override.sweep_string_iterator())}"


def _optimises(command: str, sweeper: DictConfig) -> bool:
    """Any sweeper but Hydra's own is taken to. Raises if it cannot here."""
    if sweeper["_target_"] == private.BasicSweeperConf._target_:
        return False
    if command != "train":
        raise LDRError("Only `ldr train` gives a sweeper a score. Leave hydra/sweeper out.")
    direction: Any = sweeper.get("direction", "minimize")
    if getattr(direction, "name", direction) != "minimize":
        raise LDRError("A job's score is its validation log loss: give direction=minimize.")
    if started_by := launcher.topology().launcher:
        raise LDRError(
            f"Each process of {started_by} would try settings of its own. "
            "Start the sweep once, with trainer.devices or a hydra/launcher."
        )
    return True


@contextmanager
def _resumable(key: str, out: str) -> Iterator[None]:
    try:
        yield
    except signals.Interrupted as stop:
        if stop.note:
            words = shlex.join([f"{key}={out}", "resume=true"])
            stop.note += f" To go on, repeat the command with {words}."
        raise


def _job(command: str, config: DictConfig, scored: bool = False) -> float | None:
    with mistakes.explained(command):
        settings = compose.settings(command, config)
    if command != "train":
        return job.run(command, settings)
    as_written = {group: compose.unresolved(config, group) for group in OBSERVERS}
    return job.run(command, settings, scored=scored, as_written=as_written)


def _swept_job(command: str, scored: bool, config: DictConfig) -> float | None:
    """It may be in a launcher's process. A sweep goes on after a failure, so that is told now."""
    hydra: Any = HydraConfig.get()
    say = terminal.say if not launcher.topology().rank else lambda _: None
    say(f"\nJob {hydra.job.num}: {' '.join(compose.unresolved(hydra, 'overrides.task'))}")
    try:
        with signals.handled(signals.interrupt):
            return _job(command, config, scored)
    except (LDRError, OSError) as error:
        say(f"Failed    {error}")
        raise
