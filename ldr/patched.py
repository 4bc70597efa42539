"""An array that is never changed, and whose copies with a few other rows are cheap."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, repr=False)
class PatchedArray:
    """The `base`, apart from the rows in `patches`, which may also run on past its end."""

    base: np.ndarray
    patches: dict[int, np.ndarray] = field(default_factory=dict)
    appended: int = 0

    def __len__(self) -> int:
        return len(self.base) + self.appended

    def take(self, numbers: NDArray[np.int64], out: np.ndarray | None = None) -> np.ndarray:
        """A copy of these rows."""
        rows = self.base.take(numbers, axis=0, out=out, mode="clip")
        for place, number in enumerate(numbers.tolist() if self.patches else ()):
            if number in self.patches:
                rows[place] = self.patches[number]
        return rows

    def whole(self) -> np.ndarray:
        """All the rows, which must not be written to."""
        return self._copy(len(self)) if self.patches else self.base

    def updated(self, numbers: NDArray[np.int64], rows: np.ndarray) -> "PatchedArray":
        """With these rows set. Those past the end must leave no gap."""
        length = max(len(self), int(numbers.max(initial=-1)) + 1)
        # Every update copies the patches, and only so many updates later is the base copied.
        if len(self.patches) + len(numbers) < math.isqrt(len(self.base)):
            patches = self.patches | dict(zip(numbers.tolist(), rows.copy(), strict=True))
            return PatchedArray(self.base, patches, length - len(self.base))
        whole = self._copy(length)
        whole[numbers] = rows
        return PatchedArray(whole)

    def _copy(self, length: int) -> np.ndarray:
        whole = np.empty((length, *self.base.shape[1:]), self.base.dtype)
        whole[: len(self.base)] = self.base
        for number, row in self.patches.items():
            whole[number] = row
        return whole
