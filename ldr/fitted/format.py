"""The model on disk: JSON and safetensors, with a version and checksums. See docs/format.md."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from ldr.data.schema import Schema
from ldr.errors import LDRError
from ldr.files import displaced, recover, replacing
from ldr.fitted import snapshot
from ldr.fitted.ledger import TOTALS, Ledger
from ldr.fitted.negatives import SyntheticNegatives
from ldr.fitted.snapshot import FOLDER, MANIFEST, StoredFile
from ldr.fitted.state import ModelState
from ldr.inference.heads import HeadInference
from ldr.nn.encoders.module import PREFIX
from ldr.nn.network import Network
from ldr.nn.store import HeadSizes, HeadStore
from ldr.patched import PatchedArray

VERSION = 2
_MARKS = "marks.safetensors"

File = dict[str, Tensor]
Model = TypeVar("Model", bound=ModelState)


def write_model(model: ModelState, directory: Path) -> None:
    """To `directory/model`, by way of a draft beside it. The caller holds the directory's lock."""
    recover(target := directory / FOLDER)
    if target.is_dir() and any(target.iterdir()) and not (target / MANIFEST).exists():
        raise LDRError(f"{target} holds something other than a model. Save to another folder.")
    checksums = {}
    with replacing(target) as draft:
        draft.mkdir()
        for name, tensors in _files(model):
            (draft / name).write_bytes(save(tensors))
            checksums[name] = _checksum(tensors)
        manifest = _manifest(model) | {"files": checksums}
        manifest["checksum"] = _manifest_checksum(manifest)
        (draft / MANIFEST).write_bytes(written := json.dumps(manifest, indent=1).encode())
    model.versions.setdefault(directory.resolve() / FOLDER, set()).add(_version(written))


def is_overtaken(model: ModelState, directory: Path) -> bool:
    """Whether it was loaded or saved there, and another writer has since saved another model."""
    if not (seen := model.versions.get(folder := directory.resolve() / FOLDER)):
        return False
    recover(folder)
    manifest = folder / MANIFEST
    return manifest.exists() and _version(manifest.read_bytes()) not in seen


def read_model(
    kind: type[Model], directory: Path, backbone: nn.Module | None, solver: str
) -> Model:
    """The `solver` is a choice of the process, and so is never saved."""
    folder, text, files = snapshot.take(directory)
    manifest = _read_manifest(text, folder / MANIFEST)

    def open_file(name: str) -> _CheckedFile:
        if name not in files or not files[name].complete:
            raise LDRError(f"{folder / name} is missing or damaged. Restore it from a copy.")
        return _CheckedFile(files.pop(name), manifest["files"][name])

    model = _assemble(kind, manifest, open_file, backbone, solver)
    named = folder in (directory, displaced(directory))  # the model's own folder, and not a run
    home = directory.resolve() if named else directory.resolve() / FOLDER
    return replace(model, versions={home: {_version(text)}})


def to_plain(model: ModelState) -> dict[str, Any]:
    """The same files as text and tensors, for a checkpoint."""
    return {"manifest": json.dumps(_manifest(model)), "files": dict(_files(model))}


def from_plain(
    kind: type[Model], saved: dict[str, Any], backbone: nn.Module | None, solver: str
) -> Model:
    """The inverse of `to_plain`."""
    manifest = json.loads(saved["manifest"])
    _check_version(manifest["format_version"], "This model")

    def open_file(name: str) -> Callable[[], File]:
        return {key: tensor.cpu() for key, tensor in saved["files"][name].items()}.copy

    return _assemble(kind, manifest | {"files": saved["files"]}, open_file, backbone, solver)


@dataclass(frozen=True)
class _CheckedFile:
    """Gives the tensors that were saved, or an error."""

    file: StoredFile
    checksum: str

    def __call__(self) -> File:
        with suppress(FileNotFoundError, SafetensorError):
            if _checksum(tensors := load(self.file.read())) == self.checksum:
                return tensors
        raise LDRError(
            f"{self.file.path} is damaged, or has been changed or removed since the model was "
            "loaded. Load the model again, and if that does not help, restore it from a copy."
        )


def _manifest(model: ModelState) -> dict[str, Any]:
    return {
        "format_version": VERSION,
        "architecture": model.network.to_json(),
        "posterior": model.network.inference.posterior,
        "draws": model.heads.draws,
        "chunk_tasks": model.heads.chunk_tasks,
        "reach": model.input_norm_quantile,
        "settings": model.settings,
        "schema": model.schema.to_json(),
        "task_ids": model.ledger.ids.tolist(),
    }


def _files(model: ModelState) -> Iterator[tuple[str, File]]:
    def apart(tensors: File) -> File:  # safetensors refuses tensors that share memory
        return {k: x.clone(memory_format=torch.contiguous_format) for k, x in tensors.items()}

    columns = {name: model.ledger.totals.whole()[name] for name in TOTALS}
    columns["submissions"] = model.ledger.submissions
    yield "tasks.safetensors", {name: torch.tensor(values) for name, values in columns.items()}
    yield "weights.safetensors", apart(model.weights)
    yield "memory.safetensors", apart(model.laplace_prior())
    if model.marks:
        yield _MARKS, {"marks": torch.from_numpy(model.marks().whole())}
    if model.negatives:
        yield "rivals.safetensors", apart(model.negatives._asdict())
    if (encoder := model.network.encoder).to_json():
        yield "backbone.safetensors", apart(_unless_drawn(encoder.saved_state(), model.weights))
    for number, chunk in enumerate(model.heads.chunks):
        yield _chunk_name(number), {"heads": chunk().contiguous()}


def _first_draw(weights: File) -> File:
    """Of a backbone's tensors, by their names in the module."""
    return {k.removeprefix(PREFIX): x[0] for k, x in weights.items() if k.startswith(PREFIX)}


def _unless_drawn(state: File, weights: File) -> File:
    """A fine-tuned backbone is its own first draw, and is saved once."""
    draw = _first_draw(weights)
    return {name: x for name, x in state.items() if not (name in draw and x.equal(draw[name]))}


def _assemble(
    kind: type[Model],
    manifest: dict[str, Any],
    open_file: Callable[[str], Callable[[], File]],
    backbone: nn.Module | None,
    solver: str,
) -> Model:
    manifest = _migrated(manifest)
    schema, settings = Schema.from_json(manifest["schema"]), manifest["settings"]
    inference = HeadInference(schema.likelihood, manifest["posterior"], solver=solver)
    network = Network.from_json(
        manifest["architecture"], inference, settings["deviation"], backbone
    )
    weights, columns = open_file("weights.safetensors")(), open_file("tasks.safetensors")()
    if network.encoder.to_json():
        state = _first_draw(weights) | open_file("backbone.safetensors")()
        network.encoder.restore(state, weights)
    ids, chunk_tasks = manifest["task_ids"], manifest["chunk_tasks"]
    names = [_chunk_name(start // chunk_tasks) for start in range(0, len(ids), chunk_tasks)]
    chunks: list[Callable[[], Tensor]] = [partial(_heads, open_file(name)) for name in names]
    classes = schema.layout.exclusive
    return kind(
        schema=schema,
        network=network,
        weights=weights,
        ledger=Ledger.of(ids, columns, columns["submissions"].numpy()),
        heads=HeadStore(HeadSizes.of(network), manifest["draws"], chunk_tasks, chunks),
        input_norm_quantile=manifest["reach"],
        negatives=SyntheticNegatives(**open_file("rivals.safetensors")()) if classes else None,
        settings=settings,
        laplace_prior=open_file("memory.safetensors"),
        marks=_marks(open_file(_MARKS)) if _MARKS in manifest["files"] else None,
    )


def _migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """In today's version. Version 1 had no columns beside a label, and its tensors still serve."""
    if manifest["format_version"] == 1:
        schema = manifest["schema"]
        roles = schema["roles"] | dict.fromkeys(("weight", "trials", "exposure", "event"))
        manifest = manifest | {"format_version": 2, "schema": schema | {"roles": roles}}
    return manifest


def _heads(file: Callable[[], File]) -> Tensor:
    return file()["heads"]


def _marks(file: Callable[[], File]) -> Callable[[], PatchedArray]:
    return cache(lambda: PatchedArray(file()["marks"].numpy()))


def _read_manifest(text: bytes, path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(text)
        version = int(manifest["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise LDRError(f"{path} is damaged or unreadable: {error}") from error
    _check_version(version, str(path))
    if manifest.pop("checksum", None) != _manifest_checksum(manifest):
        raise LDRError(f"{path} is damaged: it has changed since it was saved.")
    return manifest


def _check_version(version: int, what: str) -> None:
    if version > VERSION:
        raise LDRError(
            f"{what} has format version {version}, and this ldr reads up to {VERSION}. Upgrade ldr."
        )


def _chunk_name(number: int) -> str:
    return f"heads-{number:05d}.safetensors"


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        array = tensor.numpy()
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.ravel().data)
    return digest.hexdigest()


def _version(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
