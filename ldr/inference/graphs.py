"""Replaying a step as CUDA graphs, because a small network is bound by its kernel launches."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ldr.ragged.batch import Batch

log = logging.getLogger(__name__)

T = TypeVar("T")
Recorder = Callable[[Callable[[], Any]], tuple[Callable[[], None], Any]]
"""Records some work; returns a way to do it again, and the tensors that it then overwrites."""

_CAPTURE_AT, _CHECK_AT = 2, 3  # calls with one shape
_MOST_GRAPHS = 128
_TOLERANCE = 0.02  # bf16 sums, taken in another order


def static(batch: Batch) -> Batch:
    """The batch in one of a few shapes. What is added has no weight, and changes no result."""
    if (shape := _static_shape(batch)) == (*batch.mask.shape, len(batch.inputs)):
        return batch
    tasks, width, rows = shape
    grid = (0, width - batch.mask.shape[1], 0, tasks - len(batch.mask))
    return Batch(
        inputs=pad(batch.inputs, (0, 0, 0, rows - len(batch.inputs))),
        index=pad(batch.index, grid),
        labels=pad(batch.labels, grid),
        mask=pad(batch.mask, grid),
        weight=pad(batch.weight, grid[2:]),
        tasks=pad(batch.tasks, grid[2:]),
        extras={name: pad(extra, grid, value=1.0) for name, extra in batch.extras.items()},
    )


def _static_shape(batch: Batch) -> tuple[int, int, int]:
    tasks, width = (_round_up(size, bits=4) for size in batch.mask.shape)
    return tasks, width, min(_round_up(len(batch.inputs), bits=2), tasks * width)


def _round_up(size: int, bits: int) -> int:
    """To a number with only so many leading bits."""
    unit = 1 << max(size.bit_length() - bits, 0)
    return -(-size // unit) * unit


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: Any

    def __call__(self, arguments: Any) -> Any:
        for own, given in zip(self.inputs, _tensors(arguments), strict=True):
            own.copy_(given)
        self.replay()
        # The next replay of any graph may overwrite them.
        return _cloned(self.outputs)


class Graphs:
    """Calls pure functions of tensors, through a graph for each shape that recurs.

    A graph is checked against the function itself, on other inputs than it was captured with.
    After any failure, everything runs eagerly.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._graphs: dict[Hashable, _Graph] = {}
        self._calls: Counter[Hashable] = Counter()
        self.failed = False

    def __len__(self) -> int:
        return len(self._graphs)

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.failed:
            return function(*arguments)
        leaves = _leaves(arguments)
        key = (function, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves))
        self._calls[key] += 1
        calls, graph = self._calls[key], self._graphs.get(key)
        if graph and calls > _CHECK_AT:
            return graph(arguments)
        result = function(*arguments)
        try:
            if graph:
                _check(graph(arguments), result)
            elif calls == _CAPTURE_AT and len(self) < _MOST_GRAPHS:
                own = _cloned(arguments)
                self._graphs[key] = _Graph(_tensors(own), *self._recorder(lambda: function(*own)))
        except Exception as error:
            self.failed = True
            self._graphs.clear()
            cause = str(error).partition("\n")[0]
            log.warning(f"The step cannot run as a CUDA graph, so it runs eagerly: {cause}")
        return result


class CudaRecorder:
    """Its graphs share their scratch memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._scratch: tuple[torch.cuda.Stream, Any] | None = None

    def __call__(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        self._scratch = self._scratch or (torch.cuda.Stream(), torch.cuda.graph_pool_handle())
        (stream, pool), graph = self._scratch, torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # This context restores the stream even when the capture's own fails to.
        with torch.cuda.stream(stream), _generator_kept():
            _rehearse(work)
            # NCCL's watchdog thread makes calls that a global capture forbids.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                outputs = work()
        return graph.replay, outputs


@contextmanager
def _generator_kept() -> Iterator[None]:
    """A capture that fails leaves torch 2.11's default generator refusing to draw outside one."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    spare = generator.clone_state()
    try:
        yield
    except Exception:
        generator.graphsafe_set_state(spare)
        raise


def _rehearse(work: Callable[[], Any]) -> None:
    """Sets up the stream's workspaces, and finds any wait that would spoil a capture."""
    before = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        work()
    finally:
        torch.cuda.set_sync_debug_mode(before)
        torch.cuda.synchronize()


def _leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, tuple | dict):
        return [tree]
    return [
        x for part in (tree.values() if isinstance(tree, dict) else tree) for x in _leaves(part)
    ]


def _cloned(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _cloned(part) for name, part in tree.items()}
    if isinstance(tree, tuple):  # which may be a named one
        return getattr(tree, "_make", tuple)(map(_cloned, tree))
    return tree.clone() if isinstance(tree, Tensor) else tree


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(tree) if isinstance(leaf, Tensor)]


def _check(replayed: Any, eager: Any) -> None:
    for pair in zip(_tensors(replayed), _tensors(eager), strict=True):
        found, wanted = (x.double().nan_to_num(0, 0, 0) for x in pair)
        if (found - wanted).norm() > _TOLERANCE * (wanted.norm() + _TOLERANCE):
            raise RuntimeError("its replay gave another result")
