"""Opens the first release's pickles of a whole `LDRModule` or `TaskDataModule`."""

from types import SimpleNamespace
from typing import Any

from torch import nn

from ldr.data.dataset import TaskDataset
from ldr.data.examples import Examples
from ldr.fitted.format import to_plain
from ldr.fitted.pickles import schema_from_first_release, stand_in
from ldr.ragged.tasks import Tasks
from ldr.settings import ModuleSettings, values

stand_in(
    {
        "ldr.data.corpus": {"Corpus": SimpleNamespace},
        "ldr.data.roles": {"Examples": Examples},
        "ldr.data.tasks": {"Tasks": Tasks},
        "ldr.inference.memory": {"Recalled": SimpleNamespace},
        "ldr.inference.ranks": {"Ranks": SimpleNamespace},
        "ldr.inference.step": {"Learner": SimpleNamespace, "Diagnostics": SimpleNamespace},
        "ldr.model.batch": {"Batch": SimpleNamespace},
        "ldr.model.prior": {"Prior": nn.Module},
    }
)

# What a module kept from its last fit, and the next one makes again.
_LEFTOVERS = ("inference", "_data", "_graphs", "_learner", "_monitor", "_ranks")


def take_first_release(module: nn.Module) -> tuple[ModuleSettings, dict[str, Any] | None]:
    """Remove that release's fields. They give the settings and, if it has weights, a checkpoint."""
    fields = vars(module)
    for name in ("_modules", "_parameters"):  # the pickle may hold a second module that shares them
        fields[name] = dict(fields[name])
    for name in _LEFTOVERS:
        fields.pop(name, None)
    custom, structure, trajectory, model = (
        fields.pop(name) for name in ("_custom", "_structure", "_trajectory", "_fitted")
    )
    settings = ModuleSettings(**values(SimpleNamespace(**fields["_hparams"]), ModuleSettings))
    settings.encoder = None  # which then can only have been a subclass's
    if custom:
        (settings.backbone,) = custom
    if structure is None:
        return settings, None
    saved = {
        "structure": structure,
        "trajectory": trajectory.to_plain() if trajectory else None,
        "model": to_plain(model) if model else None,
    }
    return settings, {"ldr": saved, "state_dict": module.state_dict()}


def data_from_first_release(fields: dict[str, Any]) -> dict[str, Any]:
    """Today's fields of a data module, from those that the first release pickled."""
    old = SimpleNamespace(**fields)
    schema = schema_from_first_release(old.corpus.schema)
    dataset = TaskDataset(**vars(old.corpus) | {"schema": schema})
    kept = {name: value for name, value in fields.items() if name != "corpus"}
    return kept | {
        "dataset": dataset,
        "stream": schema.layout.stream(dataset.train, old.batch_rows, old.task_rows, old.seed),
        "_given_batch_rows": old.batch_rows,
        "trainer": None,
    }
