"""Keeping work that repeats from repeating its warnings."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def filtered(passes: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Each of the package's loggers gets the filter, as a parent's would not see their records."""
    names = [name for name in logging.root.manager.loggerDict if name.startswith("ldr.")]
    for name in names:
        logging.getLogger(name).addFilter(passes)
    try:
        yield
    finally:
        for name in names:
            logging.getLogger(name).removeFilter(passes)


@contextmanager
def each_once() -> Iterator[None]:
    """A message that has been logged is not logged again."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in said
        said.add(record.getMessage())
        return not known

    with filtered(is_new):
        yield
