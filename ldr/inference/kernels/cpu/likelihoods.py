"""Compiles any likelihood's own formulas into the kernels that are given it."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from ldr.inference.kernels.cpu.vector import Vector
from ldr.likelihoods.base import Likelihood, Targets

_KNOWN: dict[str, tuple[Any, int]] = {}


class _LikelihoodType(types.Dummy):
    """Only a name, because Numba pickles it into the cache."""


register_model(_LikelihoodType)(models.OpaqueModel)
unbox(_LikelihoodType)(lambda kind, value, call: NativeValue(call.context.get_dummy_value()))


class CompiledLikelihood:
    """The argument that selects a likelihood's version of a kernel.

    The class's name and source identify it, so its formulas may depend on no field.
    """

    def __init__(self, kind: type[Likelihood], extras: int) -> None:
        files = (Path(inspect.getfile(cls)) for cls in kind.mro() if hasattr(cls, "quadratic"))
        source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
        self._numba_type_ = _LikelihoodType(f"{kind.__name__}_{extras}_{source[:16]}")
        _KNOWN[self._numba_type_.name] = kind(), extras


compiled: Callable[..., CompiledLikelihood] = cache(CompiledLikelihood)


def _formula(name: str) -> Callable[..., Any]:
    """Makes f(likelihood, z, row), where `row` holds the value, the weight and the extras."""

    def typer(typing: Any, likelihood: Any, z: Any, row: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            formulas, extras = _KNOWN[likelihood.name]
            data = context.make_array(row)(context, builder, values[2]).data
            point = Vector(builder, values[1])
            value, weight, *others = (
                point.like(builder.load(cgutils.gep(builder, data, i))) for i in range(2 + extras)
            )
            targets = Targets(value, weight, tuple(others))  # type: ignore[arg-type]
            return getattr(formulas, name)(point, targets).value

        return z(likelihood, z, row), emit

    typer.__name__ = name
    return intrinsic(typer)


log_prob, residual = _formula("log_prob"), _formula("residual")
curvature, curvature_slope = _formula("curvature"), _formula("curvature_slope")


@intrinsic
def plug_in(typing: Any, likelihood: Any, z: Any, variance: Any) -> Any:
    """`Likelihood.plug_in`, in a kernel."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        formulas, _ = _KNOWN[likelihood.name]
        return formulas.plug_in(*(Vector(builder, value) for value in values[1:])).value

    return z(likelihood, z, variance), emit


def _constant(name: str, kind: Any) -> Callable[..., Any]:
    """Makes f(likelihood), which is one of the class's attributes."""

    def typer(typing: Any, likelihood: Any) -> Any:
        value = getattr(_KNOWN[likelihood.name][0], name)
        return kind(likelihood), lambda context, *_: context.get_constant(kind, value)

    typer.__name__ = name
    return intrinsic(typer)


is_quadratic = _constant("quadratic", types.boolean)
trust_radius = _constant("trust_radius", types.float64)
