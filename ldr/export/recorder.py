"""Runs a function of tensors once, and adds to an ONNX graph what it does with its inputs.

Whatever does not depend on the inputs is computed now and becomes a constant, and every shape is
fixed. Unlike `torch.onnx.export`, this keeps float64 throughout, records loops, and takes well
under a second.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ldr.export import special
from ldr.export.formulas import FORMULAS
from ldr.export.graph import Graph
from ldr.export.operators import TRANSLATIONS, Unrecordable
from ldr.likelihoods import recordable

_MOST_TURNS = 200  # of a loop, which bisection over all of float64 does not reach
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_OF_SHAPE_ALONE = {
    *("new_empty", "new_full", "new_ones", "new_zeros"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
}
_READS = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__}
_READS |= {Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__}


@recordable.recordable
def require(holds: Tensor, message: str, value: Tensor) -> Tensor:
    """The value. In the graph, onnxruntime fails with the message unless all of `holds` is true."""
    return value


@recordable.recordable
def variable(value: Tensor) -> Tensor:
    """The value, from which nothing is computed in advance, as that could fill the file."""
    return value


def record(graph: Graph, function: Callable[[Tensor], Tensor], name: str, example: Tensor) -> str:
    """The name of the function's result for the value `name`, which is shaped like the example."""
    recorder = Recorder(graph)
    with torch.no_grad(), _Calls(recorder), recorder:
        result = function(recorder.bound(example, name))
    return recorder.name(result)


class _Value(NamedTuple):
    tensor: Tensor
    """Kept, so that no other tensor takes its id."""
    name: str | None
    writes: int
    """How often its memory had been written to when it was named."""


class Recorder(TorchDispatchMode):
    """Sees each operator that torch runs, and knows the tensors that depend on the inputs."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self._values: dict[int, _Value] = {}
        self._writes: Counter[int] = Counter()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import torch's compiler, which takes seconds

    def varies(self, x: Any) -> bool:
        """Whether it is a tensor that depends on the inputs."""
        return isinstance(x, Tensor) and (id(x) in self._values or _memory(x) in self._writes)

    def name(self, x: Any, dtype: torch.dtype | None = None) -> str:
        """Of a tensor or a number in the graph, in this type."""
        kind = _numpy_type(dtype) if dtype else None
        if not self.varies(x):
            return self.graph.constant(x.detach().numpy() if isinstance(x, Tensor) else x, kind)
        value = self._values.get(id(x))
        if not value or value.writes != self._writes[_memory(x)]:
            raise Unrecordable("changes a part or a view of a tensor in place")
        if value.name is None:
            raise Unrecordable("uses the indices of a pooling")
        return value.name if kind is None or dtype == x.dtype else self.graph.cast(value.name, kind)

    def bound(self, like: Tensor, name: str | None) -> Tensor:
        """A new tensor that stands for this value of the graph."""
        with torch._C._DisableTorchDispatch():
            tensor = like.clone()
        self._bind(tensor, name)
        return tensor

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, called = kwargs or {}, func.overloadpacket.__name__
        if called in _OF_SHAPE_ALONE or not any(map(self.varies, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if not called.endswith("_"):
            return self._recorded(func, args, kwargs)
        target = args[0]
        if called == "copy_" or not hasattr(torch.ops.aten, called[:-1]):
            raise Unrecordable(f"writes to a tensor in place with {called}")
        with self:
            result = getattr(torch.ops.aten, called[:-1])(*args, **kwargs)
        name = self.name(result, target.dtype)
        func(*args, **kwargs)
        if torch.Tag.inplace_view not in func.tags and target.numel():
            self._writes[_memory(target)] += 1
        self._bind(target, name)
        return target

    def _recorded(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        called = func.overloadpacket.__name__
        kwargs = {key: x for key, x in kwargs.items() if x is not None}
        if called not in TRANSLATIONS:
            composite = func.has_kernel_for_dispatch_key(_COMPOSITE) and func.decompose
            formula: Any = FORMULAS.get(called) or composite or _decompositions().get(func)
            _check(called, formula, *args, **kwargs)
            with self:
                return formula(*args, **kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not result.numel():
            return result
        _check(called, TRANSLATIONS[called], self, result, *args, **kwargs)
        names = TRANSLATIONS[called](self, result, *args, **kwargs)
        for tensor, name in zip(tree_leaves(result), tree_leaves(names), strict=True):
            self._bind(tensor, name)
        return result

    def _bind(self, tensor: Tensor, name: str | None) -> None:
        self._values[id(tensor)] = _Value(tensor, name, self._writes[_memory(tensor)])


class _Calls(TorchFunctionMode):
    """Sees the calls of whole functions, and so can turn a loop or a mask into a body."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.graph = recorder, recorder.graph
        self._counterparts: dict[Any, Callable[..., Any]] = {
            recordable.iterate: self._iterate,
            recordable.only_where: self._only_where,
            recordable.is_uncertain: recorder.varies,
            recordable.betainc: special.betainc,
            recordable.sample_quantiles: special.sample_quantiles,
            require: self._require,
            variable: lambda value: recorder.bound(value, recorder.name(value)),
        }

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS and self.recorder.varies(args[0]):
            raise Unrecordable("reads the values of a tensor in Python")
        if func not in self._counterparts:
            return func(*args, **kwargs or {})
        with self:
            return self._counterparts[func](*args)

    def _iterate(
        self,
        step: Callable[..., Sequence[Tensor]],
        unfinished: Callable[..., Tensor],
        *state: Tensor,
    ) -> tuple[Tensor, ...]:
        graph, name, bound = self.graph, self.recorder.name, self.recorder.bound
        start = [name(x) for x in (unfinished(*state).any(), *state)]
        with graph.body() as body:
            graph.input(np.int64, ())
            graph.input(bool, ())
            after = step(*(bound(x, graph.input(_numpy_type(x.dtype), x.shape)) for x in state))
            for x in (unfinished(*after).any(), *after):
                self._output(x)
        names = graph.several(len(state), "Loop", _MOST_TURNS, *start, body=body)
        return tuple(map(bound, after, names))

    def _only_where(
        self, chosen: Tensor, compute: Callable[..., Tensor], otherwise: Tensor, *given: Tensor
    ) -> Tensor:
        """All rows are computed if any is chosen."""
        with self.graph.body() as some:
            self._output(result := compute(*given).where(chosen, otherwise))
        with self.graph.body() as none:
            self._output(otherwise)
        needed = self.recorder.name(chosen.any())
        name = self.graph("If", needed, then_branch=some, else_branch=none)
        return self.recorder.bound(result, name)

    def _require(self, holds: Tensor, message: str, value: Tensor) -> Tensor:
        """ONNX cannot raise an error, but one about an index out of range names its node."""
        place = self.recorder.name((~holds).any(), torch.long)
        values = self.recorder.name(value.unsqueeze(0))
        return self.recorder.bound(value, self.graph("Gather", values, place, name=message))

    def _output(self, x: Tensor) -> None:
        self.graph.output(self.recorder.name(x), _numpy_type(x.dtype), x.shape)


def _check(called: str, counterpart: Any, *args: Any, **kwargs: Any) -> None:
    """Refuse an operator that has no counterpart, or none that takes these options."""
    try:
        _signature(counterpart).bind(*args, **kwargs)
    except TypeError as error:
        options = " with options that are not supported" if counterpart else ""
        raise Unrecordable(f"uses the operator {called}{options}") from error


_signature = cache(inspect.signature)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """torch's own formulas for its rarer operators."""
    return torch.export.default_decompositions().materialize()


def _numpy_type(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
