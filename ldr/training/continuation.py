"""Going on from an earlier run: its sizes, its weights, and what its absent tasks taught."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ldr.data.dataset import TaskDataset
from ldr.data.encoding.array import ArrayInput
from ldr.data.encoding.numeric import Numeric
from ldr.data.encoding.pretrained import Pretrained
from ldr.data.encoding.text import Text
from ldr.data.layouts import Layout, layout_of
from ldr.data.names import Names
from ldr.data.schema import Schema
from ldr.data.table import Table, column_key
from ldr.data.values import level_key
from ldr.errors import LDRError, listing
from ldr.evaluation.scores import has_seen, trained_on
from ldr.fitted.backfitting.system import incidence_of
from ldr.fitted.state import ModelState
from ldr.inference.heads import HeadInference
from ldr.likelihoods import AUTO
from ldr.nn.encoders import Encoder, ModuleEncoder
from ldr.nn.encoders.tuned import TunedEncoder
from ldr.nn.image_shape import image_axes, is_image
from ldr.nn.laplace_prior import LaplacePrior, SavedLaplacePrior
from ldr.nn.network import Network
from ldr.nn.prior import ModelPrior
from ldr.nn.sharing import sharing_named
from ldr.nn.tuned_prior import TunedPrior
from ldr.ragged.tasks import Indices
from ldr.settings import DataSettings, ModuleSettings, values

log = logging.getLogger(__name__)


def schema(earlier: ModelState, table: Table, settings: DataSettings) -> Schema:
    """The earlier encoding. Columns keep their earlier names unless the settings give others."""
    names, usual = asdict(layout_of(**values(settings, Layout))), asdict(layout_of())
    given = {role: name for role, name in names.items() if name != usual[role]}
    given |= {"weight": ""} if settings.weight == "" else {}  # which turns the weights off
    layout = earlier.schema.layout.renamed(table, **given)
    _check_encoding(earlier.schema, table, settings)
    earlier.schema.warn_of_lost_weights(layout, table)
    kept = earlier.schema.with_layout(layout.with_tasks(layout.named_tasks(table)))
    if not settings.encoder:
        return kept
    if not kept.encoder or kept.encoder != (encoder := Pretrained.find(settings.encoder)):
        raise _differs("model.encoder")
    return kept.with_encoder(encoder)


def _check_encoding(schema: Schema, table: Table, settings: DataSettings) -> None:
    """Settings that would encode the columns otherwise cannot be followed."""

    def named(setting: str) -> set[str]:
        names = table.matching(getattr(settings, setting), f"Check data.{setting}.")
        return set(map(column_key, names))

    def spelt(names: Sequence[str]) -> list[str]:
        return [table.spelling(name) for name in names]

    levels = getattr(schema.likelihood, "levels", ())
    used = {column_key(feature.name) for feature in schema.features}
    numeric = {column_key(f.name) for f in schema.features if isinstance(f, Numeric)}
    texts = {column_key(f.name) for f in schema.features if isinstance(f, Text)}
    groups = {column_key(group.name) for group in schema.groups}
    slopes = used if schema.slopes is None else set(map(column_key, schema.slopes))
    positive = [getattr(schema.likelihood, "positive", "")]
    wanted = spelt([settings.positive]) if settings.positive else positive
    arrays = [feature for feature in schema.features if isinstance(feature, ArrayInput)]
    sides = {max(image_axes(tuple(x.shape))[1:]) for x in arrays if is_image(tuple(x.shape))}
    conflicts = {
        "data.features": settings.features is not None and used - named("features"),
        "data.ignore": (used | groups) & named("ignore"),
        "data.categorical": (numeric | texts) & named("categorical"),
        "data.groups": settings.groups and named("groups") != groups,
        "data.slopes": settings.slopes is not None and named("slopes") != slopes,
        "data.text": named("text") - texts,
        "likelihood": settings.likelihood not in (*AUTO, schema.likelihood.name),
        "data.positive": Names.of(positive, level_key).places(wanted)[0] < 0,
        "data.levels": settings.levels is not None and spelt(settings.levels) != spelt(levels),
        "data.scale_arrays": not settings.scale_arrays and (not arrays or arrays[0].scale),
        "data.image_size": settings.image_size and settings.image_size not in sides,
    }
    if differing := [setting for setting, differs in conflicts.items() if differs]:
        raise _differs(differing[0])


def _differs(setting: str) -> LDRError:
    return LDRError(f"init keeps the earlier run's encoding of the columns, and {setting} differs.")


def check_held_rows(earlier: ModelState, table: Table, dataset: TaskDataset) -> None:
    """Refuse to test on rows that the earlier run learned from."""
    if not (dataset.schema.held_rows and "test" in dataset.splits):
        return
    earlier = replace(earlier, schema=earlier.schema.with_layout(dataset.schema.layout))
    every = dataset.schema.layout.examples(table).spelt_as(earlier.ledger.ids)
    if trained_on(earlier, every) or has_seen(earlier, dataset.splits["test"]):
        raise LDRError(
            "init has learned from rows that data.holdout_rows holds out, so they cannot test it. "
            "Hold out the same rows as the earlier run did, or only rows that are new."
        )


def warn_of_lost_heads(earlier: ModelState, dataset: TaskDataset) -> None:
    """Of the earlier tasks that have fewer rows here than they had seen."""
    short = earlier.tasks.index[_rows_at_hand(earlier, dataset) < earlier.tasks["rows"]]
    if len(short):
        log.warning(
            f"{len(short):,} tasks of the earlier run have fewer training rows here, or none "
            f"({listing(short, 3)}). What they taught the prior is kept, but every head is solved "
            "from this table alone. Include their old rows, or adapt the new run to those."
        )


def network(
    earlier: ModelState, schema: Schema, inference: HeadInference, settings: ModuleSettings
) -> Network:
    """The earlier encoder, heads and grids, which the settings must not contradict."""
    encoder, direct = copy.deepcopy(earlier.network.encoder), earlier.network.direct
    effects = replace(earlier.network.effects, levels=schema.level_counts)
    sharing = sharing_named(settings.sharing, settings.deviation)
    places = earlier.network.selected, earlier.network.fixed
    found = Network(encoder, direct, inference, sharing, effects, *places)
    for each in (earlier.network, found):
        each.sharing.require_shared("init")
    kept = {"hidden": encoder.hidden, "features": encoder.features, "backbone": encoder.kind}
    for name, value in kept.items():
        given = getattr(settings, name)
        if isinstance(given, nn.Module):  # as the command line passes the one that loaded `init`
            given = ModuleEncoder.kind
        if given not in (None, value):
            raise LDRError(
                f"init keeps the earlier run's network, and its {name} is {value}, not {given}."
            )
    if settings.grids and not (effects.grids or effects.inner):
        raise LDRError("init looks for no grids, and the earlier run has none. Leave grids out.")
    check_kept(found, settings, "init")
    return found


def check_kept(network: Network, settings: ModuleSettings, keeper: str) -> None:
    """Refuse limits that the direct inputs or the grids of an earlier run exceed."""
    if settings.direct_inputs < network.direct:
        raise LDRError(
            f"{keeper} keeps the earlier run's heads, which see {network.direct} direct_inputs."
        )
    grids = len(network.effects.grids) + len(network.effects.inner)
    if settings.grids is not None and settings.grids < grids:
        raise LDRError(f"{keeper} keeps the earlier run's grids, of which it has {grids}.")


def absent_rows(earlier: ModelState, dataset: TaskDataset) -> float:
    """The rows behind the earlier run's Laplace prior, less those that may be at hand again."""
    saved = earlier.laplace_prior()
    trained = saved["task_rows"].numpy()  # adapting appends tasks, and teaches the prior nothing
    again = np.minimum(trained, _rows_at_hand(earlier, dataset)[: len(trained)])
    return float(saved["rows"]) - float(again.sum())


def _rows_at_hand(earlier: ModelState, dataset: TaskDataset) -> Indices:
    rows = pd.Series(dataset.train.lengths, dataset.task_ids)
    return rows.reindex(earlier.tasks.index, fill_value=0).to_numpy()


def laplace_prior(
    earlier: ModelState | None, dataset: TaskDataset, prior: ModelPrior, default: Tensor
) -> LaplacePrior | None:
    """Only absent rows count through it, or the others would count twice."""
    if earlier is None:
        return None
    saved, share = _absent(earlier, dataset)
    position, slope, information = LaplacePrior.restored(prior, saved, default)
    shares = torch.full_like(position, share)
    for name, (_, own) in absent_levels(earlier, dataset, prior).items():
        prior.split(shares)[name].copy_(own)
    return LaplacePrior(position, shares * slope, shares * information)


def absent_levels(
    earlier: ModelState, dataset: TaskDataset, prior: ModelPrior
) -> dict[str, tuple[Tensor, Tensor]]:
    """By block: each level's earlier rows, and the share of them that cannot be at hand again."""
    effects, found = prior.network.effects, {}
    if not effects.levels:
        return {}
    saved, share = _absent(earlier, dataset)
    here = torch.from_numpy(incidence_of(prior.network, dataset.train).sum(0)).float()
    for name, span in zip(effects.names[len(effects.grids) :], effects.group_spans, strict=True):
        before, now = saved[f"rows.{name}"], here[None, span, None]
        before = pad(before, (0, 0, 0, now.shape[1] - before.shape[1]))
        found[name] = before, (1 - now / before.clamp(min=1)).clamp(min=share)
    return found


def tuned_prior(
    earlier: ModelState | None, dataset: TaskDataset, encoder: Encoder
) -> TunedPrior | None:
    """For an encoder that trains its own parameters, with the same share of any Laplace prior."""
    if not isinstance(encoder, TunedEncoder):
        return None
    if earlier is None:
        return TunedPrior(encoder, {}, 0.0)
    return TunedPrior(encoder, *_absent(earlier, dataset))


def _absent(earlier: ModelState, dataset: TaskDataset) -> tuple[SavedLaplacePrior, float]:
    """Its Laplace prior, and the share of that which stands for absent rows."""
    saved = earlier.laplace_prior()
    return saved, absent_rows(earlier, dataset) / float(saved["rows"])
