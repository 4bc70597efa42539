"""Small, seeded versions of `ldr curves`."""

import numpy as np
import pytest
import torch

from ldr import theory
from ldr.likelihoods.bernoulli import PAPER_TO_LOGIT
from ldr.ragged.batch import Batch
from ldr.theory.network_learner import Network, Sample, predict
from ldr.theory.network_risk import Teacher
from ldr.theory.risks import EXAMPLES, Counts
from tests.support import network


def agree(slopes, tolerance):
    allowed = np.maximum(tolerance * slopes["predicted"], 3 * slopes["stderr"])
    assert ((slopes["measured"] - slopes["predicted"]).abs() <= allowed).all(), slopes
    assert (slopes["stderr"] < 0.2 * slopes["predicted"]).all()


def test_summing_over_a_grid_is_close_to_summing_every_term():
    counts, k = Counts.checked("m", EXAMPLES, None), np.arange(10**6)
    cumulative = counts.cumulative(3 * np.log1p(1 / (counts.values[None] + 1)))
    exact = np.r_[0, (3 * np.log1p(1 / (k + 1))).cumsum()][counts.values]
    np.testing.assert_allclose(cumulative[0], exact, rtol=0.01)
    assert counts.slope(cumulative).value == pytest.approx(6, rel=1e-3)


def test_a_prior_is_learned_at_half_its_dimension_times_log_n():
    tables = theory.task_prior(size=5, repeats=100)
    agree(tables["slopes"], 0.1)
    last = tables["results"].iloc[-1]
    assert abs(last["cumulative"] - last["direct"]) < 3 * np.hypot(
        last["cumulative_stderr"], last["direct_stderr"]
    )
    assert (
        abs(last["information"] - last["information_predicted"])
        < 3 * last["information_stderr"] + 1e-3
    )
    assert last["distance"] == pytest.approx(last["distance_predicted"], rel=0.1)
    assert (tables["results"]["distance"].diff().dropna() < 0).all()


def test_the_gaussian_means_slopes():
    tables = theory.gaussian_mean([4], [10**4, 10**5, 10**6], size=2, repeats=100)
    assert tables["slopes"]["predicted"].tolist() == [1.5, 3, 1]
    agree(tables["slopes"], 0.1)


@pytest.mark.slow
def test_the_networks_slopes_without_the_teachers_weights():
    tables = theory.ldr_network([4], [10**3, 10**4, 10**5, 10**6], repeats=12, risk=1e-4)
    assert tables["slopes"]["predicted"].tolist() == [8.75, 26, 3]
    agree(tables["slopes"].query("learner != 'independent'"), 0.15)
    rows = tables["rows"].iloc[0]
    assert (
        rows["measured"] == pytest.approx(rows["predicted"], rel=0.3)
        and len(tables["spectrum"]) == 35
    )


def teacher(tasks):
    return Teacher.draw(Network(4, 3, 2), 1, tasks, 96, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("tasks", [1, 4])
def test_the_fisher_matrix_is_autograds_and_has_rank_na_plus_b(tasks):
    drawn = teacher(tasks)

    def logits(flat):
        heads, weights = flat.split([3 * tasks, 23])
        return drawn._replace(heads=heads.view(1, -1, 3), weights=weights[None]).logits.flatten()

    point = torch.cat([drawn.heads.flatten(), drawn.weights[0]])
    jacobian, p = torch.autograd.functional.jacobian(logits, point), logits(point).sigmoid()
    torch.testing.assert_close(drawn.fisher()[0], jacobian.T * p * (1 - p) @ jacobian / 96)
    assert torch.linalg.matrix_rank(drawn.fisher()[0], hermitian=True) == 3 * tasks + 23


def test_counts_give_the_heads_that_training_gives_on_the_rows_themselves():
    drawn, index, labels = (
        teacher(2),
        torch.randint(96, (2, 150)),
        torch.rand(2, 150).double().round(),
    )
    zeros, ones = torch.zeros(2, 96).double(), torch.ones_like(labels)
    sample = Sample(drawn.inputs, *(zeros.scatter_add(1, index, x)[None] for x in (ones, labels)))
    first, second = drawn.weights[:, :15].view(1, 5, 3), drawn.weights[:, 15:].view(1, 4, 2)
    weights = {
        "ldr.weight1": first[:, :4],
        "ldr.bias1": first[:, 4],
        "ldr.weight2": second[:, :3],
        "ldr.bias2": second[:, 3],
    }
    weights |= {
        "head.mean": zeros[:1, :3],
        "head.factor": PAPER_TO_LOGIT * torch.eye(3).double()[None],
    }
    inference = network(4, 3, 2, posterior="laplace")
    batch = Batch(drawn.inputs[0], index, labels, ones, ones[:, 0], torch.arange(2))
    expected = inference.predict(weights, batch, inference.fit(weights, batch).heads)
    for ours, theirs in zip(
        predict(drawn.network, drawn.weights, sample, known=True),
        vars(expected.logits).values(),
        strict=True,
    ):
        torch.testing.assert_close(ours[0].gather(1, index).flatten(), theirs[0], atol=1e-6, rtol=0)
