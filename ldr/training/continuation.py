"""Going on from an earlier run: its sizes, its weights, and what its absent tasks taught."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ldr.data.corpus import Corpus
from ldr.data.features import Numeric
from ldr.data.roles import Roles
from ldr.data.schema import Schema
from ldr.data.table import Table, name_key
from ldr.data.tasks import Indices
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


def check_coding(
    schema: Schema,
    table: Table,
    features: Sequence[str] | None,
    ignore: Sequence[str],
    categorical: Sequence[str],
    likelihood: str,
    positive: str | None,
) -> None:
    """Settings that would code the columns otherwise cannot be followed."""

    def named(setting: str, names: Sequence[str]) -> set[str]:
        return set(map(name_key, table.matching(names, f"Check data.{setting}.")))

    used = {name_key(feature.name) for feature in schema.features}
    numeric = {name_key(f.name) for f in schema.features if isinstance(f, Numeric)}
    label = schema.label
    conflicts = {
        "data.features": features is not None and used - named("features", features),
        "data.ignore": used & named("ignore", ignore),
        "data.categorical": numeric & named("categorical", categorical),
        "likelihood": likelihood not in ("auto", label.likelihood),
        "data.positive": positive and name_key(positive) != getattr(label, "positive", None),
    }
    for setting in filter(conflicts.get, conflicts):
        raise LDRError(
            f"init keeps the earlier run's coding of the columns, and {setting} differs."
        )


def warn_of_lost_heads(earlier: Contents, corpus: Corpus) -> None:
    short = earlier.tasks.index[_rows_at_hand(earlier, corpus) < earlier.tasks["rows"]]
    if len(short):
        log.warning(
            f"{len(short):,} tasks of the earlier run have fewer training rows here, or none "
            f"({listing(short, 3)}). What they taught the prior is kept, but every head is solved "
            "from this table alone. Include their old rows, or adapt the new run to those."
        )


def architecture(earlier: Contents, settings: Mapping[str, Any]) -> Architecture:
    found = replace(copy.deepcopy(earlier.inference.architecture), sharing=settings["sharing"])
    for each in (earlier.inference.architecture, found):
        check_adaptable(each, "init")
    kept = {"hidden": found.hidden, "features": found.features}
    for name, value in (
        kept | {"backbone": found.backbone.kind if found.backbone else "tanh"}
    ).items():
        if settings[name] not in (None, value):
            raise LDRError(
                f"init keeps the earlier run's network, and its {name} is {value}, "
                f"not {settings[name]}."
            )
    if settings["direct_inputs"] < found.direct:
        raise LDRError(
            f"init keeps the earlier run's heads, which see {found.direct} direct_inputs."
        )
    return found


def remembered_rows(earlier: Contents, corpus: Corpus) -> float:
    """The rows behind the earlier run's memory, less those that may be at hand again."""
    memory = earlier.memory()
    trained = memory["task_rows"].numpy()  # adapting appends tasks, and teaches the prior nothing
    again = np.minimum(trained, _rows_at_hand(earlier, corpus)[: len(trained)])
    return float(memory["rows"]) - float(again.sum())


def _rows_at_hand(earlier: Contents, corpus: Corpus) -> Indices:
    rows = pd.Series(corpus.train.lengths, corpus.task_ids)
    return rows.reindex(earlier.tasks.index, fill_value=0).to_numpy()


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
