"""Which inputs a baseline takes, when it cannot afford them all."""

import numpy as np
from scipy import sparse

from ldr.evaluation.baselines.formulas import Formulas
from ldr.evaluation.baselines.rows import FITTING_CELLS, Rows
from ldr.ragged.tasks import Indices

_MOST_SLOPES, _ROW_CELLS, _TASK_CELLS = 32, 1 << 25, 1 << 21


def sloped_inputs(formulas: Formulas, train: Rows) -> Indices:
    """Those on which each task gets a random slope, at a cost of their number's square."""
    cells = min(_ROW_CELLS / len(train), _TASK_CELLS / len(np.unique(train.owners)))
    effects = int((cells / formulas.likelihood.outputs) ** 0.5)
    return telling_inputs(formulas, train, min(max(effects - 1, 0), _MOST_SLOPES), shared=False)


def telling_inputs(formulas: Formulas, train: Rows, count: int, shared: bool = True) -> Indices:
    """The `count` in which a score test finds most of tasks' own slopes, or of `shared` ones."""
    if count >= train.width:
        return np.arange(train.width)
    rows = train.whole_tasks(FITTING_CELLS // 4, FITTING_CELLS // 4)
    z = np.tile(formulas.base(rows), (len(rows), 1))
    residuals = formulas.slopes(rows, z, formulas.nuisance(rows, z))[0]
    owners = np.unique(rows.owners, return_inverse=True)[1]
    inputs = rows.inputs[:, :-1]
    inputs -= inputs.mean(0)
    members = sparse.csr_matrix((np.ones(len(rows)), (owners, np.arange(len(rows)))))
    squares = inputs**2
    shares = members @ squares / (squares.sum(0) + 1e-12)
    scores = np.zeros(train.width)
    for residual in residuals.T:
        residual = residual - (np.bincount(owners, residual) / np.bincount(owners))[owners]
        by_task = members @ sparse.diags(residual)
        sums, variances = by_task @ inputs, by_task.power(2) @ squares
        if not shared:
            sums -= shares * sums.sum(0)
        scores += (sums**2 - variances).sum(0) / (np.linalg.norm(variances, axis=0) + 1e-12)
    return np.sort(np.argsort(-scores)[:count])
