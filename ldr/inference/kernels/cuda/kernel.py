"""The kernel: one program solves one head.

The head's matrix stays on the chip through all the solver's steps. Its rows are read from the cache
in each pass over them, so one compiled kernel serves tasks of any length.
"""

import triton
import triton.language as tl

from ldr.inference.kernels.cuda import laplace, robust, variational
from ldr.inference.kernels.cuda.newton import Results
from ldr.inference.kernels.cuda.tiles import Head


@triton.jit(do_not_specialize=["rows", "size", "steps"])
def solve_heads(
    offset: tl.tensor,
    weight: tl.tensor,
    targets: tl.tuple,
    design: tl.tensor,
    table: tl.tensor,
    scratch: tl.tensor,
    out: Results,
    rows: tl.tensor,
    size: tl.tensor,
    steps: tl.tensor,
    likelihood: tl.constexpr,
    method: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """`table` holds 16 quadrature nodes, their weights, and 8 lengths for the line search."""
    row, column = tl.arange(0, height), tl.arange(0, width)
    head = Head(offset, weight, targets, design, tl.program_id(0), rows, size, row, column)
    lengths = tl.load(table + 32 + tl.arange(0, 8))
    if method == "variational":
        nodes = table + tl.arange(0, 16)
        rule = tl.load(nodes), tl.load(nodes + 16)
        variational.solve(head, likelihood, out, steps, lengths, rule, scratch)
    elif method == "robust":
        robust.solve(head, likelihood, out, steps, scratch)
    else:
        laplace.solve(head, likelihood, out, steps, lengths)
