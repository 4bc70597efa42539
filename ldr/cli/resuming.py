"""Whether a run can go on: its data and settings must be those that it began with."""

import zlib
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml

from ldr import launcher
from ldr.cli.compose import to_yaml
from ldr.cli.folders import METRICS, MODEL
from ldr.cli.settings import Train
from ldr.data.dataset import TaskDataset
from ldr.errors import LDRError, listing
from ldr.files import CHECKPOINT
from ldr.fitted.model import FittedModel
from ldr.training.checkpoint import STOPPED, read_record

# These say where and how fast, and not what is computed. Data and `init` go by their contents.
_FREE = (
    *("out", "init", "data.path", "trainer.accelerator", "trainer.devices", "trainer.threads"),
    *("trainer.cuda_graphs", "solver", "trainer.checkpoint_seconds"),
)
_FREE_GROUPS = ("logger.", "callbacks.")


class Saved(NamedTuple):
    """How far a checkpoint came, and the `record` of its run."""

    step: int
    record: dict[str, Any]

    @property
    def sized_for(self) -> str:
        """The kind of device whose default batches and steps the run keeps, wherever it goes on."""
        return self.record.get("sized_for", "cpu")

    @property
    def stopped(self) -> bool:
        """Whether training was ended there for good, by a callback or by its time."""
        return self.record.get(STOPPED, False)

    @property
    def likelihood(self) -> str:
        """The name of the likelihood that the run began with."""
        return yaml.safe_load(self.record["settings"])["likelihood"]

    @property
    def steps(self) -> int:
        """The `max_steps` that the run began with."""
        return yaml.safe_load(self.record["settings"])["trainer"]["max_steps"]


def saved(out: Path) -> Saved | None:
    """What the folder's checkpoint says, if it has one."""
    return Saved(*read_record(out / CHECKPOINT)) if (out / CHECKPOINT).exists() else None


def record(
    config: Train, dataset: TaskDataset, init: FittedModel | None, sized_for: str
) -> dict[str, Any]:
    """A run's settings, and fingerprints of its data, for its checkpoints."""
    train = dataset.train
    return {
        "settings": to_yaml(config),
        "sized_for": sized_for,
        "processes": launcher.topology().size,
        "init": init and zlib.crc32(init.weights["head.mean"].numpy().tobytes()),
        "columns": [feature.name for feature in dataset.schema.features],
        "coding": dataset.schema.fingerprint(),
        "tasks": zlib.crc32("\0".join(dataset.task_ids).encode(errors="replace")),
        "rows": len(train.order),
        "digests": torch.from_numpy(train.digests()),
        "order": zlib.crc32(train.order.data, zlib.crc32(train.inputs.numpy().ravel().data)),
    }


def check(
    out: Path, before: dict[str, Any], now: dict[str, Any], config: Train, dataset: TaskDataset
) -> None:
    """Raises if the run cannot go on from the checkpoint with that record."""
    changes = _changed_data(before, now, dataset) + _changed_settings(before, now, config)
    changes += ["init is not the model that it began from"] * (before["init"] != now["init"])
    if changes:
        raise LDRError(
            f"Cannot resume {out}, because {'; '.join(changes[:6])}. "
            "Put that back, or start again in another out."
        )


def is_finished(out: Path, done: int, steps: int | None) -> bool:
    """Whether the run has nothing left to do. Its model may have been adapted since."""
    if (out / MODEL).exists() and done != steps:
        raise LDRError(
            f"Cannot resume {out}, because a model has been saved there since the run stopped, "
            f"and would be lost. Move {out / MODEL} elsewhere first."
        )
    return (out / MODEL).exists() and (out / METRICS).exists()


def _changed_data(before: dict[str, Any], now: dict[str, Any], dataset: TaskDataset) -> list[str]:
    if differing := sorted(set(before["columns"]) ^ set(now["columns"])):
        return [f"only one of the tables has the features {listing(differing)}"]
    old, new = before["digests"], now["digests"]
    if len(old) != len(new):
        return [f"there are {len(new):,} tasks, and there were {len(old):,}"]
    if before["rows"] != now["rows"]:
        return [f"there are {now['rows']:,} training rows, and there were {before['rows']:,}"]
    if before["tasks"] != now["tasks"]:
        return ["the tasks' ids, or their order, have changed"]
    if before["coding"] != now["coding"]:
        return ["the training rows have changed, and with them the encoding of the columns"]
    if changed := (old != new).nonzero().flatten()[:9].tolist():
        return [
            f"the training rows of {listing(dataset.task_ids[i] for i in changed)} have changed"
        ]
    return ["the training rows are in another order"] if before["order"] != now["order"] else []


def _changed_settings(before: dict[str, Any], now: dict[str, Any], config: Train) -> list[str]:
    old, new = (
        _flat(yaml.safe_load(side["settings"])) | {"the number of processes": side["processes"]}
        for side in (before, now)
    )
    # An earlier release recorded none of the settings that were added since.
    old = {key: value for key, value in _defaults(config).items() if key in new} | old
    fixed = [key for key in old | new if key not in _FREE and not key.startswith(_FREE_GROUPS)]
    changed = [key for key in fixed if old.get(key) != new.get(key)]
    return [
        f"{key.removesuffix('.name')} is {new.get(key)}, and was {old.get(key)}" for key in changed
    ]


def _defaults(settings: Any, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for entry in fields(settings):
        key, value = prefix + entry.name, getattr(settings, entry.name)
        default = list(entry.default) if isinstance(entry.default, tuple) else entry.default
        flat |= _defaults(value, f"{key}.") if is_dataclass(value) else {key: default}
    return flat


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
