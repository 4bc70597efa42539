"""The sparse linear system in all the groupings' effects."""

from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from ldr.nn.network import Network
from ldr.nn.predictor import slices
from ldr.ragged.tasks import Tasks

_BATCH_NUMBERS, _TINY = 1 << 22, 1e-12


def incidence_of(network: Network, tasks: Tasks) -> sparse.csr_array:
    """[examples, slots]: a one for each of an example's levels."""
    examples, slots = [], []
    # Each example stands as a task of one row, so that a batch of them has no padding.
    singly = replace(tasks, offsets=np.arange(len(tasks.order) + 1))
    for some in slices(len(singly), tasks.batch_rows(_BATCH_NUMBERS // max(network.inputs, 1))):
        batch, own = singly.batch(np.arange(some.start, some.stop))
        for slot in (x.flatten() for x in network.effects.level_slots(batch)):
            examples.append(own[slot >= 0])
            slots.append(slot[slot >= 0])
    places = torch.cat(examples).numpy(), torch.cat(slots).numpy()
    shape = len(tasks.labels), sum(network.effects.sizes)
    return sparse.csr_array((np.ones(len(places[0])), places), shape)


class System:
    """The effects' precision, once an intercept for each task has been eliminated."""

    def __init__(
        self,
        incidence: sparse.csr_array,
        tasks: Tasks,
        curvature: np.ndarray,
        absorbed: np.ndarray,
        prior: np.ndarray,
    ) -> None:
        shape = len(tasks), len(curvature)
        by_task = sparse.csr_array((curvature[tasks.order], tasks.order, tasks.offsets), shape)
        self._incidence, self._curvature, self._prior = incidence, curvature, prior
        self._crossing = by_task @ incidence
        self._slack = absorbed / (by_task.sum(1) ** 2 + _TINY)  # each intercept's variance
        self.precision_given_heads = prior + curvature @ incidence.power(2)
        self.precision = self.precision_given_heads - self._slack @ self._crossing.power(2)
        """Its diagonal."""

    def common_variance(self, spans: list[slice]) -> np.ndarray:
        """What each effect's variance gains, since all of its grouping's can move together."""
        found, informed = np.zeros_like(self.precision), self.precision_given_heads > self._prior
        for span in spans:
            ones = np.zeros_like(found)
            ones[span] = informed[span]
            for sign, moved in ((1, self.solve(ones)), (-1, ones / self.precision)):
                found[span] += sign * moved[span] ** 2 / (ones @ moved + _TINY)
        return found.clip(0)

    def solve(self, slope: np.ndarray) -> np.ndarray:
        """By conjugate gradients."""

        def times(x: np.ndarray) -> np.ndarray:
            by_rows = (self._curvature * (self._incidence @ x)) @ self._incidence
            return self._prior * x + by_rows - (self._slack * (self._crossing @ x)) @ self._crossing

        matrix = LinearOperator((len(slope), len(slope)), times, dtype=slope.dtype)
        jacobi = sparse.diags_array(1 / self.precision)
        return cg(matrix, slope, rtol=1e-4, maxiter=200, M=jacobi)[0]
