"""Compiles any likelihood's own formulas into the kernels that are given it."""

import hashlib
import inspect
from abc import ABC
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from ldr.inference.kernels.cpu.tangent import Tangent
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
        files = (Path(inspect.getfile(cls)) for cls in kind.mro() if cls not in (ABC, object))
        source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
        self._numba_type_ = _LikelihoodType(f"{kind.__name__}_{extras}_{source[:16]}")
        _KNOWN[self._numba_type_.name] = kind(), extras


compiled: Callable[..., CompiledLikelihood] = cache(CompiledLikelihood)


def _row(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> list[Vector]:
    """From the arguments (likelihood, z, row): z, the value, the weight and the extras."""
    data = context.make_array(signature.args[2])(context, builder, values[2]).data
    point, count = Vector(builder, values[1]), 2 + _KNOWN[signature.args[0].name][1]
    return [point, *(point.like(builder.load(cgutils.gep(builder, data, i))) for i in range(count))]


def _apply(likelihood: Any, name: str, z: Any, value: Any, weight: Any, *extras: Any) -> Any:
    return getattr(_KNOWN[likelihood.name][0], name)(z, Targets(value, weight, extras))


def _formula(name: str) -> Callable[..., Any]:
    """Makes f(likelihood, z, row), where `row` holds the value, the weight and the extras."""

    def typer(typing: Any, likelihood: Any, z: Any, row: Any) -> Any:
        def emit(*call: Any) -> ir.Value:
            return _apply(likelihood, name, *_row(*call)).value

        return z(likelihood, z, row), emit

    typer.__name__ = name
    return intrinsic(typer)


def _slopes(name: str) -> Callable[..., Any]:
    """The same for a tuple of the formula's derivatives, one in each of the extras."""

    def typer(typing: Any, likelihood: Any, z: Any, row: Any) -> Any:
        result = types.UniTuple(z, _KNOWN[likelihood.name][1])

        def emit(context: Any, builder: ir.IRBuilder, *call: Any) -> ir.Value:
            given, slopes = _row(context, builder, *call), []
            for extra in given[3:]:
                seeded = (Tangent(x, x.ones_like() if x is extra else None) for x in given)
                slopes.append(_apply(likelihood, name, *seeded).slope or extra.zeros_like())
            return context.make_tuple(builder, result, [slope.value for slope in slopes])

        return result(likelihood, z, row), emit

    typer.__name__ = f"{name}_slopes"
    return intrinsic(typer)


log_prob, residual = _formula("log_prob"), _formula("residual")
curvature, curvature_slope = _formula("curvature"), _formula("curvature_slope")
guess = _formula("guess")
log_prob_slopes, residual_slopes, curvature_slopes = map(
    _slopes, ("log_prob", "residual", "curvature")
)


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
guesses = _constant("guesses", types.boolean)
trust_radius = _constant("trust_radius", types.float64)
