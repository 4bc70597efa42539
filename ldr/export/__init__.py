"""A trained model as one ONNX file. Only `write_onnx` needs the extra `onnx` to be installed."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ldr.errors import LDRError
from ldr.files import expand, replacing

if TYPE_CHECKING:
    from ldr.fitted.state import ModelState

__all__ = ["write_onnx"]


def write_onnx(model: "ModelState", path: str | Path, level: float = 0.9) -> dict[str, Any]:
    """Write an ONNX file that gives the columns of `predict` from the raw values of the columns.

    It runs in onnxruntime with neither torch nor `ldr`. A model that cannot be exported is refused
    with the reason, and any file at `path` is replaced only once the new one is whole.

    Args:
        model: A trained model.
        path: The file to write.
        level: The probability of the interval from `lower` to `upper`.

    Returns:
        The description of the file's inputs and outputs, which is also in its metadata.
    """
    require_extra()
    from ldr.export.assembly import assemble

    proto, description = assemble(model, level)
    with replacing(expand(path)) as draft:
        draft.write_bytes(proto.SerializeToString())
    return description


def require_extra() -> None:
    """Refuse to go on without the packages of the extra `onnx`."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise LDRError(
            'Exporting needs onnx and onnxruntime. Install them with pip install "ldr[onnx]".'
        )
