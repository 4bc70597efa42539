"""Numba kernels in which each SIMD lane works on a head of its own.

Its modules are imported on first use, because Numba takes longer to start than a few predictions.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ldr.likelihoods.base import Likelihood

if TYPE_CHECKING:
    from ldr.inference.kernels.cpu import dynamics, fused, predictive, solver

__all__ = ["dynamics", "fused", "predictive", "solver"]


def can_fuse(likelihood: Likelihood) -> bool:
    """Whether `fused` has the gradient of every parameter of this likelihood."""
    return not likelihood.parameters or likelihood.name == "gaussian"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
