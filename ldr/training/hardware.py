"""What training needs to know about the devices that the Trainer has chosen."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from ldr.errors import LDRError, check_choice
from ldr.inference.distributed import DistributedContext
from ldr.nn.encoders import Encoder
from ldr.training import private

PRECISIONS = ("32-true", "64-true", "bf16-mixed")
SMALLER_STEP = "Lower data.batch_rows, or data.task_rows if tasks are longer than a batch."
SMALLER_MODEL = (
    "Finish with trainer.accelerator=cpu resume=true, "
    "or start again with a lower hyperposterior.draws or model.megabytes."
)


def check(trainer: Trainer) -> None:
    """Refuse a strategy, a device or a precision that the module cannot train under."""
    strategy = trainer.strategy
    # DeepSpeed's strategy is a subclass of DDP's.
    sharded = "deepspeed" in type(strategy).__name__.lower()
    if sharded or not isinstance(strategy, SingleDeviceStrategy | DDPStrategy):
        raise LDRError(f"LDRModule cannot use {type(strategy).__name__}. Use strategy='ddp'.")
    if private.spawns(trainer):
        raise LDRError("Spawned processes would keep the model to themselves. Use strategy='ddp'.")
    if strategy.root_device.type == "mps":
        raise LDRError("The heads need float64, which MPS lacks. Use accelerator='cpu'.")
    check_choice("precision", trainer.precision, PRECISIONS)


def prepare(device: torch.device) -> None:
    """Without the means to build Triton's launchers, torch's own Triton kernels must stay unused.

    From 2.13 it sends some batched products to one, and has no fallback.
    """
    native = getattr(torch.backends, "python_native", None)
    if device.type == "cuda" and native and not _can_build_launchers():
        native.disable_operations("bmm")


def _can_build_launchers() -> bool:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return any(map(shutil.which, compilers)) and headers.exists()


def context(trainer: Trainer) -> DistributedContext:
    """This process among the Trainer's."""
    return DistributedContext(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


@contextmanager
def seeded(encoder: Encoder, device: torch.device, *keys: int) -> Iterator[None]:
    """An encoder's dropout follows the `keys`, and the global generators are then put back."""
    if encoder.pure:
        yield
        return
    cuda = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cuda):
        seed = hash(keys) % 2**32
        torch.default_generator.manual_seed(seed)
        for each in cuda:
            torch.cuda.default_generators[each.index].manual_seed(seed)
        yield
