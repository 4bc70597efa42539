"""The encodings of `ldr.data.encoding`, on tensors.

They round to float32 exactly as those do, so that a row falls into the same cell of any grid.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ldr.data import values
from ldr.data.encoding import numeric, times
from ldr.data.encoding.array import ArrayInput
from ldr.data.encoding.category import Category, Rank
from ldr.data.encoding.numeric import Numeric
from ldr.data.table import Table
from ldr.export.recorder import require
from ldr.export.text import UNKNOWN

_LARGEST = 1e150
_DAY, _DAYS_TO_1970 = 86_400, 719_468  # seconds; and days from 1 March of the year 0


def of_numbers(features: Sequence[Numeric], given: Tensor) -> Tensor:
    """The inputs of all these features, one after another, from their values [rows, features]."""
    message = "A number is infinite or too large. Correct it, or give NaN for a missing one."
    given = require(~(given.abs() > _LARGEST), message, given)
    absent = given.isnan()
    centre, scale, missing = given.new_tensor([(f.centre, f.scale, f.missing) for f in features]).T
    standard = _compressed((given - centre) / scale).where(~absent, 0)
    skewed = any(f.knots for f in features)
    scores = (
        _normal_scores(features, given.where(~absent, 0)).where(~absent, 0) if skewed else standard
    )
    every = torch.stack([standard, scores, 0.5 * (absent.double() - missing)], -1)
    kept = np.flatnonzero([(True, bool(f.knots), bool(f.missing)) for f in features])
    return every.flatten(1).index_select(1, torch.tensor(kept)).float()


def of_array(feature: ArrayInput, given: Tensor) -> Tensor:
    """From its flattened rows."""
    message = f"{feature.name} holds a value that cannot be an input."
    if not feature.scale:
        return require(given.abs() <= (2**24 if feature.integer else 1e38), message, given).float()
    given = require(~(given.abs() > _LARGEST), message, given)
    standard = (given - given.new_tensor(feature.centre)) / given.new_tensor(feature.scale)
    return _compressed(standard).where(~given.isnan(), 0).float()


def of_codes(feature: Category, given: Tensor) -> Tensor:
    """From numbers [rows, 1], of which a few whole ones are its levels, as NaN may be."""
    levels = np.array([float(level or "nan") for level in feature.levels])
    same = (given == torch.tensor(levels)) | (given.isnan() & torch.tensor(np.isnan(levels)))
    return same.float() @ torch.tensor(_encoded(feature, pd.Series(levels)))


def by_spelling(feature: Category | Rank, spellings: list[str]) -> tuple[Tensor, dict[str, int]]:
    """The distinct encodings of these strings, and each one's code. The first row is `UNKNOWN`."""
    rows = {np.zeros(feature.width, np.float32).tobytes(): UNKNOWN}
    encoded = _encoded(feature, pd.Series(spellings, dtype=values.TEXT))
    codes = [rows.setdefault(row.tobytes(), len(rows) + UNKNOWN) for row in encoded]
    table = np.frombuffer(b"".join(rows), np.float32).reshape(len(rows), -1)
    return torch.tensor(table), dict(zip(spellings, codes, strict=True))


def days(column: str, year: Tensor, month: Tensor, day: Tensor, *time: Tensor) -> Tensor:
    """Since 1970 in UTC, from the `date_fields`. A placeholder for no date is NaN."""
    hour, minute, second, hours_east, minutes_east, hours_west, minutes_west = time
    date = _first_day(year, month) + day - 1
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (date < _first_day(year, month + 1))
    exists = exists & (hour < 24) & (minute < 60) & (second < 60)
    minutes = 60 * (hour - hours_east + hours_west) + minute - minutes_east + minutes_west
    found = (date * _DAY + 60 * minutes + second) / _DAY
    found = found.where((found >= times.YEAR_2) & (found < times.YEAR_2900), math.nan)
    message = f"{column} is not a date of the form YYYY-MM-DD or YYYY-MM-DD hh:mm:ss in some row."
    return require(exists, message, found)


def _first_day(year: Tensor, month: Tensor) -> Tensor:
    """Of a month, in days since 1970. In a year that begins in March, the leap day comes last."""
    early = (month < 3).double()
    year, month = year - early, month - 3 + 12 * early
    leap_days = (year / 4).floor() - (year / 100).floor() + (year / 400).floor()
    return 365 * year + leap_days + ((153 * month + 2) / 5).floor() - _DAYS_TO_1970


def _compressed(standard: Tensor) -> Tensor:
    excess = standard.abs() - numeric.LINEAR_RANGE
    return (standard.sign() * (numeric.LINEAR_RANGE + excess.log1p())).where(excess > 0, standard)


def _normal_scores(features: Sequence[Numeric], given: Tensor) -> Tensor:
    """`np.interp` for every feature at once. Each one's knots are padded with its last."""
    knots = [np.array(f.knots or [[0.0], [0.0]]) for f in features]
    most = max(each.shape[1] for each in knots)
    tables = []
    for x, y in knots:
        table = np.stack([x, y, np.r_[np.diff(y) / np.diff(x), 0]])
        tables.append(np.pad(table, [(0, 0), (0, most - len(x))], mode="edge"))
    xs, ys, slopes = torch.tensor(np.stack(tables, 1))
    given = given.clamp(min=xs[:, 0])
    place = (given.unsqueeze(-1) >= xs).sum(-1) + (most * torch.arange(len(features)) - 1)
    return slopes.flatten()[place] * (given - xs.flatten()[place]) + ys.flatten()[place]


def _encoded(feature: Category | Rank, cells: pd.Series) -> np.ndarray:
    """By the feature's own code."""
    rows = np.zeros((len(cells), feature.width), np.float32)
    feature.encode(Table(cells.to_frame(feature.name), "the model"), feature.name, rows)
    return rows
