"""Real subprocesses that cost no imports, because they fork from a server that has done those."""

import multiprocessing
import os
import sys
from pathlib import Path

from ldr.cli import main
from ldr.training.trajectory import Trajectory

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["ldr.cli.train", "ldr.cli.compose", "torch._dynamo"])


class Child:
    """Runs a function of a test module. What it prints goes to a file in the working folder."""

    def __init__(self, function, *arguments, variables=None):
        self.log = Path(f"child-{id(self)}.log").resolve()
        given = (self.log, variables or {}, function, arguments)
        self.process = _CONTEXT.Process(target=_run, args=given)
        self.process.start()

    def ended(self):
        """Its exit status and its output."""
        self.process.join(180)
        self.process.kill()
        printed = self.log.read_text()
        self.log.unlink()
        return self.process.exitcode, printed


def _run(log, variables, function, arguments):
    os.chdir(log.parent)
    os.environ.update(variables)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.exit(function(*arguments))


def signalled(words, step=None, number=None):
    """The `ldr` command, which gets a signal in the middle of a step."""
    advance = Trajectory.advance

    def interrupted(self, *arguments):
        if self.state.step + 1 == step:
            os.kill(os.getpid(), number)
        return advance(self, *arguments)

    Trajectory.advance = interrupted
    return main(words)
