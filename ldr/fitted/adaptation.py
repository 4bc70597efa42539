"""Adding and updating tasks. The shared weights stay as they are, and so does every other head."""

import logging
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from ldr.data.roles import Examples
from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.data.tasks import Indices, Tasks
from ldr.errors import LDRError, check_choice, listing
from ldr.fitted import rivals, strangers
from ldr.fitted.contents import Contents
from ldr.fitted.final_pass import Solved, solve
from ldr.inference.heads import Heads
from ldr.model.architecture import Architecture
from ldr.progress import Progress

log = logging.getLogger(__name__)

MODES = ("update", "replace")

_REPEATED = "exactly these rows were submitted before"
_GROWN = "its rows begin with all that it had seen, so it was refitted to count those once"
_TELLING_ROWS = 8  # fewer can recur by chance


def check_adaptable(architecture: Architecture, what: str) -> None:
    if architecture.sharing == "none":
        raise LDRError(f"{what} needs a shared LDR, and with sharing=none each task has its own.")


def adapt(
    model: Contents, table: Table, reading: Schema, mode: str, progress: Progress | None = None
) -> tuple[Contents, pd.DataFrame]:
    """The adapted model, and a report by task. `reading` names the columns as the table does."""
    check_choice("mode", mode, MODES)
    check_adaptable(model.inference.architecture, "Adapting")
    examples = reading.roles.examples(table)
    examples = examples.where(examples.for_training)
    if not len(examples):
        raise LDRError(f"{table.source} has no labelled training rows to adapt to.")
    local, ids, numbers = _identify(replace(model, schema=reading), examples)
    tasks = reading.tasks(examples, local, len(ids))
    samples, digests, known = reading.samples(tasks), tasks.digests(), numbers >= 0
    before = model.tasks.reindex(ids, fill_value=0)
    repeated = known & _submitted_before(model, numbers, digests)
    unchanged = repeated & (mode == "update")
    grown = _begins_with_the_old_rows(tasks, before) & ~repeated & (mode == "update")
    updated = known & ~repeated & ~grown & (mode == "update")
    targets = np.where(known, numbers, len(model.tasks) + np.cumsum(~known) - 1)

    def start(group: Indices) -> Heads:
        return model.heads.select(numbers[group])

    packed, fresh = _from_the_prior(model, samples, numbers, progress)
    extra = samples.first(samples.lengths * updated)
    continued = solve(model.inference, model.weights, extra, start)
    packed.numpy()[updated] = continued.packed.numpy()[updated]
    gained = np.where(updated[:, None], continued.evidence, fresh)
    surprise = None
    if model.rivals is None:  # the share of positives among classes is the user's choice
        others = samples.first(samples.lengths * ~updated)
        surprise = strangers.label_surprise(model, others, fresh, None)
        surprise[updated] = strangers.label_surprise(model, extra, gained, start)[updated]
    warnings = strangers.doubts(model, tasks, surprise)
    warnings[grown & (warnings == "")], warnings[repeated] = _GROWN, _REPEATED

    units = tasks.lengths * math.log(reading.label.scale)
    after = pd.DataFrame(
        {"rows": tasks.lengths, "evidence": gained.mean(1) - units, "digest": digests}, index=ids
    )
    after += before.mul(updated.astype(np.int64), axis=0)
    refitted = ~updated & ~unchanged
    adapted = replace(
        model,
        schema=_knowing(model.schema, ids[~known]),
        tasks=_merged(model.tasks, after[~unchanged], targets[~unchanged]),
        heads=model.heads.updated(targets[~unchanged], packed[torch.from_numpy(~unchanged)]),
        submissions=_submissions(model, numbers[updated], digests[updated], numbers[refitted]),
        rivals=_rivals(model, tasks.first(tasks.lengths * refitted), targets),
    )
    status = np.select([~known, updated, unchanged], ["new", "updated", "unchanged"], "replaced")
    report = pd.DataFrame(
        {
            "status": status,
            "rows": tasks.lengths,
            "evidence": fresh.mean(1) - units,
            "surprise": np.nan if surprise is None else surprise.max(axis=1).to_numpy(),
            "warning": warnings,
        },
        index=ids,
    )
    _warn(report[report["warning"].ne("") & ~(repeated & ~unchanged)])
    return adapted, _with_empty_tasks(report, reading, table)


def _from_the_prior(
    model: Contents, samples: Tasks, numbers: Indices, progress: Progress | None
) -> Solved:
    """Just as training solved its heads, with stand-ins for any classes that the rows lack."""
    absent = model.rivals and model.rivals.without(numbers)
    if absent is None or not len(absent.classes):
        return solve(model.inference, model.weights, samples, progress=progress)
    contests = rivals.contests(model.inference, model.weights, samples, absent)
    packed, evidence = zip(*(solve(*contest) for contest in contests), strict=True)
    return Solved(torch.cat(packed, 1), np.concatenate(evidence, 1))


def _rivals(model: Contents, refitted: Tasks, targets: Indices) -> rivals.Rivals | None:
    if model.rivals is None or not len(refitted.order):
        return model.rivals
    features, places = rivals.make(model.inference.architecture, model.weights, refitted)
    newer = rivals.Rivals(features, torch.from_numpy(targets)[places])
    return model.rivals.without(targets[refitted.lengths > 0]).joined(newer)


def _submitted_before(model: Contents, numbers: Indices, digests: Indices) -> NDArray[np.bool_]:
    """Whether these are all the rows that a task has seen, or one delivery of them."""
    deliveries = set(map(tuple, model.submissions[np.isin(model.submissions[:, 0], numbers)]))
    whole = digests == model.tasks["digest"].to_numpy()[numbers]
    return whole | [pair in deliveries for pair in zip(numbers, digests, strict=True)]


def _identify(model: Contents, examples: Examples) -> tuple[Indices, pd.Index, Indices]:
    """Each example's place among the table's tasks; their ids; their numbers in the model or -1."""
    numbers = model.example_numbers(examples)
    local, ids = pd.factorize(examples.tasks.where(numbers < 0, model.tasks.index[numbers]))
    ids = pd.Index(ids, name="task", dtype=model.tasks.index.dtype)
    return local.astype(np.int64), ids, model.tasks.index.get_indexer(ids).astype(np.int64)


def _begins_with_the_old_rows(tasks: Tasks, before: pd.DataFrame) -> NDArray[np.bool_]:
    """A file that has grown at its end is easily submitted whole."""
    seen = before["rows"].to_numpy()
    return (tasks.first(seen).digests() == before["digest"].to_numpy()) & (seen >= _TELLING_ROWS)


def _merged(tasks: pd.DataFrame, changed: pd.DataFrame, numbers: Indices) -> pd.DataFrame:
    order = np.arange(len(tasks) + np.count_nonzero(numbers >= len(tasks)))
    order[numbers] = len(tasks) + np.arange(len(numbers))
    return pd.concat([tasks, changed]).iloc[order]


def _submissions(model: Contents, updated: Indices, digests: Indices, refitted: Indices) -> Indices:
    """Both the new delivery and all that came before it are remembered, until a refit."""
    kept = model.submissions[~np.isin(model.submissions[:, 0], refitted)]
    earlier = model.tasks["digest"].to_numpy()[updated]
    return np.r_[kept, np.c_[updated, earlier], np.c_[updated, digests]]


def _knowing(schema: Schema, new: pd.Index) -> Schema:
    if not schema.roles.labels:
        return schema
    return schema.with_roles(
        replace(schema.roles, labels=list(dict.fromkeys([*schema.roles.labels, *new])))
    )


def _with_empty_tasks(report: pd.DataFrame, reading: Schema, table: Table) -> pd.DataFrame:
    """Tasks that the table names, and gives no labelled training rows."""
    empty = reading.roles.named_tasks(table).difference(report.index, sort=False)
    empty = empty[~(empty + ".0").isin(report.index)]
    blank = {"status": "no rows", "rows": 0, "evidence": 0.0, "surprise": np.nan, "warning": ""}
    if not len(empty):
        return report
    return pd.concat([report, pd.DataFrame(blank, index=empty)]).rename_axis("task")


def _warn(flagged: pd.DataFrame) -> None:
    for warning in map(str, flagged["warning"].unique()):
        ids = flagged.index[flagged["warning"] == warning]
        which = f"Each of {len(ids):,} tasks ({listing(ids)})"
        which = which if len(ids) > 1 else f"Task {listing(ids)}"
        if warning == _REPEATED:
            log.warning(f"{which}: {warning}, so it is left unchanged.")
        elif warning == _GROWN:
            log.warning(f"{which}: {warning}.")
        else:
            log.warning(f"{which} does not look like the others: {warning}.")
