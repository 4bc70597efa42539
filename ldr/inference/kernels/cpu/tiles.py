"""Matrix products, a square tile at a time, with the tile's sums held in registers.

A matrix holds vectors, one for each head in a block, or plain numbers that all heads share. Tiles
at an edge repeat the last row or column, so a matrix needs no padding.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ldr.inference.kernels.cpu.lanes import LanesType, across
from ldr.inference.kernels.cpu.vector import AVX512, LANES, Vector

Tile = list[list[Vector]]


def _side(matrix: types.Array) -> int:
    """The largest tile that the registers hold. A vector of doubles takes two."""
    return (4 if AVX512 else 3) - (matrix.dtype.element == types.float64)


@intrinsic
def tile_side(typing: Any, matrix: types.Array) -> Any:
    """The side of a tile of this dtype, as a constant in a kernel."""
    return types.intp(matrix), lambda *_: cgutils.intp_t(_side(matrix))


class _Matrix:
    """Emits the loads and stores of one of a kernel's arrays."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kind: types.Array, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self.builder, self.data = builder, array.data
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)
        self.shared = not isinstance(kind.dtype, LanesType)

    def span(self, axis: int, first: ir.Value, count: int) -> list[ir.Value]:
        builder = self.builder
        last = builder.sub(self.shape[axis], first.type(1))
        wanted = [builder.add(first, first.type(i)) for i in range(count)]
        return [builder.select(builder.icmp_signed("<", i, last), i, last) for i in wanted]

    def address(self, row: ir.Value, column: ir.Value) -> ir.Value:
        builder = self.builder
        place = builder.bitcast(self.data, cgutils.voidptr_t)
        for index, stride in zip((row, column), self.strides, strict=True):
            place = builder.gep(place, [builder.mul(index, stride)], inbounds=True)
        return builder.bitcast(place, self.data.type)

    def load(self, row: ir.Value, column: ir.Value, like: Vector) -> Vector:
        return like.like(self.builder.load(self.address(row, column)))


def _tile_operation(finish: Callable[..., Tile]) -> Any:
    """Makes f(out, left, right, i, j, depth), which writes the tile of `out` at (i, j).

    `finish` gets that tile of left[:, :depth] @ right[:, :depth].T, and loaders of the same tile of
    `out` and of the diagonal tile of `right`.
    """

    def typer(typing: Any, out: Any, left: Any, right: Any, i: Any, j: Any, depth: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            kinds = (out, left, right)
            target, first, second = (
                _Matrix(context, builder, *pair) for pair in zip(kinds, values, strict=False)
            )
            zero = Vector(builder, context.get_constant_null(left.dtype))
            rows = target.span(0, values[3], _side(left))
            columns = target.span(1, values[4], _side(left))
            tile = finish(
                _product(first, rows, second, columns, values[5], zero),
                lambda a, b: target.load(rows[a], columns[b], zero),
                lambda a, b: second.load(columns[a], columns[b], zero),
            )
            # Backward, so that a repeated row or column is overwritten by its original.
            for row, entries in reversed(list(zip(rows, tile, strict=True))):
                for column, entry in reversed(list(zip(columns, entries, strict=True))):
                    builder.store(_stored(entry, target), target.address(row, column))

        return types.none(out, left, right, types.intp, types.intp, types.intp), emit

    typer.__name__, typer.__doc__ = finish.__name__, finish.__doc__
    return intrinsic(typer)


def _product(
    left: _Matrix, rows: list[Any], right: _Matrix, columns: list[Any], depth: Any, zero: Vector
) -> Tile:
    builder = left.builder
    sums = [[cgutils.alloca_once_value(builder, zero.value) for _ in columns] for _ in rows]
    with cgutils.for_range(builder, depth) as loop:
        seconds = [right.load(column, loop.index, zero) for column in columns]
        for row, slots in zip(rows, sums, strict=True):
            first = left.load(row, loop.index, zero)
            for second, slot in zip(seconds, slots, strict=True):
                builder.store((first * second + builder.load(slot)).value, slot)
    return [[Vector(builder, builder.load(slot)) for slot in slots] for slots in sums]


def _stored(entry: Vector, target: _Matrix) -> ir.Value:
    """A matrix that heads share gets the sum over them."""
    if not target.shared:
        return entry.value
    summed = across(entry, cgutils.intp_t(LANES))
    return entry.builder.extract_element(summed.value, cgutils.int32_t(0))


@_tile_operation
def set_tile(product: Tile, old: Any, diagonal: Any) -> Tile:
    """out = product."""
    return product


@_tile_operation
def subtract_tile(product: Tile, old: Any, diagonal: Any) -> Tile:
    """out = out - product."""
    return [[old(a, b) - x for b, x in enumerate(row)] for a, row in enumerate(product)]


@_tile_operation
def substitute_tile(product: Tile, old: Any, diagonal: Any) -> Tile:
    """out = (out - product) D^-T, where D is lower triangular and holds its diagonal inverted."""
    for a, row in enumerate(product):
        for b in range(len(row)):
            row[b] = old(a, b) - row[b]
            for k in range(b):
                row[b] -= row[k] * diagonal(b, k)
            row[b] *= diagonal(b, b)
    return product
