"""Inputs that are several tensors, or that vary in shape, as the flat rows that batches hold."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ldr.errors import LDRError

Inputs = Tensor | tuple[Tensor, ...] | dict[str, Tensor]
Fields = tuple[NDArray, ...]
"""The tensors of some rows' inputs, in the order of a `Packing`'s names."""

_INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")
_LARGEST_INTEGER = 2**24  # that float32 holds exactly


@dataclass(frozen=True)
class Packing:
    """A row is its tensors end to end. If it is `ragged`, their sizes lead and zeros follow."""

    container: str
    """`tensor`, `tuple` or `dict`."""
    names: list[str]
    dtypes: list[str]
    """`float`, or the name of a type of integers."""
    shapes: list[list[int]]
    """Of a row's tensors; if it is `ragged`, of a typical row's."""
    ragged: bool = False

    @classmethod
    def of(cls, inputs: Any) -> "Packing":
        """The one that suits this batch of tensors or arrays."""
        container, named = _named(inputs)
        names = sorted(named) if container == "dict" else list(named)
        arrays = [_array(name, named[name]) for name in names]
        dtypes = [x.dtype.name if x.dtype.name in _INTEGERS else "float" for x in arrays]
        return cls(container, names, dtypes, [list(array.shape[1:]) for array in arrays])

    @property
    def width(self) -> int:
        """Of a typical row."""
        return self._header + sum(map(math.prod, self.shapes))

    @property
    def _header(self) -> int:
        return sum(map(len, self.shapes)) if self.ragged else 0

    def describe(self) -> str:
        """For a message."""
        shapes = [str(["any"] * len(x) if self.ragged else x).replace("'", "") for x in self.shapes]
        if self.container == "dict":
            shapes = [f"{name!r} {shape}" for name, shape in zip(self.names, shapes, strict=True)]
        listed = ", ".join(shapes)
        return listed if self.container == "tensor" else f"a {self.container} of {listed}"

    def shaped_as(self, fields: Sequence[NDArray]) -> "Packing":
        """With the shapes that these tensors' rows have."""
        return replace(self, shapes=[list(field.shape[1:]) for field in fields])

    def accepts(self, other: "Packing") -> bool:
        """Whether inputs like the `other`'s can be packed in this way."""

        def form(packing: Packing) -> list[Any]:
            shapes = [len(shape) if self.ragged else shape for shape in packing.shapes]
            return [packing.container, packing.names, shapes]

        return form(self) == form(other)

    def fields(self, inputs: Any) -> Fields:
        """The tensors of a batch of inputs."""
        named = _named(inputs)[1]
        return tuple(_array(name, named[name]) for name in self.names)

    def pack(self, batches: Sequence[Fields]) -> NDArray[np.float32]:
        """[rows, as many numbers as the longest needs]."""
        widths = (sum(math.prod(field.shape[1:]) for field in fields) for fields in batches)
        rows = sum(len(fields[0]) for fields in batches)
        packed = np.zeros((rows, self._header + max(widths, default=0)), np.float32)
        first = 0
        for fields in batches:
            own, start = packed[first : first + len(fields[0])], self._header
            if self.ragged:
                own[:, :start] = [size for field in fields for size in field.shape[1:]]
            for name, dtype, field in zip(self.names, self.dtypes, fields, strict=True):
                largest = _LARGEST_INTEGER if dtype in _INTEGERS else np.finfo(np.float32).max
                if (bad := ~(np.abs(field) <= np.float64(largest))).any():
                    raise LDRError(
                        f"The input {name!r} holds {field[bad][0]}, which cannot be one."
                    )
                end = start + math.prod(field.shape[1:])
                own[:, start:end], start = field.reshape(len(own), -1), end
            first += len(own)
        return packed

    def groups(self, rows: Tensor) -> list[Tensor]:
        """The numbers of ragged rows, with those whose tensors have equal shapes together."""
        shapes = rows[:, : self._header].cpu().unique(dim=0, return_inverse=True)[1]
        return list(shapes.argsort(stable=True).split(shapes.bincount().tolist()))

    def unpack(self, rows: Tensor, floats: torch.dtype) -> Inputs:
        """The inverse of `pack`, for rows of one group."""
        tensors, start = [], self._header
        for dtype, shape in zip(self.dtypes, self._shapes_of(rows[0]), strict=True):
            end = start + math.prod(shape)
            tensor = rows[:, start:end].reshape(len(rows), *shape)
            tensors.append(
                tensor.to(getattr(torch, dtype) if dtype in _INTEGERS else floats, copy=True)
            )
            start = end
        if self.container == "dict":
            return dict(zip(self.names, tensors, strict=True))
        return tuple(tensors) if self.container == "tuple" else tensors[0]

    def ones(self, rows: int) -> Tensor:
        """Packed rows to try a module on. A mask or a length of zero could make it fail."""
        return torch.from_numpy(self.pack([tuple(np.ones((rows, *x)) for x in self.shapes)]))

    def _shapes_of(self, row: Tensor) -> Iterator[list[int]]:
        sizes = iter(row[: self._header].long().tolist())
        return ([next(sizes) for _ in shape] if self.ragged else shape for shape in self.shapes)


def _named(inputs: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return "dict", {str(name): value for name, value in inputs.items()}
    if isinstance(inputs, list | tuple):
        return "tuple", {str(place): value for place, value in enumerate(inputs)}
    return "tensor", {"x": inputs}


def to_numpy(tensor: Tensor) -> NDArray:
    """From any device. NumPy has no bfloat16."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _array(name: str, value: Any) -> NDArray:
    value = to_numpy(value) if isinstance(value, Tensor) else value
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or not value.ndim:
        raise TypeError(f"{name!r} is a {type(value).__name__}")
    return value
