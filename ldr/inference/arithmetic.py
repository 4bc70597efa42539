"""Where matrix products may round coarsely: in the LDR, and never in the heads.

A Gram matrix built in bf16 or TF32 claims to be float32, and then fails to factorise.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor


def tf32() -> AbstractContextManager[None]:
    """Lets a GPU use its tensor cores on float32. A CPU is not affected."""
    return _cuda_matmul("tf32")


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turns off autocast and TF32."""
    casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
        device.type
    )
    uncast = torch.autocast(device.type, enabled=False) if casting else nullcontext()
    with _cuda_matmul("ieee"), uncast:
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Makes a GPU's float32 layers agree with a CPU's. By default its convolutions are coarser."""
    layers = torch.backends.cudnn.conv, torch.backends.cudnn.rnn  # type: ignore[attr-defined]
    with _fp32(layers[0], "ieee"), _fp32(layers[1], "ieee"), _cuda_matmul("ieee"):
        yield


def exact_bmm(left: Tensor, right: Tensor) -> Tensor:
    """In full precision backward too, where the context of the forward pass no longer holds."""
    return _ExactProduct.apply(left, right)


class _ExactProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        with full_precision(left.device):
            return torch.bmm(left, right)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        with full_precision(left.device):
            return torch.bmm(upstream, right.mT), torch.bmm(left.mT, upstream)


def _cuda_matmul(precision: str) -> AbstractContextManager[None]:
    return _fp32(torch.backends.cuda.matmul, precision)


@contextmanager
def _fp32(backend: Any, precision: str) -> Iterator[None]:
    before, backend.fp32_precision = backend.fp32_precision, precision
    try:
        yield
    finally:
        backend.fp32_precision = before
