import numpy as np
import pytest
import torch

from ldr.nn.encoders.tanh import activations
from ldr.nn.prior import ModelPrior
from ldr.nn.sharing import deviation_jacobian
from tests.support import network, ragged


def weights_of(model, tasks=2):
    prior = ModelPrior(model, tuple(range(model.encoder.inputs)), tasks)
    return prior.weights(torch.randn(1, prior.size))


def by_hand(weights, x, *copy):
    w1, b1, w2, b2 = (
        weights[f"ldr.{n}"][0, *copy] for n in ("weight1", "bias1", "weight2", "bias2")
    )
    return torch.tanh(w2.T @ torch.tanh(w1.T @ x + b1) + b2)


@pytest.mark.parametrize("direct", [0, 2])
@pytest.mark.parametrize("sharing", ["hard", "none"])
def test_heads_see_the_papers_network_the_direct_inputs_and_one(direct, sharing):
    model = network(3, 5, 2, direct, sharing=sharing)
    weights, (batch, _) = weights_of(model), ragged([2, 4]).batch(np.array([1, 0]))
    x = batch.inputs[batch.index[0, 3]]
    features = by_hand(weights, x, *([1] if sharing == "none" else []))
    expected = torch.cat([features, x[:direct], torch.ones(1)])
    torch.testing.assert_close(
        model.sharing.head_inputs(model, weights, batch, False)[0, 0, 3], expected
    )


def test_the_deviations_columns_are_the_jacobian_along_orthonormal_directions():
    model = network(3, 5, 2, sharing="soft")
    weights, (batch, _) = weights_of(model), ragged([4]).batch(np.array([0]))
    head = torch.randn(2)
    first = weights["ldr.weight2"][0] @ head

    def logits(v):
        one, two = torch.outer(v[:4], first / first.norm()), torch.outer(v[4:], head / head.norm())
        moves = {"weight1": one[:-1], "bias1": one[-1], "weight2": two[:-1], "bias2": two[-1]}
        moved = {f"ldr.{name}": weights[f"ldr.{name}"] + move for name, move in moves.items()}
        return activations(moved, batch.inputs).features[0] @ head

    expected = torch.autograd.functional.jacobian(logits, torch.zeros(4 + 6))
    actual = deviation_jacobian(weights, batch, head[None, None])
    torch.testing.assert_close(actual[0, 0], expected)
