"""Adding and updating tasks. The shared weights stay as they are, and so does every other head."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from ldr.data.schema import Schema
from ldr.data.table import Table
from ldr.data.values import places
from ldr.errors import check_choice, listing
from ldr.fitted import levels, outliers, overlap
from ldr.fitted.final_pass import EarlierHeads, Solved, solve
from ldr.fitted.format import Model
from ldr.fitted.negatives import SyntheticNegatives
from ldr.fitted.state import ModelState
from ldr.fitted.submission import Submission, read_submission
from ldr.inference.gaussians import Heads
from ldr.progress import Progress
from ldr.ragged.tasks import Indices, Tasks

log = logging.getLogger(__name__)

MODES = ("update", "replace", "append")

_REPEATED = "exactly these rows were submitted before"
_UNCHANGED = f"{_REPEATED}, so it is left unchanged; if they are new, use mode=append"
_GROWN = (
    "its rows begin with all that it had seen, so it was refitted to count those once, as by "
    "mode=replace; if they are all new, use mode=append"
)
_OVERLAPPING = (
    "it had seen some of these rows, which now count twice; to count each once, give it all its "
    "rows with mode=replace, or if they are all new, use mode=append"
)


class _Update(NamedTuple):
    """The tasks whose earlier posteriors become their priors. The others have no rows here."""

    samples: Tasks
    earlier: EarlierHeads
    solved: Solved


def adapt(
    model: Model, table: Table, reading: Schema, mode: str, progress: Progress | None = None
) -> tuple[Model, pd.DataFrame]:
    """The adapted model, and a report by task. `reading` names the columns as the table does."""
    check_choice("mode", mode, MODES)
    model.network.sharing.require_shared("Adapting")
    given = read_submission(model, table, reading, mode)
    model = levels.with_new_levels(model, given)
    samples = reading.layout.samples(given.tasks)
    # Every task is solved from the prior, since the report has its evidence under that.
    fresh = _solve_from_the_prior(model, given, samples, progress)
    update = _update(model, given, samples)

    report = _report(model, given, samples, fresh, update)
    return _adapted(model, given, fresh, update.solved), _with_empty_tasks(report, reading, table)


def _solve_from_the_prior(
    model: ModelState, given: Submission, samples: Tasks, progress: Progress | None
) -> Solved:
    """As training solved its heads, with synthetic negatives for the classes that are absent."""
    if model.negatives and len((absent := model.negatives.without(given.numbers)).classes):
        return absent.solve_against(model.network, model.weights, samples)
    return solve(model.network, model.weights, samples, progress=progress)


def _update(model: ModelState, given: Submission, samples: Tasks) -> _Update:
    samples = samples.only(given.having("updated"))

    def earlier(group: Indices) -> Heads:
        return model.heads.select(given.numbers[group])

    return _Update(samples, earlier, solve(model.network, model.weights, samples, earlier))


def _adapted(model: Model, given: Submission, fresh: Solved, continued: Solved) -> Model:
    updated, changed = given.having("updated"), ~given.having("unchanged")
    fresh.packed.numpy()[updated] = continued.packed.numpy()[updated]  # in place, as they are large
    evidence = np.where(updated, continued.evidence.mean(1), fresh.evidence.mean(1))
    summary = {"rows": given.tasks.lengths, "evidence": evidence, "digest": given.digests}
    # Rows, log evidences and digests all add up over a task's deliveries.
    before = model.tasks.reindex(given.ids, fill_value=0).mul(updated.astype(np.int64), axis=0)
    after = (pd.DataFrame(summary, index=given.ids) + before)[changed]

    numbers, layout = given.numbers[changed], model.schema.layout
    order = np.arange(len(model.tasks) + np.count_nonzero(given.having("new")))
    order[numbers] = len(model.tasks) + np.arange(len(numbers))
    named = [*(layout.labels or ()), *given.ids[given.having("new")]]
    refitted = given.having("replaced")
    marks = overlap.marks_after(model, given.tasks.only(changed), given.numbers, refitted)
    return replace(
        model,
        schema=replace(model.schema, layout=layout.with_tasks(named), likelihood=given.likelihood),
        tasks=pd.concat([model.tasks, after]).iloc[order],
        heads=model.heads.updated(numbers, fresh.packed[torch.from_numpy(changed)]),
        submissions=_submissions(model, given),
        negatives=_negatives(model, given),
        marks=marks.copy,
    )


def _submissions(model: ModelState, given: Submission) -> Indices:
    """An update records the new delivery, and all that came before it. A refit forgets them."""
    refitted, updated = given.numbers[given.having("replaced")], given.having("updated")
    kept = model.submissions[~np.isin(model.submissions[:, 0], refitted)]
    numbers = given.numbers[updated]
    earlier = model.tasks["digest"].to_numpy()[numbers]
    return np.r_[kept, np.c_[numbers, earlier], np.c_[numbers, given.digests[updated]]]


def _negatives(model: ModelState, given: Submission) -> SyntheticNegatives | None:
    """A class that is solved from the prior is imitated afresh."""
    refitted = given.having("new", "replaced")
    if model.negatives is None or not refitted.any():
        return model.negatives
    newer = SyntheticNegatives.imitating(model.network, model.weights, given.tasks.only(refitted))
    newer = newer._replace(classes=torch.from_numpy(given.numbers)[newer.classes])
    return model.negatives.without(given.numbers[refitted]).joined(newer)


def _report(
    model: ModelState, given: Submission, samples: Tasks, fresh: Solved, update: _Update
) -> pd.DataFrame:
    factors, updated = None, given.having("updated")
    if not model.schema.layout.exclusive:  # the share of positives among classes is arbitrary
        factors = outliers.log_bayes_factors(model, samples.only(~updated), fresh.evidence)
        conditional = update.samples, update.solved.evidence, update.earlier
        factors[updated] = outliers.log_bayes_factors(model, *conditional)[updated]
    unusual = np.where(given.repeated, "", outliers.warnings(model, given.tasks, factors))
    repeats = np.full(len(given.ids), "", object)
    repeats[given.having("unchanged")] = _UNCHANGED
    repeats[given.grown] = _GROWN
    repeats[given.overlapping] = _OVERLAPPING
    _warn(given.ids, repeats, "")
    _warn(given.ids, unusual, " does not look like the others")
    repeats[given.repeated & given.having("replaced")] = _REPEATED
    warnings = ["; ".join(filter(None, both)) for both in zip(unusual, repeats, strict=True)]
    columns = {
        "status": given.status,
        "rows": given.tasks.lengths,
        "evidence": fresh.evidence.mean(1),
        "surprise": np.nan if factors is None else factors.max(axis=1).to_numpy(),
        "warning": warnings,
    }
    return pd.DataFrame(columns, index=given.ids)


def _with_empty_tasks(report: pd.DataFrame, reading: Schema, table: Table) -> pd.DataFrame:
    """Tasks that the table names, and gives no labelled training rows."""
    named = reading.layout.named_tasks(table)
    empty = named[places(report.index, named) < 0]
    blank = {"status": "no rows", "rows": 0, "evidence": 0.0, "surprise": np.nan, "warning": ""}
    if not len(empty):
        return report
    return pd.concat([report, pd.DataFrame(blank, index=empty)]).rename_axis("task")


def _warn(tasks: pd.Index, warnings: NDArray[np.object_], verdict: str) -> None:
    for warning in filter(None, pd.unique(warnings)):
        ids = tasks[warnings == warning]
        which = f"Each of {len(ids):,} tasks ({listing(ids)})"
        which = which if len(ids) > 1 else f"Task {listing(ids)}"
        log.warning(f"{which}{verdict}: {warning}.")
