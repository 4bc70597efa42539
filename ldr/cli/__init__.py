"""The `ldr` command. Nothing heavy is imported until a command needs it."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ldr import __version__, signals
from ldr.cli.settings import COMMANDS
from ldr.cli.usage import describe
from ldr.errors import LDRError, check_at_least, printable
from ldr.memory import memory_advice
from ldr.settings import check

_OVERVIEW = """\
Learn what many small related data sets share, and predict for each with calibrated uncertainty.

  ldr train                                       a demo on synthetic tasks
  ldr train data=table data.path=FILE out=RUN     columns: task, label, features, maybe split
  ldr predict run=RUN data.path=FILE out=OUT.csv
  ldr evaluate run=RUN data.path=FILE out=DIR     did sharing help? a report
  ldr plan run=RUN out=DIR                        more tasks, or more rows a task?
  ldr adapt run=RUN data.path=FILE out=NEW_RUN    add or update tasks, with no retraining
  ldr bounds family=coin                          information, and its bounds
  ldr curves experiment=ldr_network               risk against tasks and rows

`ldr COMMAND --help` lists a command's settings."""

_SMALLER_TABLE = "Parquet takes less than text, and a folder of .npy files is read as it is needed."
_LESS_MEMORY = {
    "train": _SMALLER_TABLE,
    "predict": f"Predict the rows in several smaller files. {_SMALLER_TABLE}",
    "evaluate": f"Add baselines=false, or score fewer rows. {_SMALLER_TABLE}",
    "plan": "Give data.path a sample of the run's rows.",
    "adapt": "Adapt to fewer tasks at a time, in several smaller files.",
    "bounds": "Lower n, particles or repeats.",
    "curves": "Lower n, m or repeats.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake gives status 2 and a message, with no traceback."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in COMMANDS:
        parser = _parser("ldr", _OVERVIEW)
        parser.add_argument("--version", action="version", version=f"ldr {__version__}")
        parser.add_argument("command", choices=COMMANDS)
        parser.parse_args(words[:1] or ["--help"])
    command = words[0]
    arguments = _command_parser(command).parse_intermixed_args(words[1:])
    try:
        with signals.handled(signals.interrupt), _advice(command):
            _run(command, arguments)
    except (LDRError, OSError) as error:
        print(printable(f"ldr {command}: {error}"), file=sys.stderr)
        return 2
    except signals.Interrupted as stop:
        print(f"ldr {command}: interrupted. {stop.note}".strip(), file=sys.stderr)
        return stop.status
    return 0


def _run(command: str, arguments: argparse.Namespace) -> None:
    from ldr.cli import compose, folders, terminal

    jobs = compose.jobs(
        command, arguments.settings, arguments.multirun, arguments.config_dir, arguments.config_name
    )
    if arguments.cfg:
        print("---\n".join(compose.to_yaml(job.config) for job in jobs), end="")
        return
    # Spinning threads make many small operations twenty times slower on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    for number, job in enumerate(jobs):
        if arguments.multirun:
            terminal.say(f"\nJob {number + 1} of {len(jobs)}: {' '.join(job.overrides)}")
        if command != "train":
            _run_job(command, job.config)
            continue
        job.config.out = job.config.out or str(folders.fresh_folder(command))
        _train(job.config, Path(job.config.out).parent if arguments.multirun else job.config.out)


def _train(config: Any, out: Path | str) -> None:
    """`out` is the whole command's, which in a sweep is not the job's."""
    from ldr import launcher

    check_at_least("trainer.devices", devices := config.trainer.devices, 1)
    try:
        if devices and devices > 1 and not launcher.topology().launcher:
            launcher.launch(partial(_run_job, "train", config), devices)
        else:
            _run_job("train", config)
    except signals.Interrupted as stop:
        if stop.note:
            stop.note += (
                f" To go on, repeat the command with {shlex.quote(f'out={out}')} resume=true."
            )
        raise


def _run_job(command: str, config: Any) -> None:
    from ldr import launcher
    from ldr.cli import terminal

    check(config)
    follows = command == "train" and launcher.topology().rank > 0
    with terminal.silenced() if follows else terminal.warnings_shown(), _advice(command):
        import_module(f"ldr.cli.{command}").run(config)


def _advice(command: str) -> AbstractContextManager[None]:
    remedy = f"{_LESS_MEMORY[command]} Or give the command more memory."
    return memory_advice(f"in `ldr {command}`", remedy)


def _parser(program: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        program,
        description=description,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def _command_parser(command: str) -> argparse.ArgumentParser:
    parser = _parser(f"ldr {command}", *describe(command))
    add = parser.add_argument
    add("settings", nargs="*", metavar="KEY=VALUE", help="Hydra overrides, listed below")
    add("-m", "--multirun", action="store_true", help="run every combination of KEY=A,B,...")
    add("-cd", "--config-dir", metavar="DIR", help="also look for config groups here")
    add("-cn", "--config-name", "--config", metavar="FILE", help="a YAML file of settings")
    add("-c", "--cfg", nargs="?", const="job", choices=["job"], help="print the settings and stop")
    return parser
