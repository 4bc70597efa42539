"""Forward-mode differentiation of a formula while it is being compiled."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ldr.inference.kernels.cpu.vector import Vector


class Tangent:
    """A `Vector` and its derivative in one variable. It is used like a tensor too."""

    def __init__(self, value: Vector, slope: Vector | None = None) -> None:
        self.value = value
        self.slope = slope
        """`None` for a constant, so that no instructions are spent on zeros."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: Any = None
    ) -> Any:
        return getattr(args[0], function.__name__)(*args[1:], **(kwargs or {}))

    def __add__(self, other: Any) -> "Tangent":
        other = self._like(other)
        return _chain(self.value + other.value, (self, 1), (other, 1))

    def __mul__(self, other: Any) -> "Tangent":
        other = self._like(other)
        return _chain(self.value * other.value, (self, other.value), (other, self.value))

    def __truediv__(self, other: Any) -> "Tangent":
        other = self._like(other)
        ratio = self.value / other.value
        return _chain(ratio, (self, 1 / other.value), (other, -ratio / other.value))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Tangent":
        return _chain(-self.value, (self, -1))

    def __sub__(self, other: Any) -> "Tangent":
        return self + -other

    def __rsub__(self, other: Any) -> "Tangent":
        return -self + other

    def __lt__(self, other: Any) -> Vector:
        return self.value < self._like(other).value

    def zeros_like(self) -> "Tangent":
        return self._like(0)

    def where(self, condition: Vector, other: Any) -> "Tangent":
        other, zero = self._like(other), self.value.like(0)
        slope = (self.slope or zero).where(condition, other.slope or zero)
        return Tangent(self.value.where(condition, other.value), slope)

    def clamp(self, min: Any = None, max: Any = None) -> "Tangent":
        x = self if min is None else self._like(min).where(self.value < min, self)
        return x if max is None else x._like(max).where(x.value > max, x)

    def square(self) -> "Tangent":
        return _chain(self.value.square(), (self, 2 * self.value))

    def exp(self) -> "Tangent":
        value = self.value.exp()
        return _chain(value, (self, value))

    def log(self) -> "Tangent":
        return _chain(self.value.log(), (self, 1 / self.value))

    def sigmoid(self) -> "Tangent":
        value = self.value.sigmoid()
        return _chain(value, (self, value * (1 - value)))

    def log_sigmoid(self) -> "Tangent":
        return _chain(self.value.log_sigmoid(), (self, (-self.value).sigmoid()))

    def special_erfcx(self) -> "Tangent":
        value = self.value.special_erfcx()
        return _chain(value, (self, 2 * self.value * value - 2 / math.sqrt(math.pi)))

    def _like(self, other: Any) -> "Tangent":
        return other if isinstance(other, Tangent) else Tangent(self.value.like(other))


def _chain(value: Vector, *arguments: tuple[Tangent, Vector | float]) -> Tangent:
    """The value of a function, given each of its arguments and its derivative in that."""
    terms = [x.slope * derivative for x, derivative in arguments if x.slope is not None]
    return Tangent(value, sum(terms[1:], terms[0]) if terms else None)
