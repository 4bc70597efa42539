"""Compiles any likelihood's own formulas into Triton functions.

A formula is run once on symbols, which write down the Triton source of what is done to them.
"""

import hashlib
import linecache
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ldr.inference.kernels.polynomials import erfcx_ratio, polynomial
from ldr.likelihoods.base import Likelihood, Targets


class Formulas(NamedTuple):
    """A `Likelihood`, as a kernel's compile-time argument. Its targets are (value, *extras)."""

    log_prob: Any
    residual: Any
    curvature: Any
    curvature_slope: Any
    guess: Any
    plug_in: Any
    quadratic: bool
    guesses: bool
    trust_radius: float | None


class Symbol:
    """A variable in the `lines` of a function that is being written. It is used like a tensor."""

    def __init__(self, lines: list[str], name: str) -> None:
        self.lines, self.name = lines, name

    def __repr__(self) -> str:
        return self.name

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: Any = None
    ) -> Any:
        return getattr(args[0], function.__name__)(*args[1:], **(kwargs or {}))

    def zeros_like(self) -> "Symbol":
        return self._let(f"tl.zeros_like({self})")

    def ones_like(self) -> "Symbol":
        return self.zeros_like() + 1

    def __add__(self, other: Any) -> "Symbol":
        return self._let(f"{self} + {other}")

    def __sub__(self, other: Any) -> "Symbol":
        return self._let(f"{self} - {other}")

    def __mul__(self, other: Any) -> "Symbol":
        return self._let(f"{self} * {other}")

    def __truediv__(self, other: Any) -> "Symbol":
        return self._let(f"{self} / {other}")

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Any) -> "Symbol":
        return self._let(f"{other} - {self}")

    def __rtruediv__(self, other: Any) -> "Symbol":
        return self._let(f"{other} / {self}")

    def __neg__(self) -> "Symbol":
        return self._let(f"-{self}")

    def __lt__(self, other: Any) -> "Symbol":
        return self._let(f"{self} < {other}")

    def __gt__(self, other: Any) -> "Symbol":
        return self._let(f"{self} > {other}")

    def __and__(self, other: "Symbol") -> "Symbol":
        return self._let(f"{self} & {other}")

    def where(self, condition: "Symbol", other: Any) -> "Symbol":
        return self._let(f"tl.where({condition}, {self}, {other})")

    def clamp(self, min: Any = None, max: Any = None) -> "Symbol":
        """A NaN stays a NaN."""
        x = self if min is None else self._let(f"tl.where({self} < {min}, {min}, {self})")
        return x if max is None else self._let(f"tl.where({x} > {max}, {max}, {x})")

    def abs(self) -> "Symbol":
        return self._let(f"tl.abs({self})")

    def square(self) -> "Symbol":
        return self * self

    def sqrt(self) -> "Symbol":
        return self._let(f"tl.sqrt({self})")

    def rsqrt(self) -> "Symbol":
        return 1 / self.sqrt()

    def exp(self) -> "Symbol":
        return self._let(f"tl.exp({self})")

    def log(self) -> "Symbol":
        return self._let(f"tl.log({self})")

    def sigmoid(self) -> "Symbol":
        tail = (-self.abs()).exp()
        return tail.where(self < 0, 1) / (1 + tail)

    def log_sigmoid(self) -> "Symbol":
        return self.clamp(max=0) - (1 + (-self.abs()).exp()).log()

    def tanh(self) -> "Symbol":
        return 2 * (2 * self).sigmoid() - 1

    def special_erfcx(self) -> "Symbol":
        """Of a number that is not negative."""
        near = 3 / (3 + self)
        centred, total = near - 0.5, self.zeros_like()
        for term in reversed(polynomial(erfcx_ratio, 0.5, 17)):
            total = total * centred + term
        return near * total

    def _let(self, expression: str) -> "Symbol":
        name = f"x{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return Symbol(self.lines, name)


@cache
def compiled(kind: type[Likelihood], extras: int) -> Formulas:
    """For rows with so many extras. The class alone is given, as its formulas read no field."""
    likelihood = kind()

    def of_targets(formula: Callable[..., Any]) -> Any:
        lines: list[str] = []
        value, *others = (Symbol(lines, f"targets[{i}]") for i in range(1 + extras))
        targets: Any = value, None, tuple(others)
        return _function("z, targets", formula(Symbol(lines, "z"), Targets(*targets)))

    lines: list[str] = []
    moments: Any = Symbol(lines, "z"), Symbol(lines, "variance")
    radius = likelihood.trust_radius
    return Formulas(
        log_prob=of_targets(likelihood.log_prob),
        residual=of_targets(likelihood.residual),
        curvature=of_targets(likelihood.curvature),
        curvature_slope=of_targets(likelihood.curvature_slope),
        guess=of_targets(likelihood.guess),
        plug_in=_function("z, variance", likelihood.plug_in(*moments)),
        quadratic=likelihood.quadratic,
        guesses=likelihood.guesses,
        trust_radius=radius if radius < float("inf") else None,
    )


def _function(arguments: str, result: Any) -> Any:
    body = "".join(f"    {line}\n" for line in (*result.lines, f"return {result}"))
    # Triton's cache on disk knows a function in a tuple by its name alone.
    name = f"formula_{hashlib.sha256(f'{arguments}{body}'.encode()).hexdigest()[:16]}"
    source, file = f"def {name}({arguments}):\n{body}", f"<{name}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file  # where Triton looks
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])
