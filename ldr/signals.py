"""Ctrl-C and SIGTERM, which both unwind the stack and both end with a status other than zero."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn


class Interrupted(BaseException):
    """Not a KeyboardInterrupt or SystemExit, which Lightning would turn into other statuses."""

    def __init__(self, number: int, note: str = "") -> None:
        super().__init__(number, note)
        self.status, self.note = 128 + number, note


def interrupt(number: int) -> NoReturn:
    """A handler that unwinds the stack."""
    raise Interrupted(number)


def handle(handler: Callable[[int], None]) -> dict[int, object]:
    """Returns the handlers that it replaced. Only the main thread can have any."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    numbers = (signal.SIGINT, signal.SIGTERM)
    return {n: signal.signal(n, lambda number, _: handler(number)) for n in numbers}


@contextmanager
def handled(handler: Callable[[int], None]) -> Iterator[None]:
    """Use this handler for a while."""
    before = handle(handler)
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)  # type: ignore[arg-type]
