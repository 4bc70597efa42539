"""Numbers as people write them: with separators, few digits, and no exponent at usual sizes."""

import math

_SMALLEST, _LARGEST = 1e-9, 1e15


def number(value: float, digits: int = 3, signed: bool = False) -> str:
    """To so many significant digits, or whole if it is longer than that."""
    return like(value, value, digits, signed)


def like(value: float, other: float, digits: int = 3, signed: bool = False) -> str:
    """With the decimals that `number` gives another, so that the two can be read side by side."""
    sign = "+" if signed else ""
    if math.isnan(value):
        return "unknown"
    if abs(value) >= _LARGEST or 0 < abs(other) < _SMALLEST:
        return f"{value:{sign}.{digits}g}"
    size = abs(float(f"{other:.{digits}g}"))  # as 0.9996 becomes 1.00
    decimals = max(digits - 1 - math.floor(math.log10(size)), 0) if 0 < size < math.inf else 0
    return f"{value:{sign}z,.{decimals}f}"


def short(value: float, digits: int = 3) -> str:
    """As `number`, without zeros at the end of its decimals."""
    text = number(value, digits)
    return text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text
