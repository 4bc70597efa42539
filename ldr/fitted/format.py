"""The model on disk: JSON and safetensors, with a version and checksums. See docs/format.md."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from ldr.data.schema import Schema
from ldr.errors import LDRError
from ldr.files import replacing
from ldr.fitted.store import HeadStore
from ldr.inference.heads import HeadInference
from ldr.model.architecture import Architecture, Weights

VERSION = 1
FOLDER = "model"
_MANIFEST = "model.json"
_TASK_COLUMNS = ("rows", "evidence", "digest")


@dataclass(frozen=True, repr=False)
class Contents:
    schema: Schema
    inference: HeadInference
    weights: Weights
    """One entry on the leading axis for each draw."""
    tasks: pd.DataFrame
    """By task id: its training `rows`, their `digest`, and its mean log `evidence` over draws."""
    heads: HeadStore


def write_model(model: Contents, directory: Path) -> None:
    target = directory / FOLDER
    if target.is_dir() and any(target.iterdir()) and not (target / _MANIFEST).exists():
        raise LDRError(f"{target} holds something other than a model. Save to another folder.")
    checksums = {}
    with replacing(target) as draft:

        def write(name: str, tensors: dict[str, Tensor]) -> None:
            tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
            (draft / name).write_bytes(save(tensors))
            checksums[name] = _checksum(tensors)

        draft.mkdir()
        write("weights.safetensors", {k: w.clone() for k, w in model.weights.items()})
        write("tasks.safetensors", {k: torch.tensor(model.tasks[k].values) for k in _TASK_COLUMNS})
        for number, chunk in enumerate(model.heads.chunks):
            write(_chunk_name(number), {"heads": chunk()})
        manifest = {
            "format_version": VERSION,
            "architecture": asdict(model.inference.architecture),
            "posterior": model.inference.posterior,
            "draws": model.heads.draws,
            "chunk_tasks": model.heads.chunk_tasks,
            "schema": model.schema.to_json(),
            "files": checksums,
            "task_ids": model.tasks.index.tolist(),
        }
        manifest["checksum"] = _manifest_checksum(manifest)
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def read_model(directory: Path) -> Contents:
    folder = directory if (directory / _MANIFEST).is_file() else directory / FOLDER
    manifest = _read_manifest(folder / _MANIFEST, directory)

    def open_file(name: str) -> Callable[[], dict[str, Tensor]]:
        """Map the file now, so that it may be replaced; read and check it at first use."""
        try:
            tensors = load_file(folder / name)
        except (OSError, SafetensorError) as error:
            raise LDRError(f"{folder / name} is missing or damaged: {error}") from error

        @cache
        def checked() -> dict[str, Tensor]:
            if _checksum(tensors) != manifest["files"][name]:
                raise LDRError(f"{folder / name} is damaged: it has changed since it was saved.")
            return tensors

        return checked

    def open_chunk(number: int) -> Callable[[], Tensor]:
        tensors = open_file(_chunk_name(number))
        return lambda: tensors()["heads"]

    architecture = Architecture(**manifest["architecture"])
    ids, chunk_tasks = pd.Index(manifest["task_ids"], name="task"), manifest["chunk_tasks"]
    columns = open_file("tasks.safetensors")()
    chunks = [open_chunk(start // chunk_tasks) for start in range(0, len(ids), chunk_tasks)]
    return Contents(
        schema=Schema.from_json(manifest["schema"]),
        inference=HeadInference(architecture, manifest["posterior"]),
        weights=open_file("weights.safetensors")(),
        tasks=pd.DataFrame({name: columns[name].numpy() for name in _TASK_COLUMNS}, index=ids),
        heads=HeadStore(architecture, manifest["draws"], chunk_tasks, chunks),
    )


def _read_manifest(path: Path, directory: Path) -> dict[str, Any]:
    if not path.is_file():
        state = "holds no model" if directory.exists() else "does not exist"
        raise LDRError(f"{directory} {state}. Name the folder that `ldr train` wrote.")
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        version = int(manifest["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LDRError(f"{path} is damaged or unreadable: {error}") from error
    if version > VERSION:
        raise LDRError(
            f"{path} has format version {version}, and this ldr reads up to {VERSION}. Upgrade ldr."
        )
    if manifest.pop("checksum", None) != _manifest_checksum(manifest):
        raise LDRError(f"{path} is damaged: it has changed since it was saved.")
    return manifest


def _chunk_name(number: int) -> str:
    return f"heads-{number:05d}.safetensors"


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        array = tensor.numpy()
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.ravel().data)
    return digest.hexdigest()


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
