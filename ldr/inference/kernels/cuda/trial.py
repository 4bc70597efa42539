"""The kernel is used only where it has proved, on this GPU, to be right and faster than torch."""

import logging
import time
from collections.abc import Callable
from functools import partial

import torch

from ldr.inference.kernels import USED
from ldr.inference.kernels.cuda import solver
from ldr.inference.kernels.cuda.solver import Variant
from ldr.inference.regression import Regression, Solution, Solver

log = logging.getLogger(__name__)

_COMPARED = ("mean", "evidence", "offset_gradient", "design_gradient", "weight_gradient")
_TOLERANCE = 0.005  # relative: float32 under a wide prior, with sums in another order
_TIMINGS = 3
_LONG_TASK = 1024  # rows


class Trials:
    """Solves with the kernel or with torch, as each variant's first problem decided.

    That problem is met outside any graph's capture, since a step first runs eagerly.
    """

    def __init__(self) -> None:
        self.verdicts: dict[tuple[Variant, int], bool] = {}
        self._broken = self._warned = False

    def solve(
        self, posterior: str, reference: Solver, problem: Regression, steps: int | None
    ) -> Solution:
        """Convergence needs the host, and so is left to torch."""
        if steps is None:
            return reference(problem, steps)
        by_torch, chosen = partial(reference, problem, steps), solver.variant(posterior, problem)
        if chosen and not self._broken:
            by_kernel = partial(solver.solve, chosen, problem, steps)
            # One program takes all of a head's rows, so torch may be faster on very long tasks.
            case = chosen, (problem.design.shape[1] // _LONG_TASK).bit_length()
            if case not in self.verdicts:
                self.verdicts[case] = self._passes(by_kernel, by_torch, problem.design.device)
            if self.verdicts[case]:
                USED.add("the Triton kernel")
                return by_kernel()
        USED.add("torch")
        return by_torch()

    def _passes(
        self,
        by_kernel: Callable[[], Solution],
        by_torch: Callable[[], Solution],
        device: torch.device,
    ) -> bool:
        expected = by_torch()
        try:
            found = by_kernel()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, its compiler and the driver each have their own
            cause = (
                str(error.__cause__ or error).strip().rpartition("\n")[2] or type(error).__name__
            )
            return self._reject(f"could not be built ({cause})", broken=True)
        if wrong := _differences(found, expected):
            return self._reject(f"disagrees with torch in its {wrong[0]}", broken=True)
        ours, theirs = _seconds(by_kernel, device), _seconds(by_torch, device)
        if ours > theirs:
            # It may still win on batches of another shape.
            return self._reject(
                f"took {1e3 * ours:.2f} ms to torch's {1e3 * theirs:.2f}", broken=False
            )
        return True

    def _reject(self, cause: str, broken: bool) -> bool:
        if not self._warned:
            log.warning(f"The Triton head solver {cause}, so torch takes over.")
        self._broken, self._warned = broken, True
        return False


def _differences(found: Solution, expected: Solution) -> list[str]:
    """The fields that differ, among the heads that torch could solve."""
    solved = (expected.info == 0) & expected.evidence.isfinite()
    pairs = {
        name: (getattr(found, name)[solved], getattr(expected, name)[solved]) for name in _COMPARED
    }
    return [
        name.replace("_", " ")
        for name, (ours, theirs) in pairs.items()
        if not (ours - theirs).norm() <= _TOLERANCE * (theirs.norm() + _TOLERANCE)
    ]


def _seconds(work: Callable[[], Solution], device: torch.device) -> float:
    def now() -> float:
        torch.get_device_module(device).synchronize(device)
        return time.perf_counter()

    times = []
    for _ in range(_TIMINGS):
        started = now()
        work()
        times.append(now() - started)
    return min(times)


TRIALS = Trials()
"""This process's verdicts."""
