import numpy as np
import pytest
from scipy.special import logit

from ldr.data.teacher import Teacher


def test_labels_follow_the_true_probabilities():
    frame, truth = Teacher().sample(0)
    assert frame.groupby(["task", "split"]).size().eq(32).all() and frame["task"].nunique() == 500
    bins = (truth * 5).astype(int)
    gaps = (frame["label"] - truth).groupby(bins).mean()
    assert gaps.abs().max() < 0.02


def test_heads_are_in_the_papers_units():
    """With no features the logit is twice a N(0, 1) bias, as (1 + tanh z) / 2 = sigmoid(2z)."""
    _, truth = Teacher(tasks=5000, rows=1, test_rows=0, gain=0.0).sample(0)
    assert logit(truth).std() == pytest.approx(2, rel=0.03)


def test_every_task_has_its_own_inputs_and_the_seed_fixes_them():
    teacher = Teacher(tasks=3, rows=4)
    (one, _), (same, _), (other, _) = teacher.sample(1), teacher.sample(1), teacher.sample(2)
    assert one.equals(same) and not np.allclose(one["x1"], other["x1"]) and one["x1"].is_unique
