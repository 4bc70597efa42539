"""The one factorisation: H = I + P'WP, through whichever of two systems is smaller.

Only `cholesky_ex` and `solve_triangular` are used, because the other solvers synchronise on CUDA.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.linalg import solve_triangular

from ldr.inference.regression import matvec, vecmat


class Precision(NamedTuple):
    """With R = sqrt(W) P, the Cholesky factor of I + R'R or, in the dual, of I + RR'."""

    root: Float[Tensor, "heads m n"]
    factor: Float[Tensor, "heads s s"]
    info: Int[Tensor, " heads"]
    """A failed factorisation can look finite, so this travels with it."""

    @property
    def dual(self) -> bool:
        """Whether the factor is that of the system over rows."""
        return self.factor.shape[-1] != self.root.shape[-1]

    def logdet(self) -> Float[Tensor, " heads"]:
        """The same in both forms, by Sylvester's identity."""
        return 2 * self.factor.diagonal(dim1=1, dim2=2).log().sum(-1)

    def solve(self, vector: Float[Tensor, "heads n"]) -> Float[Tensor, "heads n"]:
        """H^-1 v. In the dual, v - R'(I + RR')^-1 R v."""
        column = (matvec(self.root, vector) if self.dual else vector).unsqueeze(-1)
        half = solve_triangular(self.factor, column, upper=False)
        solved = solve_triangular(self.factor.mT, half, upper=True).squeeze(-1)
        return vector - vecmat(solved, self.root) if self.dual else solved

    def solve_rows(self, rows: Float[Tensor, "heads r n"]) -> Float[Tensor, "heads r n"]:
        """H^-1 applied to each row."""
        # One triangular solve and two products are faster than two triangular solves.
        if self.dual:
            half = solve_triangular(self.factor.mT, self.root.mT, upper=True, left=False)
            return torch.baddbmm(rows, torch.bmm(rows, half), half.mT, alpha=-1)
        identity = torch.eye(rows.shape[-1], device=rows.device, dtype=rows.dtype)
        half = solve_triangular(self.factor, identity.expand_as(self.factor), upper=False)
        return torch.bmm(rows, torch.bmm(half.mT, half))


def factorise(
    design: Float[Tensor, "heads m n"], curvature: Float[Tensor, "heads m"], primal: bool = False
) -> Precision:
    """Factorise H, in the dual when there are fewer rows than weights unless `primal` is set."""
    root = design * curvature.sqrt().unsqueeze(-1)
    _, rows, size = root.shape
    gram = torch.bmm(root, root.mT) if rows < size and not primal else torch.bmm(root.mT, root)
    gram.diagonal(dim1=1, dim2=2).add_(1)
    # Symmetric, so this is the same matrix in the column order that LAPACK wants.
    return Precision(root, *torch.linalg.cholesky_ex(gram.mT))
