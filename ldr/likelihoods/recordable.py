"""The steps of a prediction that depend on values, or that leave torch.

`ldr.export` records a likelihood's formulas as they run, and could not follow a `while` loop, a
mask or a call of SciPy. Written through these functions, each becomes its counterpart in ONNX.
"""

from collections.abc import Callable

import numpy as np
from scipy import special
from torch import Tensor
from torch.overrides import wrap_torch_function

recordable = wrap_torch_function(lambda *given: [x for x in given if isinstance(x, Tensor)])
"""Shows a function's calls to a `TorchFunctionMode`, as those of torch's own functions are."""


@recordable
def iterate(
    step: Callable[..., tuple[Tensor, ...]], unfinished: Callable[..., Tensor], *state: Tensor
) -> tuple[Tensor, ...]:
    """Repeat `state = step(*state)` for as long as any of `unfinished(*state)` is true."""
    while unfinished(*state).any():
        state = step(*state)
    return state


@recordable
def only_where(
    chosen: Tensor, compute: Callable[..., Tensor], otherwise: Tensor, *given: Tensor
) -> Tensor:
    """`compute(*given)` for the `chosen` places on the last axis, and `otherwise` elsewhere."""
    result = otherwise.clone()
    result[..., chosen] = compute(*(x[..., chosen] for x in given))
    return result


@recordable
def is_uncertain(variance: Tensor) -> bool:
    """Whether these variances are above zero, which holds for all rows of a model or for none."""
    return bool(variance.any())


@recordable
def betainc(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """The regularised incomplete beta function, which torch lacks."""
    return x.new_tensor(special.betainc(*(each.cpu().numpy() for each in (a, b, x))))


@recordable
def sample_quantiles(sample: Tensor, levels: tuple[float, ...]) -> Tensor:
    """[levels, rows] of a sample [points, rows]. NumPy need not sort it whole, as torch would."""
    return sample.new_tensor(np.quantile(sample.cpu().numpy(), levels, axis=0))
