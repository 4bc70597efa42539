"""The operators of torch that ONNX lacks. A formula computes one's result from other operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ldr.export import special
from ldr.export.operators import Unrecordable


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, keepdim=True)
    gain = ((x - mean).square().mean(axes, keepdim=True) + eps).rsqrt()
    return _affine((x - mean) * gain, weight, bias), mean, gain


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any
) -> tuple[Tensor, Tensor, Tensor]:
    *_, groups, eps = sizes
    standard, mean, gain = _layer_norm(x.reshape(len(x), groups, -1), [-1], None, None, eps)
    by_channel = _affine(standard.view(x.shape).movedim(1, -1), weight, bias)
    return by_channel.movedim(-1, 1), mean.squeeze(-1), gain.squeeze(-1)


def _adaptive_average_pooled(x: Tensor, sizes: list[int]) -> Tensor:
    """Pooling is linear, so pooling an identity matrix gives the matrix of each side."""
    down, across = (
        torch.adaptive_avg_pool1d(torch.eye(side, dtype=x.dtype), [size])
        for side, size in zip(x.shape[-2:], sizes, strict=True)
    )
    return down.T @ x @ across


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    _: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if training:
        raise Unrecordable("normalises by the statistics of its batch")
    gain = _affine((variance + eps).rsqrt(), weight, None)
    shift, by_channel = _affine(-mean, gain, bias), (-1, *[1] * (x.ndim - 2))
    return x * gain.view(by_channel) + shift.view(by_channel), x.new_empty(0), x.new_empty(0)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x / 2 * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x * x * x)).tanh())
    return x / 2 * (1 + (x * 0.5**0.5).erf())


def _repeated(x: Tensor, times: list[int]) -> Tensor:
    x = x.view(*[1] * (len(times) - x.ndim), *x.shape)
    for axis, count in enumerate(times):
        x = torch.cat([x] * count, axis)
    return x


def _polygamma(order: int, x: Tensor) -> Tensor:
    if order != 1:
        raise Unrecordable(f"uses the polygamma function of order {order}")
    return special.trigamma(x)


FORMULAS: dict[str, Callable[..., Any]] = {
    "_adaptive_avg_pool2d": _adaptive_average_pooled,
    "addcmul": lambda x, a, b, value=1: x.add(a * b, alpha=value),
    "addmm": lambda x, a, b, beta=1, alpha=1: (beta * x).add(a @ b, alpha=alpha),
    "clamp_min": lambda x, least: x.clamp(min=least),
    "digamma": special.digamma,
    "elu": lambda x, a=1, s=1, rate=1: s * x.where(x > 0, a * special.expm1(rate * x)),
    "erf": special.erf,
    "expm1": special.expm1,
    "gelu": _gelu,
    "hardtanh": lambda x, least=-1, most=1: x.clamp(least, most),
    "igammac": special.gammaincc,
    "leaky_relu": lambda x, slope=0.01: x.where(x > 0, slope * x),
    "lgamma": special.lgamma,
    "linalg_vector_norm": lambda x, p=2, *axes: x.abs().pow(p).sum(*axes).pow(1 / p),
    "log1p": special.log1p,
    "native_batch_norm": _batch_norm,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "ne": lambda a, b: ~(a == b),
    "polygamma": _polygamma,
    "remainder": lambda a, b: (a - (a.double() / b).floor() * b).to(torch.result_type(a, b)),
    "repeat": _repeated,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "rsub": lambda a, b: -a + b,
    "stack": lambda parts, axis=0: torch.cat([x.unsqueeze(axis) for x in parts], axis),
    "unbind": lambda x, axis=0: [x.select(axis, i) for i in range(x.shape[axis])],
}
