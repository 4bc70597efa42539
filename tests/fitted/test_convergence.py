import pytest
import torch

from ldr.fitted.convergence import split_r_hat
from tests.support import fit, table


def test_it_is_gelman_and_rubins_statistic():
    draws = torch.tensor([1.0, 3, 2, 6, 4, 8]).view(6, 1, 1)
    # The halves have the means 2 and 6, and the variances 1 and 4.
    assert split_r_hat(draws).r_hat == pytest.approx(((2 / 3 * 2.5 + 8) / 2.5) ** 0.5)


@pytest.mark.parametrize("rows", [1, 50])
def test_independent_draws_seldom_fail_but_drift_and_chains_that_disagree_do(rows):
    draws = torch.randn(300, 12, 2, rows)
    assert sum(not split_r_hat(x).converged for x in draws) <= 9
    drifting = draws[0] + torch.linspace(0, 8, 12).view(-1, 1, 1)
    apart = draws[0] + torch.tensor([0, 4]).view(1, -1, 1)
    for failed in map(split_r_hat, (drifting, apart)):
        assert not failed.converged and "trainer.max_steps" in failed.warning


def test_a_run_that_is_cut_short_warns_and_a_point_estimate_is_not_checked(caplog):
    short = fit(table(numeric=True), 40, draws=24)
    assert not short.convergence.converged and short.convergence.warning in caplog.text
    assert fit(table(), 5, hyperposterior="point", draws=24).convergence is None
