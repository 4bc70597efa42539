"""How a loader's dict or tuple of tensors, or tensors that vary in shape, become inputs."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ldr.data.encoding.array import ArrayInput
from ldr.data.io.loaders import LoadedRows
from ldr.data.table import Table
from ldr.errors import LDRError
from ldr.ragged.packing import Packing
from ldr.settings import ColumnSettings


@dataclass(frozen=True)
class PackedInput(ArrayInput):
    """Passed on as they are. A ragged row's `width` is only a typical one."""

    packing: Packing = field(kw_only=True)

    @classmethod
    def of(cls, name: str, rows: LoadedRows, settings: ColumnSettings) -> "PackedInput":
        """Its packing is the one that the loaders were found to have."""
        packing = rows.packing
        if settings.scale_arrays or settings.image_size:
            raise LDRError(
                f"Inputs that are {packing.describe()} cannot be scaled or resized here. Do that "
                "in the Dataset, and leave out scale_arrays and image_size."
            )
        opaque = packing.ragged or set(packing.dtypes) != {"float"}  # which heads must not see
        return cls(name, [packing.width], [], [], integer=opaque, packing=packing)

    def rows(self, table: Table, name: str) -> NDArray[np.float32]:
        """The table's, packed."""
        array, rows = table.arrays[name], table.frame.index.to_numpy() - 1
        if not len(rows):
            return np.zeros((0, self.width), np.float32)
        if isinstance(array, LoadedRows):
            return array.labelled_as_first(rows, self.packing)
        if not self.packing.accepts(found := Packing.of(array)):
            raise LDRError(
                f"{table.source}: {name!r} is {found.describe()}, but the model takes "
                f"{self.packing.describe()}. Give it a Dataset or a DataLoader."
            )
        return self.packing.pack([(array[rows],)])
