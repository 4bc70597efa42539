"""Which of a training table's columns are features, and the encoding of each."""

import logging

from ldr.data import limits
from ldr.data.encoding.array import ArrayInput
from ldr.data.encoding.category import Category
from ldr.data.encoding.columns import FREE_TEXT, fit_column
from ldr.data.encoding.numeric import Numeric
from ldr.data.encoding.packed import PackedInput
from ldr.data.encoding.pretrained import Pretrained
from ldr.data.encoding.text import Text
from ldr.data.io.loaders import LoadedRows
from ldr.data.layouts import Layout
from ldr.data.schema import Feature
from ldr.data.table import Table
from ldr.errors import LDRError, listing
from ldr.nn.image_shape import is_image
from ldr.settings import ColumnSettings, DataSettings, NetworkSettings

log = logging.getLogger(__name__)


def fit_features(
    table: Table, layout: Layout, settings: DataSettings
) -> tuple[list[Feature], dict[str, str]]:
    """The feature columns' encodings; and, by name, why any columns were left out.

    Until the settings have an encoder, the columns of text are in neither.
    """
    names = _chosen(table, layout, settings)
    _check_array_settings(table, names, settings)
    codes, texts = _typed(table, set(names) - set(table.arrays), settings)
    kept: list[Feature] = []
    left_out: dict[str, str] = {}
    for name in (name for name in names if name not in texts):
        if isinstance(rows := table.arrays.get(name), LoadedRows) and not rows.plain:
            kept.append(PackedInput.of(name, rows, settings))
        elif name in table.arrays:
            kept.append(ArrayInput.fit(table, name, settings.scale_arrays, settings.image_size))
        elif isinstance(found := fit_column(table, name, name in codes), str):
            left_out[name] = found
        else:
            kept += found
    _check_levels(table, [feature for feature in kept if isinstance(feature, Category)])
    if settings.encoder:
        encoder = Pretrained.find(settings.encoder)
        for name in texts:
            if isinstance(text := Text.fit(table, name, encoder), str):
                left_out[name] = text
            else:
                kept.append(text)
    for reason in dict.fromkeys(left_out.values()):
        columns = [name for name, why in left_out.items() if why == reason]
        remedy = " To learn from free text, list it in data.text." * (reason == FREE_TEXT)
        log.warning(f"{table.source}: left out as {reason}: {listing(columns)}.{remedy}")
    return sorted(kept, key=_place), left_out


def fit_slopes(table: Table, features: list[Feature], names: list[str] | None) -> list[str] | None:
    """The features that `data.slopes` names, as the table spells them."""
    if names is None:
        return None
    found = table.matching(names, "Check data.slopes.")
    if others := sorted(set(found) - {feature.name for feature in features}):
        raise LDRError(f"data.slopes lists {listing(others)}, which the model has no feature for.")
    return found


def _place(feature: Feature) -> tuple[int, bool]:
    """Narrow features go first, as the heads take inputs in order where no screening is possible.

    A text fills what room the heads have left, so only features that could never fit follow it.
    """
    if isinstance(feature, Text):
        return NetworkSettings.direct_inputs + 1, False
    width = 0 if isinstance(feature, Numeric) else feature.width
    return width, isinstance(feature, Category) and feature.coded


def _chosen(table: Table, layout: Layout, settings: ColumnSettings) -> list[str]:
    reserved, groups = layout.reserved(table), table.matching(settings.groups, "Check data.groups.")
    wanted = list(table.arrays) if table.images else table.names
    if settings.features is not None:
        wanted = table.matching(settings.features, "Check data.features.")
        if clash := [name for name in wanted if name in reserved]:
            roles = ", ".join(["task", "label", *layout.extra_columns])
            raise LDRError(f"data.features lists {listing(clash)}: the {roles} or split column.")
        if both := [name for name in wanted if name in groups]:
            raise LDRError(f"data.features and data.groups both list {listing(both)}. Choose one.")
    ignored = table.matching(settings.ignore, "Check data.ignore.")
    if both := [name for name in ignored if name in groups]:
        raise LDRError(f"data.ignore and data.groups both list {listing(both)}. Choose one.")
    if layout.split_column(table) in ignored:
        log.warning("data.ignore leaves the split in force. To use every row, set data.split= .")
    skipped = {*reserved, *ignored, *groups}
    chosen = [name for name in wanted if name not in skipped]
    if settings.features is None and (ids := table.find(layout.task)) in chosen:
        log.warning(
            f"{table.location(str(ids))} is a feature, because the tasks are {layout.origin}. "
            "For classes within each of its tasks, use data.label with likelihood=categorical."
        )
    return chosen


def _typed(
    table: Table, columns: set[str], settings: ColumnSettings
) -> tuple[list[str], list[str]]:
    """Those of these feature columns that are said to be categorical, and to be text."""

    def listed(setting: str, remedy: str) -> list[str]:
        """Each name or pattern must take effect."""
        given, found = getattr(settings, setting), list[str]()
        for pattern in [given] if isinstance(given, str) else given:
            matches = table.matching([pattern], f"Check data.{setting}.")
            if columns.isdisjoint(matches):
                raise LDRError(
                    f"data.{setting} lists {listing([pattern])}, which is not a feature column. "
                    + remedy
                )
            found += [name for name in matches if name in columns and name not in found]
        return found

    codes = listed("categorical", "For labels that are classes, use likelihood=categorical.")
    texts = listed("text", "It is an array, has another role, or is left out by a setting.")
    if both := [name for name in texts if name in codes]:
        raise LDRError(f"data.text and data.categorical both list {listing(both)}. Choose one.")
    return codes, texts


def _check_array_settings(table: Table, names: list[str], settings: ColumnSettings) -> None:
    arrays = [table.arrays[name] for name in names if name in table.arrays]
    if not (settings.scale_arrays or arrays):
        raise LDRError(f"data.scale_arrays is for arrays, and {table.source} has only columns.")
    if settings.image_size and not any(is_image(array.shape[1:]) for array in arrays):
        raise LDRError(f"data.image_size is for images, and {table.source} has none.")


def _check_levels(table: Table, categories: list[Category]) -> None:
    texts = sorted((c for c in categories if not c.coded), key=lambda c: -c.width)
    if (levels := sum(category.width for category in texts)) > limits.LEVELS:
        raise LDRError(
            f"{table.source}: the categorical columns have {levels:,} levels in all, and the limit "
            f"is {limits.LEVELS:,}. List some in data.ignore, such as {texts[0].name!r}."
        )
