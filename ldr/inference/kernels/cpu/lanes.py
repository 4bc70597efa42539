"""Teaches Numba to compute with vectors, and to index arrays of them.

Outside a kernel, an array of vectors is a NumPy array whose last axis has `LANES` entries.
"""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model
from numba.np.arrayobj import populate_array
from numpy.typing import DTypeLike

from ldr.inference.kernels.cpu.vector import LANES, Vector

Lanes = Any
"""Within a kernel: one vector."""
Vectors = Any
"""Within a kernel: an array of vectors."""


class LanesType(types.Type):
    """Numba's type for a SIMD vector of `LANES` elements."""

    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"{element}x{LANES}")

    def can_convert_from(self, context: Any, other: types.Type) -> Conversion | None:
        """A number fills every lane."""
        return Conversion.safe if isinstance(other, types.Float) else None


MASK = LanesType(types.boolean)


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


@lower_cast(types.Float, LanesType)
def _fill(context: Any, builder: ir.IRBuilder, _: Any, kind: LanesType, value: ir.Value) -> Any:
    return Vector(builder, context.get_constant_null(kind)).like(value).value


def extend(function: Any, formula: Callable[..., Any], returns: types.Type | None = None) -> None:
    """In a kernel, calling `function` on vectors inlines `formula`.

    Unless `returns` says otherwise, the result has the type of the first vector of floats.
    """

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple[types.Type, ...], keywords: Any) -> Any:
            kinds = [kind for kind in arguments if isinstance(kind, LanesType)]
            floats = [kind for kind in kinds if kind != MASK]
            return (returns or (floats or kinds)[0])(*arguments) if kinds else None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        pairs = zip(signature.args, values, strict=True)
        result = formula(*(Vector(builder, x) if isinstance(k, LanesType) else x for k, x in pairs))
        return result.value if isinstance(result, Vector) else result

    infer_global(function, types.Function(Typing))
    lower_builtin(function, LanesType, types.VarArg(types.Any))(emit)
    lower_builtin(function, types.Float, LanesType)(emit)


def inlined(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Lets kernels call a formula whose first argument is a vector."""
    extend(formula, formula)
    return formula


for _name in ("add", "sub", "mul", "truediv"):
    extend(getattr(operator, _name), getattr(operator, _name))
    extend(getattr(operator, f"i{_name}"), getattr(operator, _name))
extend(operator.neg, operator.neg)
extend(operator.lt, operator.lt, MASK)
extend(operator.gt, operator.gt, MASK)
extend(operator.and_, operator.and_)
extend(abs, Vector.abs)
extend(max, Vector.clamp)
extend(min, lambda x, most: x.clamp(max=most))
extend(any, Vector.any, types.boolean)
for _name in ("sqrt", "exp", "log", "tanh"):
    extend(getattr(math, _name), getattr(Vector, _name))


@inlined
def where(condition: Vector, chosen: Vector, other: Any) -> Vector:
    """As `torch.where`, lane by lane."""
    return chosen.where(condition, other)


@inlined
def across(x: Vector, spread: ir.Value) -> Vector:
    """In each lane, the sum over its group of `spread` neighbouring lanes."""
    for distance in (1 << bit for bit in range(LANES.bit_length() - 1)):
        both = x + x.shuffle([lane ^ distance for lane in range(LANES)])
        within = x.builder.icmp_signed(">", spread, spread.type(distance))
        x = Vector(x.builder, x.builder.select(within, both.value, x.value))
    return x


@intrinsic
def total(typing: Any, x: LanesType) -> Any:
    """The sum over all lanes, as a number."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        summed = across(Vector(builder, values[0]), cgutils.intp_t(LANES))
        return builder.extract_element(summed.value, cgutils.int32_t(0))

    return x.element(x), emit


@intrinsic
def zero(typing: Any, like: types.Array) -> Any:
    """A vector of zeros, such as that array holds."""
    return like.dtype(like), lambda context, *_: context.get_constant_null(like.dtype)


@intrinsic
def vectors(typing: Any, array: types.Array) -> Any:
    """A view of an array from `empty`, with its last axis as the lanes."""
    result = types.Array(LanesType(array.dtype), array.ndim - 1, "C")

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        source = context.make_array(array)(context, builder, values[0])
        shape = cgutils.unpack_tuple(builder, source.shape)[:-1]
        return _array(context, builder, result, source.data, shape)

    return (result(array), emit) if array.layout == "C" else None


def _array(context: Any, builder: ir.IRBuilder, kind: types.Array, data: Any, shape: Any) -> Any:
    element = context.get_data_type(kind.dtype)
    strides = [cgutils.intp_t(context.get_abi_sizeof(element))]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
    array = context.make_array(kind)(context, builder)
    populate_array(
        array, builder.bitcast(data, element.as_pointer()), shape, strides, strides[-1], None
    )
    return array._getvalue()


def empty(*shape: int, dtype: DTypeLike) -> np.ndarray:
    """Room for vectors. Kernels rely on each one's being aligned to its own size."""
    size = np.dtype(dtype).itemsize * LANES
    memory = np.empty(size * (math.prod(shape) + 1), np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # `.ctypes` is slow
    return np.ndarray((*shape, LANES), dtype, memory, -address % size)


@intrinsic
def converted(typing: Any, x: LanesType, like: types.Array) -> Any:
    """The vector in the precision of that array, which holds numbers or vectors."""
    result = like.dtype if isinstance(like.dtype, LanesType) else LanesType(like.dtype)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        template = Vector(builder, context.get_constant_null(result))
        return template.like(values[0]).value

    return result(x, like), emit
