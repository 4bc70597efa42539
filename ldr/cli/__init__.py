"""The `ldr` command. Nothing heavy is imported until a command needs it."""

import argparse
import os
import sys
from collections.abc import Sequence

from ldr import __version__, signals
from ldr.cli.settings import COMMANDS
from ldr.cli.usage import describe
from ldr.errors import LDRError, printable

_OVERVIEW = """\
Learn what many small related data sets share, and predict for each with calibrated uncertainty.

  ldr train                                       a demo on synthetic tasks
  ldr train data=table data.path=FILE out=RUN     train on columns task, label and features
  ldr validate data.path=FILE out=DIR             measure accuracy by cross-validation
  ldr explain run=RUN out=DIR                     which features matter, and which tasks differ?
  ldr predict run=RUN data.path=FILE out=OUT.csv  predictions with intervals
  ldr evaluate run=RUN data.path=FILE out=DIR     a report on test rows, beside baselines
  ldr plan run=RUN out=DIR                        collect more tasks, or more rows per task?
  ldr adapt run=RUN data.path=FILE out=NEW_RUN    add or update tasks, with no retraining
  ldr export run=RUN out=model.onnx               one file that predicts in onnxruntime
  ldr bounds family=coin                          theory: mutual information and its bounds
  ldr curves experiment=ldr_network               theory: how risk falls with tasks and rows

A task is one of the data sets, such as a hospital's rows. All tasks share a network, the LDR
(low-dimensional representation), and each task has its own linear head on the LDR's features.
`ldr COMMAND --help` lists a command's settings."""

_COMPLETION = ("-sc", "--shell-completion")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake gives status 2 and a message, with no traceback."""
    words = list(sys.argv[1:] if argv is None else argv)
    command = words[0] if words and words[0] in COMMANDS else ""
    program = f"ldr {command}".strip()
    try:
        with signals.handled(signals.interrupt):
            if command and not {*_COMPLETION} & {*words}:
                _run(command, _command_parser(command).parse_intermixed_args(words[1:]))
            else:
                _answer(words[1:] if command else words)
    except (LDRError, OSError) as error:
        print(printable(f"{program}: {error}"), file=sys.stderr)
        return 2
    except signals.Interrupted as stop:
        print(f"{program}: interrupted. {stop.note}".strip(), file=sys.stderr)
        return stop.status
    return 0


def _answer(words: list[str]) -> None:
    """A line that begins with no command asks for help, the version or completion."""
    parser = _parser("ldr", _OVERVIEW)
    parser.add_argument("--version", action="version", version=f"ldr {__version__}")
    wanted = parser.add_mutually_exclusive_group(required=True)
    wanted.add_argument("command", nargs="?", choices=COMMANDS)
    about = 'for tab completion: eval "$(ldr -sc install=bash)"'
    wanted.add_argument(*_COMPLETION, metavar="install=SHELL", help=about)
    request = parser.parse_args(words or ["--help"]).shell_completion
    from ldr.cli import completion

    completion.run(request or "", _command_parser)


def _run(command: str, arguments: argparse.Namespace) -> None:
    # Spinning threads make many small operations twenty times slower on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from ldr.cli import job

    line = arguments.settings, arguments.multirun, arguments.config_dir, arguments.config_name
    with job.advice(command):
        from ldr.cli import compose, launching, mistakes

        if arguments.cfg:
            with mistakes.explained(command):
                jobs = compose.jobs(command, *line)
                texts = [compose.shown(each, arguments.cfg, arguments.resolve) for each in jobs]
            print("---\n".join(texts), end="")
        elif arguments.resolve:
            raise LDRError("--resolve applies to --cfg only.")
        else:
            launching.run(command, *line)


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
    add("-m", "--multirun", action="store_true", help="sweep over KEY=A,B,... with Hydra")
    add("-cd", "--config-dir", metavar="DIR", help="also look for config groups here")
    add("-cn", "--config-name", "--config", metavar="FILE", help="a YAML file of settings")
    parts = ["job", "hydra", "all"]
    add("-c", "--cfg", nargs="?", const="job", choices=parts, help="print the settings and stop")
    add("--resolve", action="store_true", help="with --cfg, fill in each ${...}")
    return parser
