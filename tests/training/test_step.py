"""The step as a whole: its gradient, and what it must never do on a GPU."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ldr.data.batching import BatchStream
from ldr.inference.dynamics import State
from ldr.likelihoods import LIKELIHOODS
from ldr.training.step import log_posterior
from tests.support import assert_gradient_matches_differences, small_learner, step

LENGTHS = [1, 2, 2, 5, 9, 9, 30]
EVERY_TASK = np.arange(len(LENGTHS))


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian", "poisson"])
@pytest.mark.parametrize(("sharing", "covariance"), [("hard", "full"), ("none", "diagonal")])
def test_gradient_matches_finite_differences(likelihood, sharing, covariance):
    learner, state, tasks = small_learner(
        LENGTHS, "laplace", likelihood, sharing, steps=12, covariance=covariance
    )
    assert_gradient_matches_differences(learner, state, tasks.batch(EVERY_TASK)[0])


@pytest.mark.parametrize("posterior", ["laplace", "variational"])
@pytest.mark.parametrize("sharing", ["hard", "soft", "none"])
def test_a_pass_averages_to_the_full_gradient_with_the_prior_counted_once(posterior, sharing):
    learner, state, tasks = small_learner(LENGTHS, posterior, sharing=sharing)
    stream = BatchStream(tasks, batch_rows=10, task_rows=100, seed=0)
    assert stream.per_pass > 3
    parts = [
        log_posterior(learner, state.position, stream.batch(i)) for i in range(stream.per_pass)
    ]
    whole = log_posterior(learner, state.position, tasks.batch(EVERY_TASK)[0])
    for field in (0, 1):
        mean = torch.stack([part[field] for part in parts]).mean(0)
        torch.testing.assert_close(mean, whole[field], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("sharing", ["hard", "soft", "none"])
def test_chains_on_the_leading_axis_do_not_interact(sharing):
    learner, state, tasks = small_learner(LENGTHS, likelihood="gaussian", sharing=sharing, chains=3)
    batch, _ = tasks.batch(EVERY_TASK)
    together = log_posterior(learner, state.position, batch)[1]
    alone = [log_posterior(learner, row[None], batch)[1] for row in state.position]
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-4, rtol=1e-4)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.devices = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__.split(".")[0])
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.devices |= {x.device.type for x in tensors if x.ndim}
        return function(*args, **kwargs or {})


def recorded_steps(device, lengths, **settings):
    """An optimiser's step and a sampler's, after one that may fill caches."""
    learner, state, tasks = small_learner(lengths, covariance="full", solver="torch", **settings)
    learner.prior.to(device)
    state = State(0, *(x.to(device) for x in state[1:]))
    batch = tasks.batch(np.arange(len(lengths)))[0].to(device)
    step(learner, state, batch)
    with Recorder() as recorder:
        step(learner, step(learner, state, batch)[0], batch)
    return recorder


@pytest.mark.parametrize("lengths", [[2, 3], [2, 30]], ids=["dual", "primal"])
@pytest.mark.parametrize("sharing", ["hard", "soft", "none"])
@pytest.mark.parametrize(
    ("posterior", "likelihood"),
    [
        ("laplace", "bernoulli"),
        ("variational", "bernoulli"),
        ("laplace", "gaussian"),
        ("variational", "poisson"),
    ],
)
def test_no_host_synchronisation_and_no_mixed_devices(lengths, sharing, posterior, likelihood):
    assert_never_waits(lengths, sharing=sharing, posterior=posterior, likelihood=likelihood)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_no_likelihood_waits_for_the_host_with_its_extras(likelihood):
    assert_never_waits([2, 30], posterior="variational", likelihood=likelihood, extras=True)


def assert_never_waits(lengths, **settings):
    waits = {"_local_scalar_dense", "item", "_linalg_check_errors", "nonzero", "masked_select"}
    waits |= {"linalg_cholesky", "cholesky_solve", "linalg_solve", "linalg_inv", "lift_fresh"}
    assert not waits & set(recorded_steps("cpu", lengths, **settings).names)
    # A meta tensor has no values, so any attempt to read one raises.
    assert recorded_steps("meta", lengths, **settings).devices == {"meta"}


def test_the_number_of_operations_does_not_depend_on_the_number_of_tasks():
    assert recorded_steps("cpu", [9] * 2).names == recorded_steps("cpu", [9] * 200).names


@pytest.mark.parametrize("posterior", ["laplace", "variational"])
def test_the_heads_stay_in_float32_under_bf16(posterior):
    learner, state, tasks = small_learner([200] * 8, posterior)
    batch, _ = tasks.batch(np.arange(8))
    weights = learner.prior.weights(state.position)
    weights["head.factor"] = 30 * weights["head.factor"]
    exact, _ = learner.prior.network.evidence(weights, batch)
    with torch.autocast("cpu", torch.bfloat16):
        mixed, solution = learner.prior.network.evidence(weights, batch)
    assert solution.mean.dtype == torch.float32 and not solution.info.any()
    torch.testing.assert_close(mixed, exact, rtol=0.01, atol=0)


def test_only_the_ldr_multiplies_coarsely_forward_and_backward():
    learner, state, tasks = small_learner([20] * 3, "variational", solver="torch")
    batch, products = tasks.batch(np.arange(3))[0], []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function.__name__.split(".")[0] in ("mm", "bmm", "baddbmm", "matmul"):
                hidden = any(4 in x.shape[-2:] for x in (*args, result))
                products.append((hidden, result.dtype, torch.backends.cuda.matmul.fp32_precision))
            return result

    before = torch.backends.cuda.matmul.fp32_precision
    with torch.autocast("cpu", torch.bfloat16), Products():
        log_posterior(learner, state.position, batch)
    assert set(products) == {(True, torch.bfloat16, "tf32"), (False, torch.float32, "ieee")}
    assert torch.backends.cuda.matmul.fp32_precision == before
