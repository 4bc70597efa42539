"""The features of a module that is not trained: remembered by row, and brought to a known scale."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ldr.ragged.tasks import row_hashes

_FEWEST_ROWS = 1 << 15


class FeatureCache:
    """Rows are known by their contents, so one that augmentation has changed is a new row."""

    def __init__(self) -> None:
        self.capacity = _FEWEST_ROWS
        self._known: dict[int, bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return FeatureCache, ()

    def reserve(self, rows: int) -> None:
        """Make room for a data set of so many rows."""
        self.capacity = max(self.capacity, rows)

    def __call__(
        self, compute: Callable[[Tensor], Tensor], inputs: Float[Tensor, "rows d"]
    ) -> Float[Tensor, "rows k"]:
        """`compute(inputs)` in float32, which is run only on the rows that are new."""
        if len(self._known) > self.capacity:
            self._known = {}
        known, hashes = self._known, row_hashes(inputs).tolist()
        if new := {key: place for place, key in enumerate(hashes) if key not in known}:
            features = compute(inputs[list(new.values())]).float().cpu().numpy()
            known.update(zip(new, map(np.ndarray.tobytes, features), strict=True))
        joined = bytearray().join(map(known.__getitem__, hashes))
        return torch.frombuffer(joined, dtype=torch.float32).view(len(inputs), -1).to(inputs.device)


def standardisation(features: Float[Tensor, "rows k"]) -> dict[str, Tensor]:
    """Each feature's `centre`, and one `scale` for all, which keeps the distances between rows."""
    centre = features.mean(0)
    scale = (features - centre).square().mean().sqrt()
    varies = scale > 1e-5 * centre.square().mean().sqrt()  # by more than rounding
    return {"centre": centre.cpu(), "scale": torch.where(varies, scale, 1.0).cpu()}
