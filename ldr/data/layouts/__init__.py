"""The layouts of a table: which cells are labels, whose they are, and how answers are laid out."""

from collections.abc import Sequence

from ldr.data.layouts.base import Layout
from ldr.data.layouts.classes import Classes
from ldr.data.layouts.long import Long
from ldr.data.layouts.wide import Wide
from ldr.errors import LDRError
from ldr.settings import ColumnSettings


def layout_of(
    task: str = ColumnSettings.task,
    label: str = ColumnSettings.label,
    split: str | None = None,
    labels: Sequence[str] | None = None,
    classes: str | None = None,
    missing_task: str = ColumnSettings.missing_task,
    **extras: str | None,
) -> Layout:
    """The layout that these settings imply. The `extras` name a weight, trials and so on."""
    extras = {role: name or None for role, name in extras.items()}
    if labels is None:
        kind = Long if classes is None else Classes
        return kind(task, label, split, None, classes, missing_task, **extras)
    if classes is not None:
        raise LDRError("Give data.labels or data.classes, not both.")
    if not len(labels):
        raise LDRError("data.labels names no columns.")
    columns = [labels] if isinstance(labels, str) else [*map(str, labels)]
    return Wide(task, label, split, columns, None, missing_task, **extras)
