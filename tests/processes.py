"""Real subprocesses that cost no imports, because they fork from a server that has done those."""

import multiprocessing
import os
import signal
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


class Stepped(Child):
    """Stops before each of these audit events in the working folder, until it is told to go on.

    Iterating gives the name of the file at each stop.
    """

    def __init__(self, events, function, *arguments):
        self.pipe, theirs = _CONTEXT.Pipe()
        super().__init__(_stepping, theirs, events, function, arguments)
        theirs.close()
        self.stops = self._stops()

    def __iter__(self):
        return (name for name in self.stops)  # so that leaving a loop closes nothing

    def _stops(self):
        while self.pipe.poll(180):
            try:
                yield self.pipe.recv()
            except EOFError:
                return
            self.pipe.send(None)

    def until(self, name):
        assert name in self, f"it never came to {name}"
        return self

    def ended(self):
        list(self)
        return super().ended()

    def kill(self):
        self.process.kill()
        assert super().ended()[0] == -signal.SIGKILL


CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")


def _stepping(pipe, events, function, arguments):
    def stop(event, details):
        named = event in events and isinstance(details[0], str | Path)
        if named and Path(details[0]).absolute().is_relative_to(here):
            pipe.send(Path(details[0]).name)
            pipe.recv()

    here = Path.cwd()
    sys.addaudithook(stop)
    return function(*arguments)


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
