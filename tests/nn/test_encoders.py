"""Any module as the LDR."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import ldr
from ldr.inference.dynamics import Schedule
from ldr.inference.heads import HeadInference
from ldr.likelihoods.bernoulli import Bernoulli
from ldr.nn.encoders import ModuleEncoder
from ldr.nn.encoders.built_in import ConvNet
from ldr.nn.network import Network
from ldr.nn.prior import ModelPrior
from ldr.training.step import Learner, log_posterior
from tests.support import fit, log_loss, ragged, table

FRAME = table()
FREE = {"hidden": None, "features": None}


def network(width=8):
    layers = nn.Linear(5, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(width, 3))


@pytest.fixture(scope="module")
def model():
    return fit(FRAME, backbone=network(), direct_inputs=0, **FREE).fitted


def test_each_draw_is_the_module_under_that_draws_weights():
    module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    backbone, x = ModuleEncoder(module, (3,)), torch.randn(5, 3)
    prior = ModelPrior(Network(backbone, 0, HeadInference(Bernoulli())), (0, 1, 2), 1)
    weights = prior.weights(torch.stack([torch.zeros(prior.size), torch.randn(prior.size)]))
    features = backbone(weights, x)
    torch.testing.assert_close(features[0], module(x))
    module.load_state_dict({k: weights[f"ldr.module.{k}"][1] for k in module.state_dict()})
    torch.testing.assert_close(features[1], module(x))


def test_the_gradient_matches_finite_differences():
    backbone = ModuleEncoder(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), (3,)).double()
    inference = HeadInference(Bernoulli(), "laplace", 12)
    prior = ModelPrior(Network(backbone, 0, inference), (0, 1, 2), 2).double()
    learner = Learner(prior, Schedule(1, True, 0.1))
    batch = ragged([6, 4]).batch(np.arange(2))[0].to("cpu", torch.float64)
    position, direction = 0.5 * torch.randn(2, 1, prior.size).double()
    up, down = (log_posterior(learner, position + h * direction, batch)[0] for h in (1e-5, -1e-5))
    slope = (log_posterior(learner, position, batch)[1] * direction).sum()
    assert (up - down).item() / 2e-5 == pytest.approx(slope.item(), rel=1e-5)


def test_it_learns_and_a_row_gets_one_answer_in_any_batch(model):
    assert log_loss(model, FRAME) < 0.6
    alone = [model.predict(FRAME.iloc[[i]])["prediction"].item() for i in (0, 100)]
    np.testing.assert_allclose(alone, model.predict(FRAME)["prediction"][[0, 100]], atol=1e-6)


def test_batch_norm_has_the_statistics_of_each_draw(model):
    train = FRAME[FRAME["split"] == "train"]
    x, w = model.schema.inputs(model.schema.read(train)), model.weights
    below = x @ w["ldr.module.0.weight"].mT + w["ldr.module.0.bias"].unsqueeze(1)
    torch.testing.assert_close(w["ldr.module.1.running_mean"], below.mean(1), atol=1e-4, rtol=0)
    torch.testing.assert_close(w["ldr.module.1.running_var"], below.var(1), atol=1e-4, rtol=1e-4)


def test_loading_needs_the_users_module_and_ignores_its_weights(model):
    model.save("run")
    assert ldr.load("run", backbone=network()).predict(FRAME).equals(model.predict(FRAME))
    with pytest.raises(ldr.LDRError, match=r"custom module, 'Sequential'.*backbone=module"):
        ldr.load("run")
    with pytest.raises(ldr.LDRError, match=r"'0.bias' is \[9\], and the saved one is \[8\]"):
        ldr.load("run", backbone=network(9))


def test_the_users_module_and_generator_are_untouched_and_frozen_parts_stay():
    module = network()
    module[0].requires_grad_(False)
    module[1].eval()
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    one = fit(FRAME, steps=6, backbone=module, **FREE).fitted
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert not any(".0." in name or "running" in name for name in one.weights)
    one.save("run")
    other = network()
    assert one.predict(FRAME).equals(
        fit(FRAME, steps=6, backbone=module, **FREE).fitted.predict(FRAME)
    )
    assert one.predict(FRAME).equals(ldr.load("run", backbone=other).predict(FRAME))


class Returns(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"backbone": Returns(lambda x: x[..., None])},
            r"\[3, 5\] into the shape \[3, 5, 1\].*Flatten",
        ),
        ({"backbone": Returns(lambda x: x.sum(1))}, r"shape \[rows, features\]"),
        ({"backbone": Returns(lambda x: x.T)}, r"shape \[rows, features\]"),
        ({"backbone": Returns(lambda x: (x, x))}, "into a tuple"),
        ({"backbone": nn.Linear(4, 2)}, r"Linear fails on 3 rows of inputs, of shape \[3, 5\]"),
        ({"backbone": nn.Linear(5, 2), "features": 3}, "features is 3, but .* returns 2"),
        ({"backbone": nn.Linear(5, 2), "sharing": "soft"}, "needs the tanh network"),
        ({"backbone": "conv"}, "needs one array of images"),
        ({"backbone": "os.system"}, "tanh, conv, mlp or an nn.Module"),
    ],
)
def test_a_wrong_backbone_is_explained(settings, message):
    with pytest.raises(ldr.LDRError, match=message):
        ldr.LDRModule(**settings).architecture_for(ldr.TaskDataModule(FRAME))


@pytest.mark.parametrize("shape", [(8, 8), (1, 30), (3, 9, 17), (2, 2)])
def test_the_conv_net_takes_any_image(shape):
    features = ConvNet(shape, 4, 6)(torch.randn(5, *shape))
    torch.testing.assert_close(features.square().mean(1), torch.ones(5), atol=1e-2, rtol=0)


def test_the_conv_net_reads_channels_first_or_last():
    first, last = ConvNet((3, 8, 6), 4, 6), ConvNet((8, 6, 3), 4, 6)
    last.load_state_dict(first.state_dict())
    images = torch.randn(5, 3, 8, 6)
    torch.testing.assert_close(first(images), last(images.movedim(1, -1)))
