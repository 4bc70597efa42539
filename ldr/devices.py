"""Choosing between the CPU and a GPU, and saying why a GPU that is there cannot be used."""

import logging
import os
import re
import warnings
from pathlib import Path

import torch

from ldr.errors import LDRError, check_choice, counted

log = logging.getLogger(__name__)

Device = str | torch.device

_DEVICE_FILES = Path("/dev")


def named(device: Device) -> torch.device:
    """The device that a model is to run on. One that cannot be used is refused."""
    if not (found := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))):
        raise LDRError(f"device must be cpu, cuda or cuda:N; got {str(device)!r}.")
    if resolve("device", found[0].partition(":")[0]) == "cpu":
        return torch.device("cpu")
    number, count = int(found[1] or torch.cuda.current_device()), torch.cuda.device_count()
    if number >= count:
        raise LDRError(f"device={device}, but torch sees {counted(count, 'GPU')}, from cuda:0.")
    return torch.device("cuda", number)


def resolve(setting: str, choice: str) -> str:
    """`cpu` or `cuda`."""
    check_choice(setting, choice, ("auto", "cpu", "cuda", "gpu"))
    if choice == "cpu":
        return "cpu"
    with warnings.catch_warnings(action="ignore"):  # torch's own, which `obstacle` reports
        obstacle = _obstacle()
    if obstacle is None:
        return "cuda"
    if choice != "auto":
        raise LDRError(f"{setting}={choice}, but torch {torch.__version__} {obstacle}")
    if _has_gpu():
        log.warning(
            f"This machine has a GPU, but training runs on the CPU, because torch "
            f"{torch.__version__} {obstacle} Set {setting}=cpu to silence this."
        )
    return "cpu"


def _has_gpu() -> bool:
    """One that the driver shows, and that the user has not hidden."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _obstacle() -> str | None:
    if not torch.backends.cuda.is_built():
        return "sees no GPU: it was built without CUDA. Install a CUDA build of torch."
    if not torch.cuda.is_available():
        return (
            f"sees no GPU: {_failure_to_start()} It needs a driver for CUDA {torch.version.cuda}."
        )
    major, minor = torch.cuda.get_device_capability(0)
    built = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list() if "sm_" in name]
    if 10 * major + minor < min(built, default=0):
        return (
            f"needs a GPU of sm_{min(built)} or newer, and the {torch.cuda.get_device_name(0)} is "
            f"sm_{major}{minor}. Install a build of torch for an older CUDA."
        )
    return None


def _failure_to_start() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error).partition("\n")[0].partition(". ")[0].rstrip(".") + "."
    return "CUDA reports no device."
