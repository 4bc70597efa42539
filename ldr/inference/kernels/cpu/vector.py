"""A SIMD vector that is used like a tensor, and emits LLVM instructions in place of computing.

So an elementwise formula is written once, in Python, and is inlined into every kernel that uses
it. The elementary functions are here too, because LLVM would call libm once for each lane.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils

from ldr.inference.kernels.polynomials import erfcx_ratio, log1p_ratio, polynomial, tail_ratio

_FEATURES = numba.config.CPU_FEATURES
AVX512 = "+avx512f" in (
    binding.get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES
)
LANES = 16 if AVX512 else 8

_FLAGS = ("contract",)  # allows fused multiply-adds, and nothing that would lose a NaN
_FURTHEST = 9.0  # standard deviations, beyond which a normal tail is lost in rounding


class Vector:
    """`LANES` floats of 32 or 64 bits, or as many truth values."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: Any = None
    ) -> Any:
        return getattr(args[0], function.__name__)(*args[1:], **(kwargs or {}))

    @property
    def single(self) -> bool:
        return self.value.type.element == ir.FloatType()

    def like(self, other: Any) -> "Vector":
        """A number, a scalar or a vector, as a vector of this one's type."""
        builder, kind = self.builder, self.value.type
        if isinstance(other, int | float):
            return Vector(builder, ir.Constant(kind, [float(other)] * LANES))
        value = other.value if isinstance(other, Vector) else other
        if not isinstance(value.type, ir.VectorType):
            blank = ir.Constant(ir.VectorType(value.type, LANES), None)
            first = builder.insert_element(blank, value, ir.IntType(32)(0))
            value = Vector(builder, first).shuffle([0] * LANES).value
        if value.type == kind:
            return Vector(builder, value)
        return Vector(builder, (builder.fptrunc if self.single else builder.fpext)(value, kind))

    def zeros_like(self) -> "Vector":
        return self.like(0)

    def ones_like(self) -> "Vector":
        return self.like(1)

    def __add__(self, other: Any) -> "Vector":
        return self._arithmetic(self.builder.fadd, other)

    def __sub__(self, other: Any) -> "Vector":
        return self._arithmetic(self.builder.fsub, other)

    def __mul__(self, other: Any) -> "Vector":
        return self._arithmetic(self.builder.fmul, other)

    def __truediv__(self, other: Any) -> "Vector":
        return self._arithmetic(self.builder.fdiv, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Any) -> "Vector":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Vector":
        return self.like(other) / self

    def __neg__(self) -> "Vector":
        return Vector(self.builder, self.builder.fneg(self.value))

    def __lt__(self, other: Any) -> "Vector":
        less = self.builder.fcmp_ordered("<", self.value, self.like(other).value)
        return Vector(self.builder, less)

    def __gt__(self, other: Any) -> "Vector":
        return self.like(other) < self

    def __and__(self, other: "Vector") -> "Vector":
        return Vector(self.builder, self.builder.and_(self.value, other.value))

    def any(self) -> ir.Value:
        bits = self.builder.bitcast(self.value, ir.IntType(LANES))
        return self.builder.icmp_unsigned("!=", bits, bits.type(0))

    def where(self, condition: "Vector", other: Any) -> "Vector":
        chosen = self.builder.select(condition.value, self.value, self.like(other).value)
        return Vector(self.builder, chosen)

    def clamp(self, min: Any = None, max: Any = None) -> "Vector":
        """A NaN stays a NaN."""
        x = self if min is None else self.like(min).where(self < min, self)
        return x if max is None else x.like(max).where(x > max, x)

    def shuffle(self, lanes: Sequence[int]) -> "Vector":
        order = ir.Constant(ir.VectorType(ir.IntType(32), LANES), list(lanes))
        return Vector(self.builder, self.builder.shuffle_vector(self.value, self.value, order))

    def abs(self) -> "Vector":
        return self._intrinsic("fabs")

    def square(self) -> "Vector":
        return self * self

    def sqrt(self) -> "Vector":
        return self._intrinsic("sqrt")

    def rsqrt(self) -> "Vector":
        return 1 / self.sqrt()

    def exp(self) -> "Vector":
        """2^k exp(r) with |r| <= log(2) / 2. It saturates well short of slow subnormal numbers."""
        digits, bias = self._format
        limit, degree = (60, 5) if self.single else (600, 10)
        x = self.clamp(-limit, limit)
        # Adding this number rounds to a whole k, and leaves k + bias in the lowest bits.
        rounder = 1.5 * 2**digits + bias
        rounded = x * (1 / math.log(2)) + rounder
        k = rounded - rounder
        r = x - k * math.log(2)
        power = self._from_bits(self.builder.shl(rounded._bits(), self._integers(digits)))
        return r._approximate(np.exp, math.log(2) / 2, degree) * power

    def log(self) -> "Vector":
        """Of a positive number: k log(2) + log(m), with m between one and two."""
        builder, (digits, bias), bits = self.builder, self._format, self._bits()
        fraction = builder.and_(bits, self._integers(2**digits - 1))
        m = self._from_bits(builder.or_(fraction, self._integers(bias << digits)))
        # The exponent's bits become the last digits of 2^digits.
        exponent = builder.lshr(bits, self._integers(digits))
        k = self._from_bits(builder.or_(exponent, self.like(2**digits)._bits()))
        finite = (k - (2**digits + bias)) * math.log(2) + (m - 1)._log1p_of_fraction()
        return finite + 0 * self  # NaN where that is not finite

    def sigmoid(self) -> "Vector":
        tail = (-self.abs()).exp()
        return tail.where(self < 0, 1) / (1 + tail)

    def log_sigmoid(self) -> "Vector":
        return self.clamp(max=0) - (-self.abs()).exp()._log1p_of_fraction()

    def tanh(self) -> "Vector":
        return 1 - 2 / (1 + (2 * self).exp())

    def normal_cdf(self) -> "Vector":
        distance = self.abs().clamp(max=_FURTHEST)
        ratio = (4 / (4 + distance) - 0.65)._approximate(tail_ratio, 0.35, 13)
        tail = (-0.5 * self * self).exp() * ratio
        return tail.where(self < 0, 1 - tail)

    def special_erfcx(self) -> "Vector":
        """Of a number that is not negative."""
        near = 3 / (3 + self)
        return near * (near - 0.5)._approximate(erfcx_ratio, 0.5, 9 if self.single else 17)

    def _log1p_of_fraction(self) -> "Vector":
        """For numbers between zero and one."""
        return self * (self - 0.5)._approximate(log1p_ratio, 0.5, 8 if self.single else 19)

    def _approximate(self, function: Callable[..., Any], radius: float, degree: int) -> "Vector":
        """The function by a polynomial, for arguments within `radius` of zero."""
        coefficients, square = polynomial(function, radius, degree), self.square()

        def horner(terms: Sequence[float]) -> Vector:
            total = self.like(terms[-1])
            for term in reversed(terms[:-1]):
                total = total * square + term
            return total

        return horner(coefficients[0::2]) + self * horner(coefficients[1::2])  # two short chains

    def _arithmetic(self, operation: Callable[..., ir.Value], other: Any) -> "Vector":
        return Vector(self.builder, operation(self.value, self.like(other).value, flags=_FLAGS))

    def _intrinsic(self, name: str) -> "Vector":
        kind, name = self.value.type, f"llvm.{name}.v{LANES}f{32 if self.single else 64}"
        signature = ir.FunctionType(kind, [kind])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Vector(self.builder, self.builder.call(function, [self.value]))

    @property
    def _format(self) -> tuple[int, int]:
        """The bits of the fraction, and the bias of the exponent."""
        return (23, 127) if self.single else (52, 1023)

    def _integers(self, number: int) -> ir.Constant:
        kind = ir.VectorType(ir.IntType(32 if self.single else 64), LANES)
        return ir.Constant(kind, [number] * LANES)

    def _bits(self) -> ir.Value:
        return self.builder.bitcast(self.value, self._integers(0).type)

    def _from_bits(self, bits: ir.Value) -> "Vector":
        return Vector(self.builder, self.builder.bitcast(bits, self.value.type))
