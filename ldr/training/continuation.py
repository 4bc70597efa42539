"""Going on from an earlier run: its sizes, its weights, and what its absent tasks taught."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ldr.data.corpus import Corpus
from ldr.data.roles import Roles
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.errors import LDRError, listing
from ldr.fitted.adaptation import check_adaptable
from ldr.fitted.contents import Contents
from ldr.inference.memory import Recalled, recall
from ldr.model.architecture import Architecture
from ldr.model.prior import Prior

log = logging.getLogger(__name__)


def schema(earlier: Contents, table: Table, roles: Roles) -> Schema:
    """The earlier coding. Columns keep their earlier names unless `roles` gives others."""
    given = {role: name for role, name in vars(roles).items() if name != getattr(Roles(), role)}
    found = earlier.schema.for_table(table, **given)
    if found.roles.labels:
        labels = list(found.roles.named_tasks(table)) or found.roles.labels
        found = found.with_roles(replace(found.roles, labels=labels))
    return found


def warn_of_absent_tasks(earlier: Contents, corpus: Corpus) -> None:
    absent = earlier.tasks.index.difference(corpus.task_ids, sort=False)
    if len(absent):
        log.warning(
            f"{len(absent):,} tasks of the earlier run have no training rows here "
            f"({listing(absent, 3)}). What they taught the prior is kept, but their heads fit the "
            "old weights and are not. Include their rows, or adapt the new run to them."
        )


def architecture(earlier: Contents, settings: Mapping[str, Any]) -> Architecture:
    found = replace(copy.deepcopy(earlier.inference.architecture), sharing=settings["sharing"])
    for each in (earlier.inference.architecture, found):
        check_adaptable(each, "init")
    for name in ("hidden", "features"):
        if settings[name] not in (None, getattr(found, name)):
            raise LDRError(
                f"init keeps the earlier run's sizes, and its {name} is {getattr(found, name)}, "
                f"not {settings[name]}."
            )
    return found


def remembered_rows(earlier: Contents, corpus: Corpus) -> float:
    """The rows behind the earlier run's memory, less those of tasks that are at hand again."""
    present = earlier.tasks["rows"][earlier.tasks.index.isin(corpus.task_ids)].sum()
    return max(float(earlier.memory()["rows"]) - float(present), 0.0)


def recalled(
    earlier: Contents | None, corpus: Corpus, prior: Prior, default: Tensor
) -> Recalled | None:
    """Only absent tasks count through the memory, or the others would count twice."""
    if earlier is None:
        return None
    memory = earlier.memory()
    with torch.no_grad():
        position, slope, information = recall(prior, memory, default)
    share = remembered_rows(earlier, corpus) / float(memory["rows"])
    return Recalled(position, share * slope, share * information)
