"""Starting a process for each device, and telling from within one which it is."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ldr import signals
from ldr.errors import LDRError

RENDEZVOUS = "LDR_RENDEZVOUS"
"""The variable that may hold a `file://` address at which the processes meet."""

_GRACE_SECONDS = 10

T = TypeVar("T")


class Topology(NamedTuple):
    """The distributed context as a launcher states it, before any process group exists."""

    rank: int = 0
    size: int = 1
    devices: int = 1
    """The processes on each machine."""
    launcher: str | None = None


def topology() -> Topology:
    """From the variables that torchrun, srun or `launch` has set."""

    def number(name: str) -> int:
        return int(os.environ.get(name, 1))

    if "TORCHELASTIC_RUN_ID" in os.environ:
        return Topology(
            number("RANK"), number("WORLD_SIZE"), number("LOCAL_WORLD_SIZE"), "torchrun"
        )
    if (size := number("SLURM_STEP_NUM_TASKS")) > 1:  # which sbatch alone does not set
        return Topology(
            number("SLURM_PROCID"), size, size // number("SLURM_STEP_NUM_NODES"), "srun"
        )
    return Topology()


def launch(work: Callable[[], T], devices: int) -> T:
    """Do `work` in so many processes, and return what the first one does.

    A signal is passed on to them. The first failure ends them all, and is raised here, once.
    torchrun and Lightning's launchers would listen on every interface, and keep only tracebacks.
    """
    context = multiprocessing.get_context("spawn")
    # A child takes up its parent's default method, and would not know that of a joblib worker.
    if multiprocessing.get_start_method(True) not in (
        None,
        *multiprocessing.get_all_start_methods(),
    ):
        multiprocessing.set_start_method("spawn", force=True)
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(devices)]
        children = [
            context.Process(target=_child, args=(work, _variables(rank, devices, folder), sender))
            for rank, (_, sender) in enumerate(pipes)
        ]

        def forward(number: int) -> None:
            for child in children:
                if child.pid and child.is_alive():
                    os.kill(child.pid, number)

        with signals.handled(forward):
            for child, (_, sender) in zip(children, pipes, strict=True):
                child.start()
                sender.close()
            outcomes = _outcomes([receiver for receiver, _ in pipes], forward)
            failures = [each for each in outcomes.values() if isinstance(each, BaseException)]
            for child in children:
                child.join(_GRACE_SECONDS if failures else None)
                child.kill()
    # The others fail in turn when one goes, so the cause is whatever has a message of its own.
    explained = [f for f in failures if isinstance(f, LDRError | OSError | signals.Interrupted)]
    explained.sort(key=lambda failure: getattr(failure, "note", None) == "")
    if failures:
        raise (explained or failures)[0]
    return outcomes[0]


def _outcomes(receivers: list[Any], forward: Callable[[int], None]) -> dict[int, Any]:
    """Each rank's result or failure, in the order of arrival. After a failure it waits a while."""
    outcomes: dict[int, Any] = {}
    waiting, patience = list(receivers), None
    while waiting and (ready := wait(waiting, patience)):
        for receiver in [each for each in waiting if each in ready]:
            waiting.remove(receiver)
            try:
                outcome = receiver.recv()
            except EOFError:
                outcome = LDRError("A training process was killed, perhaps for want of memory.")
            outcomes[receivers.index(receiver)] = outcome
            if isinstance(outcome, BaseException):
                patience = _GRACE_SECONDS
                forward(signal.SIGTERM)
    return outcomes


def _variables(rank: int, devices: int, folder: str) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    usual = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": max((os.cpu_count() or 1) // devices, 1),
    }
    own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": devices, "LOCAL_WORLD_SIZE": devices}
    meeting = {"TORCHELASTIC_RUN_ID": "ldr", RENDEZVOUS: f"file://{Path(folder, 'store')}"}
    return {name: str(value) for name, value in {**usual, **os.environ, **own, **meeting}.items()}


def _child(work: Callable[[], object], variables: dict[str, str], sender: Any) -> None:
    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    os.environ.update(variables)
    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        signals.handle(signals.interrupt)
        outcome = work()
    except (LDRError, OSError, signals.Interrupted) as error:
        outcome = error
    except Exception:
        outcome = RuntimeError(f"Rank {variables['RANK']} failed:\n{traceback.format_exc()}")
    signals.handle(lambda _: None)
    sender.send(outcome)
