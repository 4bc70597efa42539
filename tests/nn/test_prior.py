import numpy as np
import pytest
import torch
from scipy import stats

from ldr.errors import LDRError
from ldr.nn.prior import ModelPrior
from tests.support import network

SHAPE = network(4, 9, 2, 4, "gaussian")


def test_a_layer_is_gaussian_with_an_inverse_gamma_variance():
    prior = ModelPrior(network(1, 40, 50), (0,), 1)
    layers = prior.weights(torch.randn(3000, prior.size))["ldr.weight2"].flatten(1)
    variances = layers.var(1, keepdim=True)
    # Right priors fail these for one seed in a million, and a scale that is 20% off fails them.
    expected = stats.invgamma(1, scale=np.log(2))
    assert stats.kstest(40 * variances.flatten(), expected.cdf).pvalue > 1e-6
    assert stats.kstest((layers / variances.sqrt())[:3].flatten(), "norm").pvalue > 1e-6


def test_a_full_covariance_adds_correlations_and_keeps_the_variances():
    diagonal, full = (ModelPrior(SHAPE, (0, 1, 2, 2), 5, kind) for kind in ("diagonal", "full"))
    position = torch.randn(1, full.size)
    plain = diagonal.weights(position[:, : diagonal.size])["head.factor"][0]
    factor = full.weights(position)["head.factor"][0]
    assert torch.equal(plain, plain.diag().diag()) and torch.equal(factor, factor.tril())
    assert (factor @ factor.T).count_nonzero() == factor.numel()
    torch.testing.assert_close((factor @ factor.T).diag(), plain.diag() ** 2)


def test_independent_learners_share_no_learned_prior():
    prior = ModelPrior(network(4, 9, 2, 4, sharing="none"), (0, 1, 2, 3), 5)
    one, other = (prior.weights(torch.randn(1, prior.size)) for _ in range(2))
    assert all(torch.equal(one[name], other[name]) for name in ("head.mean", "head.factor"))


def test_soft_sharing_needs_a_network_with_a_narrow_layer():
    with pytest.raises(LDRError, match="no LDR"):
        network(3, 0, 0, sharing="soft")
    with pytest.raises(LDRError, match=r"Lower model\.hidden"):
        network(500, 500, 4, sharing="soft")
