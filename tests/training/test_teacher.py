"""Small versions of scripts/benchmark_teacher.py."""

import numpy as np
import pandas as pd
import pytest

from ldr.data.teacher import Teacher
from tests.support import fit, fitted, log_loss, table

BAXTER = {"hidden": 6, "features": 2, "direct_inputs": 0}


def teacher(seed=1, **settings):
    return Teacher(inputs=4, hidden=4, features=2, **settings).sample(seed)


@pytest.mark.slow
def test_the_intervals_cover_the_true_probability():
    """On average over environments, which is all that a Bayesian interval promises."""
    coverages = []
    for seed in range(4):
        frame, truth = teacher(seed, tasks=200, rows=16, test_rows=8)
        module = fit(frame, steps=600, draws=16, hidden=8, features=4, seed=seed)
        result = module.fitted.predict(frame)
        covered = (result["lower"] <= truth) & (truth <= result["upper"])
        coverages.append(covered[frame["split"] == "test"].mean())
    assert 0.85 <= np.mean(coverages) <= 0.95


def test_soft_sharing_with_no_deviation_is_hard_sharing():
    frame = table()
    hard = fitted().predict(frame)
    soft = fit(frame, steps=30, sharing="soft", deviation=1e-6).fitted.predict(frame)
    pd.testing.assert_frame_equal(soft, hard, atol=1e-3)


@pytest.mark.slow
def test_soft_sharing_wins_when_tasks_deviate_and_learns_by_how_much():
    """Much less data would not tell the two teachers' deviations apart."""
    deviating, rigid = (teacher(tasks=100, rows=96, deviation=d)[0] for d in (0.3, 0.0))
    models = {
        s: fit(deviating, steps=300, sharing=s, **BAXTER).fitted for s in ("hard", "soft", "none")
    }
    assert min(models, key=lambda sharing: log_loss(models[sharing], deviating)) == "soft"
    still = fit(rigid, steps=300, sharing="soft", **BAXTER).fitted
    assert models["soft"].weights["deviation"].mean() > 4 * still.weights["deviation"].mean()
