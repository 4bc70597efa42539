"""What each of torch's operators becomes in ONNX, for tensors of known shapes.

A translation gets the recorder, the operator's result and its arguments, and returns the name of
the result in the graph.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from ldr.export.recorder import Recorder


class Unrecordable(Exception):
    """Something that a function does has no counterpart in the graph. The message says what."""


def _elementwise(kind: str, on: "Recorder", result: Tensor, *operands: Any) -> str:
    kind = "And" if kind == "Mul" and result.dtype == torch.bool else kind
    return on.graph(kind, *(on.name(x, result.dtype) for x in operands))


def _sum(kind: str, on: "Recorder", result: Tensor, a: Any, b: Any, alpha: float = 1) -> str:
    second = on.name(b, result.dtype) if alpha == 1 else _elementwise("Mul", on, result, b, alpha)
    return on.graph(kind, on.name(a, result.dtype), second)


def _comparison(kind: str, on: "Recorder", result: Tensor, a: Tensor, b: Any) -> str:
    return on.graph(kind, *(on.name(x, torch.result_type(a, b)) for x in (a, b)))


def _power(on: "Recorder", result: Tensor, base: Any, exponent: Any) -> str:
    if not isinstance(exponent, Tensor) and exponent == 2:  # which is far faster as a product
        return _elementwise("Mul", on, result, base, base)
    return _elementwise("Pow", on, result, base, exponent)


def _clamp(on: "Recorder", result: Tensor, x: Tensor, min: Any = None, max: Any = None) -> str:
    name = on.name(x, result.dtype)
    for kind, limit in (("Max", min), ("Min", max)):
        name = name if limit is None else on.graph(kind, name, on.name(limit, result.dtype))
    return name


def _where(on: "Recorder", result: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> str:
    return on.graph("Where", on.name(condition), on.name(a, result.dtype), on.name(b, result.dtype))


def _converted(on: "Recorder", result: Tensor, x: Tensor, *_: Any, **__: Any) -> str:
    return on.name(x, result.dtype)


def _reshaped(on: "Recorder", result: Tensor, x: Tensor, *_: Any) -> str:
    return _as_shape(on, result, on.name(x)) if x.shape != result.shape else on.name(x)


def _as_shape(on: "Recorder", result: Tensor, name: str) -> str:
    return on.graph("Reshape", name, np.array(result.shape, np.int64))


def _expanded(on: "Recorder", result: Tensor, x: Tensor, *_: Any, **__: Any) -> str:
    if x.numel() == result.numel():
        return _reshaped(on, result, x)
    return on.graph("Expand", on.name(x), list(result.shape))


def _permuted(on: "Recorder", result: Tensor, x: Tensor, axes: Sequence[int]) -> str:
    order = [axis % x.ndim for axis in axes]
    moved = [axis for axis in order if x.shape[axis] > 1]
    if moved == sorted(moved):
        return _reshaped(on, result, x)
    return on.graph("Transpose", on.name(x), perm=order)


def _transposed(on: "Recorder", result: Tensor, x: Tensor, a: int = 0, b: int = -1) -> str:
    order = list(range(x.ndim))
    order[a], order[b] = order[b], order[a]
    return _permuted(on, result, x, order)


def _sliced(
    on: "Recorder",
    result: Tensor,
    x: Tensor,
    axis: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> str:
    if x.shape == result.shape:
        return on.name(x)
    start, end, step = slice(start, end, step).indices(x.shape[axis])
    return on.graph("Slice", on.name(x), [start], [end], [axis], [step])


def _split(on: "Recorder", parts: list[Tensor], x: Tensor, _: Any, axis: int = 0) -> list[str]:
    ends = np.cumsum([part.shape[axis] for part in parts]).tolist()
    return [
        _sliced(on, part, x, axis, end - part.shape[axis], end)
        for part, end in zip(parts, ends, strict=True)
    ]


def _joined(on: "Recorder", result: Tensor, parts: list[Tensor], axis: int = 0) -> str:
    names = [on.name(x, result.dtype) for x in parts if x.numel()]
    return on.graph("Concat", *names, axis=axis) if len(names) > 1 else names[0]


def _taken(kind: str, on: "Recorder", result: Tensor, x: Tensor, axis: int, index: Any) -> str:
    return on.graph(kind, on.name(x), on.name(index, torch.long), axis=axis)


def _indexed(on: "Recorder", result: Tensor, x: Tensor, indices: list[Tensor | None]) -> str:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) > 1 or given[0][1].dtype == torch.bool:
        raise Unrecordable("indexes a tensor by a mask, or by several tensors at once")
    return _taken("Gather", on, result, x, *given[0])


def _reduced(
    kind: str, on: "Recorder", result: Tensor, x: Tensor, axes: Any = (), keepdim: bool = False
) -> str:
    axes = np.array(() if axes is None else axes, np.int64).reshape(-1)
    return on.graph(kind, on.name(x, result.dtype), axes, keepdims=int(keepdim))


def _argmax(on: "Recorder", result: Tensor, x: Tensor, axis: int, keepdim: bool = False) -> str:
    return on.graph("ArgMax", on.name(x), axis=axis, keepdims=int(keepdim))


def _softmax(kind: str, on: "Recorder", result: Tensor, x: Tensor, axis: int, _: bool) -> str:
    return on.graph(kind, on.name(x), axis=axis)


def _sorted(
    on: "Recorder", result: Any, x: Tensor, axis: int = -1, descending: bool = False
) -> list[str]:
    count = [x.shape[axis]]
    return on.graph.several(2, "TopK", on.name(x), count, axis=axis, largest=int(descending))


def _padded(on: "Recorder", result: Tensor, x: Tensor, pads: list[int], value: float = 0) -> str:
    ends, axes = [*pads[::2], *pads[1::2]], [-1 - i for i in range(len(pads) // 2)]
    return on.graph("Pad", on.name(x), ends, on.name(value, x.dtype), axes)


def _convolved(
    on: "Recorder",
    result: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: list[int],
    pads: list[int],
    dilations: list[int],
    transposed: bool,
    _: list[int],
    groups: int,
) -> str:
    if transposed:
        raise Unrecordable("has a transposed convolution")
    given = (on.name(each) for each in (x, weight, bias) if each is not None)
    return on.graph("Conv", *given, group=groups, **_window(x, strides, pads, dilations))


def _max_pooled(
    on: "Recorder",
    result: Any,
    x: Tensor,
    kernel: list[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (0,),
    dilations: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[str | None]:
    window = _window(x, strides or kernel, pads, dilations)
    window["kernel_shape"] = _for_each_side(x, kernel)
    return [on.graph("MaxPool", on.name(x), ceil_mode=int(ceil_mode), **window), None]


def _average_pooled(
    on: "Recorder",
    result: Tensor,
    x: Tensor,
    kernel: list[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_pads: bool = True,
) -> str:
    window = _window(x, strides or kernel, pads, [1]) | {"kernel_shape": _for_each_side(x, kernel)}
    flags = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_pads)}
    return on.graph("AveragePool", on.name(x), **flags, **window)


def _window(
    x: Tensor, strides: Sequence[int], pads: Sequence[int], dilations: Sequence[int]
) -> dict[str, Any]:
    strides, pads, dilations = (_for_each_side(x, each) for each in (strides, pads, dilations))
    return {"strides": strides, "pads": [*pads, *pads], "dilations": dilations}


def _for_each_side(x: Tensor, sizes: Sequence[int]) -> list[int]:
    return np.broadcast_to(sizes, x.ndim - 2).tolist()


def _each(translate: Callable[..., Any], **kinds: str) -> dict[str, Callable[..., Any]]:
    return {operator: partial(translate, kind) for operator, kind in kinds.items()}


_SAME_NAME = "abs", "ceil", "cos", "exp", "floor", "log", "neg", "reciprocal", "relu", "sigmoid"
_VIEWS = "view", "_unsafe_view", "squeeze", "unsqueeze"

TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **_each(_elementwise, **{x: x.title() for x in (*_SAME_NAME, "sign", "sin", "sqrt", "tanh")}),
    **_each(_elementwise, mul="Mul", div="Div", maximum="Max", minimum="Min"),
    **_each(_elementwise, mm="MatMul", bmm="MatMul", mv="MatMul"),
    **_each(_elementwise, logical_and="And", logical_or="Or", logical_not="Not"),
    **_each(_elementwise, bitwise_and="And", bitwise_or="Or", bitwise_not="Not"),
    **_each(_sum, add="Add", sub="Sub"),
    **_each(_comparison, eq="Equal", lt="Less", le="LessOrEqual"),
    **_each(_comparison, gt="Greater", ge="GreaterOrEqual"),
    **_each(_reduced, sum="ReduceSum", mean="ReduceMean", logsumexp="ReduceLogSumExp"),
    **_each(_reduced, amax="ReduceMax", amin="ReduceMin", any="ReduceMax", all="ReduceMin"),
    **_each(_softmax, _softmax="Softmax", _log_softmax="LogSoftmax"),
    **_each(_taken, select="Gather", index_select="Gather", gather="GatherElements"),
    **dict.fromkeys(("_to_copy", "alias", "clone", "detach"), _converted),
    **dict.fromkeys(_VIEWS, _reshaped),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), _split),
    "argmax": _argmax,
    "avg_pool2d": _average_pooled,
    "cat": _joined,
    "clamp": _clamp,
    "constant_pad_nd": _padded,
    "convolution": _convolved,
    "cumsum": lambda on, result, x, axis: on.graph("CumSum", on.name(x, result.dtype), axis),
    "embedding": lambda on, result, table, index, *_: _taken("Gather", on, result, table, 0, index),
    "expand": _expanded,
    "index": _indexed,
    "isnan": lambda on, result, x: on.graph("IsNaN", on.name(x)),
    "max_pool2d_with_indices": _max_pooled,
    "permute": _permuted,
    "pow": _power,
    "slice": _sliced,
    "sort": _sorted,
    "t": _transposed,
    "transpose": _transposed,
    "where": _where,
}
