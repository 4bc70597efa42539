"""`BayesianHead` as a user's own loop meets it."""

import copy
import math
import sys

import jaxtyping
import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch import nn

from ldr import LDRError
from ldr.inference.kernels import USED
from ldr.likelihoods import LIKELIHOODS, likelihood_class
from ldr.nn import BayesianHead, Gaussian, Posterior
from tests.support import head_for, medians, python, simulated

EVERY_LIKELIHOOD = pytest.mark.parametrize("likelihood", LIKELIHOODS)
IDS = torch.tensor([2**40, -7, 0, 13])


def rows(likelihood="bernoulli", lengths=(1, 4, 9, 30), width=3, dtype=torch.float32):
    """Features, ids that are neither consecutive nor in order, and labels."""
    task = IDS.repeat_interleave(torch.tensor(lengths))
    task = task[torch.randperm(len(task))]
    features, likelihood = (
        torch.randn(len(task), width, dtype=dtype),
        likelihood_class(likelihood)(),
    )
    return features, task, likelihood.observed(simulated(likelihood, features[:, 0]))


def shaken(size, likelihood="bernoulli", **settings):
    """A head with no parameter at its median."""
    named = isinstance(likelihood, str)
    head = (
        head_for(likelihood, size, **settings)
        if named
        else BayesianHead(size, likelihood, **settings)
    )
    for parameter in head.parameters():
        parameter.data.normal_(std=0.3)
    return head


def with_one(features):
    return np.c_[features.numpy(), np.ones(len(features))]


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_a_gaussian_head_is_bayesian_linear_regression(covariance):
    head = shaken(3, Gaussian(centre=50, scale=10), covariance=covariance).double()
    features, task, labels = rows("gaussian", dtype=torch.float64)
    labels = 50 + 10 * labels
    posterior, prior = head.condition(features, task, labels), head.prior
    mean, sigma = prior.mean.numpy(), prior.covariance.numpy()
    noise = float(head.likelihood_parameters["noise"])
    assert posterior.task.tolist() == sorted(IDS.tolist())

    for place, one in enumerate(posterior.task):
        x, y = with_one(features[task == one]), labels[task == one].numpy()
        gram = x @ sigma @ x.T + noise**2 * np.eye(len(y))
        evidence = stats.multivariate_normal(50 + 10 * x @ mean, 100 * gram).logpdf(y)
        gain = sigma @ x.T @ np.linalg.inv(gram)
        theta, spread = mean + gain @ ((y - 50) / 10 - x @ mean), sigma - gain @ x @ sigma
        assert posterior.evidence[place].item() == pytest.approx(evidence)
        np.testing.assert_allclose(posterior.mean[place], theta, atol=1e-9)
        np.testing.assert_allclose(posterior.covariance[place], spread, atol=1e-9)

        found = head.predict(posterior, features[task == one], task[task == one])
        std = 10 * np.sqrt(np.diag(x @ spread @ x.T) + noise**2)
        exact = stats.norm(50 + 10 * x @ theta, std)
        np.testing.assert_allclose([found.mean, found.std], [exact.mean(), std])
        np.testing.assert_allclose(found.interval(0.8), exact.interval(0.8), rtol=1e-6)
        np.testing.assert_allclose(found.log_prob(labels[task == one]), exact.logpdf(y))
    loss = head.loss(features, task, labels)
    assert loss.item() == pytest.approx(-posterior.evidence.sum().item() / len(task))


def test_the_loss_is_a_close_bound_on_the_integral_over_an_intercept():
    head, labels = shaken(0), torch.tensor([1.0, 1, 0, 1, 1])
    prior = stats.norm(head.prior.mean.item(), head.prior.root.item())

    def joint(z):
        return special.expit(z) ** 4 * special.expit(-z) * prior.pdf(z)

    exact = -math.log(integrate.quad(joint, -30, 30)[0]) / 5
    loss = head.loss(torch.zeros(5, 0), torch.zeros(5, dtype=torch.long), labels).item()
    assert exact <= loss < exact + 0.005


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian", "negative_binomial"])
@pytest.mark.parametrize("posterior", ["variational", "laplace"])
def test_gradients_pass_gradcheck(likelihood, posterior):
    head = shaken(2, likelihood, covariance="full", posterior=posterior, solver_steps=25).double()
    features, task, labels = rows(likelihood, (1, 2, 3, 6), 2, torch.float64)
    names, parameters = zip(*head.named_parameters(), strict=True)

    def loss(features, *values):
        given = dict(zip(names, values, strict=True))
        return torch.func.functional_call(head, given, (features, task, labels))

    assert torch.autograd.gradcheck(loss, ((features / 3).requires_grad_(), *parameters), atol=1e-4)


@EVERY_LIKELIHOOD
def test_the_compiled_solver_is_used_and_agrees_with_torch(likelihood):
    given, head = rows(likelihood), shaken(3, likelihood)
    reference = head_for(likelihood, 3, solver="torch")
    reference.load_state_dict(head.state_dict())
    USED.clear()
    expected = reference.loss(*given), reference.condition(*given).mean
    assert not USED
    torch.testing.assert_close(head.loss(*given), expected[0], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(head.condition(*given).mean, expected[1], rtol=0, atol=5e-3)
    assert {"compiled CPU kernels"} == USED


def test_order_ids_and_rows_without_labels_change_nothing():
    head, (features, task, labels) = shaken(3), rows()
    order = torch.randperm(len(task) + 2)
    renamed = torch.cat([(task % 1000).int(), torch.tensor([5, 13], dtype=torch.int32)])
    more = (
        torch.cat([features, torch.randn(2, 3)]),
        renamed,
        torch.cat([labels, labels[:2] / 0 * 0]),
    )
    expected = head.loss(features, task, labels)
    torch.testing.assert_close(head.loss(*(x[order] for x in more)), expected)
    torch.testing.assert_close(head.loss(features, task, labels.bool()), expected)


def test_a_task_that_it_has_not_seen_gets_the_prior():
    head, (features, task, labels) = shaken(3), rows()
    seen = task != 13
    posterior = head.condition(features[seen], task[seen], labels[seen])
    found = head.predict(posterior, features, task).mean
    nothing = head.condition(features[:0], task[:0], labels[:0])
    by_prior = head.predict(nothing, features, task).mean
    assert torch.equal(found == by_prior, ~seen)

    x = with_one(features[:1])[0]
    logit = stats.norm(x @ head.prior.mean.numpy(), np.linalg.norm(x @ head.prior.root.numpy()))
    assert by_prior[0].item() == pytest.approx(logit.expect(special.expit), abs=1e-5)


@EVERY_LIKELIHOOD
def test_a_batch_with_no_labels_has_zero_loss_and_still_a_gradient(likelihood):
    head, features = head_for(likelihood, 3), torch.randn(2, 3, requires_grad=True)
    loss = head.loss(features, IDS[:2], torch.full((2,), torch.nan))
    assert loss == 0
    assert not any(x.any() for x in torch.autograd.grad(loss, [features, *head.parameters()]))
    posterior = head.condition(*rows(likelihood))
    none = head.predict(posterior, features[:0], IDS[:0])
    assert none.mean.shape == none.interval()[0].shape == none.log_prob(IDS[:0]).shape == (0,)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_only_the_features_lose_precision(dtype):
    encoder, head, (inputs, task, labels) = nn.Linear(3, 3), shaken(3), rows()
    with torch.autocast("cpu", dtype):
        features = encoder(inputs)
        loss = head.loss(features, task, labels)
        mean = head.predict(head.condition(features, task, labels), features, task).mean
    loss.backward()
    assert (features.dtype, loss.dtype, mean.dtype) == (dtype, torch.float32, torch.float32)
    assert encoder.weight.grad.isfinite().all() and encoder.weight.grad.any()
    features = features.float()
    assert torch.equal(loss, head.loss(features, task, labels))
    posterior = head.condition(features, task, labels)
    assert torch.equal(mean, head.predict(posterior, features, task).mean)
    torch.testing.assert_close(head.to(dtype).loss(features, task, labels), loss, rtol=0.01, atol=0)


def test_it_is_copied_saved_compiled_and_used_in_inference_mode():
    head, given = shaken(3, "gaussian", covariance="full"), rows("gaussian")
    torch.save(head, "head.pt")
    others = copy.deepcopy(head), torch.load("head.pt", weights_only=False)
    for other in (*others, torch.compile(head, backend="eager")):
        assert torch.equal(other(*given), head(*given))
    with torch.inference_mode():
        assert torch.equal(head(*given), others[0](*given))
        assert head.predict(head.condition(*given), *given[:2]).std.min() > 0


@EVERY_LIKELIHOOD
@pytest.mark.filterwarnings("error")
def test_features_of_unit_scale_draw_no_warning(likelihood):
    assert head_for(likelihood, 3).loss(*rows(likelihood)) > 0


def test_features_too_large_for_a_few_solver_steps_are_pointed_out():
    features, task, labels = rows()
    with pytest.warns(UserWarning, match="far from converged.*solver_steps"):
        BayesianHead(3).loss(100 * features, task, labels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, t, y: (x[:, :2], t, y), r"features must have the shape \[rows, 3\]"),
        (lambda x, t, y: (x, t, y[:, None]), r"labels must have the shape \[44\]"),
        (lambda x, t, y: (x, t.float(), y), "task must hold integer ids"),
        (
            lambda x, t, y: (x, t, y.index_fill(0, torch.tensor(5), -1)),
            r"labels\[5\] is -1.*0 or 1",
        ),
        (lambda x, t, y: (x / 0, t, y), "task -7 cannot be solved"),
    ],
)
def test_bad_rows_are_refused(change, message):
    with pytest.raises(LDRError, match=message):
        BayesianHead(3).condition(*change(*rows()))


@EVERY_LIKELIHOOD
def test_the_predictive_refuses_a_label_that_cannot_occur_and_passes_on_a_missing_one(likelihood):
    head, (features, task, labels) = head_for(likelihood, 3), rows(likelihood)
    predictive = head.predict(head.condition(features, task, labels), features, task)
    labels[2] = torch.nan
    assert predictive.log_prob(labels).isnan().nonzero().tolist() == [[2]]
    labels[5] = -torch.inf
    with pytest.raises(LDRError, match=r"labels\[5\] is -inf"):
        predictive.log_prob(labels)
    with pytest.raises(LDRError, match="labels must be a tensor"):
        predictive.log_prob(labels.numpy())


def test_posteriors_are_saved_and_joined_but_hold_a_task_once():
    head, (features, task, labels) = shaken(3), rows()
    whole = head.condition(features, task, labels)
    parts = [head.condition(features[x], task[x], labels[x]) for x in (task > 0, task <= 0)]
    torch.save(Posterior(*map(torch.cat, zip(*parts, strict=True)))._asdict(), "posterior.pt")
    joined = Posterior(**torch.load("posterior.pt"))
    found, expected = (head.predict(x, features, task).mean for x in (joined, whole))
    torch.testing.assert_close(found, expected)
    with pytest.raises(LDRError, match="task -7 more than once"):
        head.predict(Posterior(*(torch.cat([x, x]) for x in whole)), features, task)


@pytest.mark.parametrize("size", [-1, 3.5, None])
def test_a_bad_size_is_refused(size):
    jaxtyping.config.update("jaxtyping_disable", True)  # as it is for users
    with pytest.raises(LDRError, match="in_features must be an integer"):
        BayesianHead(size)


@pytest.mark.parametrize("units", [(0, 0), (0, -1), (math.nan, 1)])
def test_bad_units_are_refused(units):
    with pytest.raises(LDRError, match="centre must be finite, and scale above zero"):
        Gaussian(*units)


@pytest.mark.parametrize(
    "setting", [{"likelihood": "x"}, {"covariance": "x"}, {"posterior": "x"}, {"solver_steps": 0}]
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(LDRError, match=f"{next(iter(setting))} must be"):
        BayesianHead(3, **setting)


@pytest.mark.parametrize("likelihood", [name for name in LIKELIHOODS if name != "categorical"])
def test_adam_finds_the_prior_that_made_the_tasks(likelihood):
    mean, std = torch.tensor([1.0, -0.5, 0.3]), torch.tensor([0.1, 0.8, 0.5])
    task, features = torch.arange(400).repeat(24), torch.randn(9600, 2)
    theta = mean + std * torch.randn(400, 3)
    z = (theta[task, :2] * features).sum(1) + theta[task, 2]
    head = head_for(likelihood, 2)
    truth = {name: 0.7 * x for name, x in medians(head.likelihood, torch.float32).items()}
    labels = head.likelihood.observed(
        head.likelihood.sample(z[None], truth, torch.default_generator)[0]
    )
    optimiser = torch.optim.Adam(head.parameters(), lr=0.1, betas=(0.7, 0.9))
    for step in range(60):
        optimiser.param_groups[0]["lr"] = 0.1 * (1 - step / 60)
        optimiser.zero_grad()
        head.loss(features, task, labels).backward()
        optimiser.step()
    np.testing.assert_allclose(head.prior.mean, mean, atol=0.15)
    np.testing.assert_allclose(head.prior.covariance.diag().sqrt(), std, atol=0.2)
    for name in () if likelihood == "student" else truth:  # whose noise test_student.py checks
        tolerance = 0.15 if name == "size" else 0.05
        assert head.likelihood_parameters[name].item() == pytest.approx(
            truth[name].item(), tolerance
        )


def test_weights_trials_exposures_and_events_go_by_keyword():
    features, task, _ = rows()
    counts, ones = torch.randint(4, task.shape).float(), torch.ones(len(task))
    binomial, bernoulli = shaken(3, "binomial"), BayesianHead(3)
    bernoulli.load_state_dict(binomial.state_dict())
    found = binomial.condition(features, task, counts, trials=3 * ones)
    twice = features.repeat(2, 1), task.repeat(2), torch.cat([ones, 0 * ones])
    expected = bernoulli.condition(*twice, weight=torch.cat([counts, 3 - counts]))
    torch.testing.assert_close(found.mean, expected.mean, atol=2e-3, rtol=0)

    poisson = shaken(3, "poisson")
    posterior = poisson.condition(features, task, counts, exposure=5 * ones)
    five, one = (poisson.predict(posterior, features, task, exposure=x * ones).mean for x in (5, 1))
    torch.testing.assert_close(five, 5 * one)
    assert five.mean().item() == pytest.approx(counts.mean().item(), rel=0.2)

    weibull = shaken(3, "weibull")
    predictive = weibull.predict(
        weibull.condition(features, task, counts + 1, event=counts > 0), features, task
    )
    beyond_the_median = predictive.log_prob(predictive.mean, event=0 * ones).exp()
    torch.testing.assert_close(beyond_the_median, ones / 2, atol=2e-3, rtol=0)
    for head, extras, message in (
        (poisson, {"trials": ones}, "takes no trials"),
        (poisson, {"exposure": ones - 1}, r"exposure\[0\] is 0"),
        (binomial, {"trials": ones}, "from 0 to the row's trials"),
        (poisson, {"weight": ones[:2]}, "weight must be a tensor of the shape"),
    ):
        with pytest.raises(LDRError, match=message):
            head.loss(features, task, counts, **extras)
    with pytest.raises(LDRError, match="needs the number of levels"):
        BayesianHead(3, "ordinal")


RANKS = """
import os, sys, torch
from torch import distributed, nn
from ldr.nn import BayesianHead

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 3), BayesianHead(3, "gaussian")

    def forward(self, inputs, task, labels):
        return self.head.loss(self.encoder(inputs), task, labels)

torch.manual_seed(0)
model, rows = Model(), (torch.randn(40, 4), torch.arange(40) % 8, torch.randn(40))
expected = torch.autograd.grad(model(*rows), [*model.parameters()])
child = os.fork()
rank = int(child == 0)
distributed.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
wrapped = nn.parallel.DistributedDataParallel(model)
wrapped(*(x[:20 * rank] for x in rows)).backward()  # one rank has no rows
wrapped.zero_grad()
wrapped(*(x[rows[1] % 2 == rank] for x in rows)).backward()
torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))
distributed.destroy_process_group()
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
def test_two_ranks_have_the_gradient_of_one(tmp_path):
    assert "Error" not in python(
        "-c", RANKS, (tmp_path / "store").as_uri(), GLOO_SOCKET_IFNAME="lo"
    )
