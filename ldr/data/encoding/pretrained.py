"""Where a pretrained text encoder comes from, and whether it is still the same one."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from ldr.data.encoding.embedder import Embedder
from ldr.errors import LDRError
from ldr.files import expand

# All that an embedding depends on. Code and pickled weights are never even downloaded.
_FILES = (
    *("config.json", "model*.safetensors*"),
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*_tokens*.json"),
    *("modules.json", "sentence_bert_config.json", "*Pooling/config.json"),
)


@dataclass(frozen=True)
class Pretrained:
    """What a model records of its encoder. Two are equal if their files are."""

    name: str = field(compare=False, repr=False)
    """Its name on the hub, or its absolute folder."""
    revision: str | None = field(compare=False, repr=False)
    """The hub's commit, so that a later one does not change the model."""
    checksum: str

    @classmethod
    def find(cls, name: str | os.PathLike[str]) -> "Pretrained":
        """A folder, or else a name on the Hugging Face hub."""
        _require_extra()
        if (folder := expand(name := os.fspath(name))).is_dir():
            return cls(str(folder.resolve()), None, _checksum(folder))
        folder = _download(name, None, f"model.encoder is {name!r}, which is no folder and")
        return cls(name, folder.name, _checksum(folder))

    def load(self) -> Embedder:
        """The encoder, once its files are known to be those that were recorded."""
        return _load(self)


@lru_cache(maxsize=2)
def _load(encoder: Pretrained) -> Embedder:
    _require_extra()
    subject = f"The model's text encoder, {encoder.name!r},"
    if encoder.revision:
        if folder := _cached(encoder):
            return Embedder(folder, encoder.name)
        folder = _download(encoder.name, encoder.revision, subject)
    elif not (folder := Path(encoder.name)).is_dir():
        raise LDRError(f"{subject} is missing. Put that folder back, or a link to it.")
    if _checksum(folder) != encoder.checksum:
        raise LDRError(f"{subject} has changed since training. Restore {folder}, or train again.")
    return Embedder(folder, encoder.name)


def _require_extra() -> None:
    if not find_spec("transformers"):
        raise LDRError('Text columns need transformers. Install it with pip install "ldr[text]".')


def _cached(encoder: Pretrained) -> Path | None:
    """Its folder in the hub client's cache, if that is whole. Predicting then needs no network."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(encoder.name, "config.json", revision=encoder.revision)
    folder = Path(config).parent if isinstance(config, str) else None
    return folder if folder and _checksum(folder) == encoder.checksum else None


def _download(name: str, revision: str | None, subject: str) -> Path:
    """The hub's client keeps the files, in a folder that is named for their commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(_FILES)))
    except (OSError, HFValidationError) as error:
        raise LDRError(
            f"{subject} cannot be fetched from the Hugging Face hub. Check the name and the "
            f"connection.\n{error}"
        ) from error


def _checksum(folder: Path) -> str:
    digest = hashlib.sha256()
    files = {path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()}
    for name in sorted(path.relative_to(folder).as_posix() for path in files):
        with (folder / name).open("rb") as file:
            digest.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
