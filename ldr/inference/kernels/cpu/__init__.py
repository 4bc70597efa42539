"""Numba kernels in which each SIMD lane works on a head of its own.

Its modules are imported on first use, because Numba takes longer to start than a few predictions.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ldr.inference.kernels.cpu import dynamics, fused, predictive, solver

__all__ = ["dynamics", "fused", "predictive", "solver"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
