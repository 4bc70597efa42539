"""The trained model on tensors."""

import numpy as np
import pytest
import torch

from ldr.inference.kernels import cpu
from ldr.likelihoods import LIKELIHOODS
from ldr.nn.predictor import Predictor
from tests.export.support import example
from tests.support import fitted, table


@pytest.mark.parametrize("numeric", [False, True])
@pytest.mark.parametrize("sharing", ["hard", "soft", "none"])
def test_it_gives_the_answers_of_the_data_frames(numeric, sharing):
    model, frame = fitted(numeric, sharing), table(tasks=14, numeric=numeric).sample(frac=1)
    inputs = model.schema.inputs(model.schema.read(frame))
    found = model.predictor(inputs, torch.tensor(model.tasks.index.get_indexer(frame["task"])))
    expected = model.predict(frame)[["prediction", "std", "lower", "upper"]]
    np.testing.assert_allclose(torch.stack([found.mean, found.std, *found.interval()], 1), expected)


def test_its_weights_are_prepared_once(monkeypatch):
    model, arranged, arrange = fitted(), [], cpu.fused.arrange
    monkeypatch.setattr(cpu.fused, "arrange", lambda *x: arranged.append(x) or arrange(*x))
    predictor = Predictor(model.network, model.weights, model.heads)
    rows = torch.randn(5000, model.network.inputs), torch.arange(5000) % 12
    assert torch.equal(predictor(*rows).mean, predictor(*rows).mean)
    assert len(arranged) == 1 and model.predictor is model.predictor


def assert_exports(model, rows):
    """Recorded on other rows and tasks, saved and loaded, it gives the eager answers."""
    query = model.schema.query(model.schema.read(rows), model.ledger.ids)
    task = torch.tensor(model.tasks.index.get_indexer(rows["task"]))
    assert (task < 0).any()

    def arguments(some):
        return query.inputs[some], task[some], {name: x[some] for name, x in query.extras.items()}

    by_row = {0: torch.export.Dim("rows")}
    shapes = by_row, by_row, dict.fromkeys(query.extras, by_row)
    program = torch.export.export(model.predictor, arguments([0, 0, 0]), dynamic_shapes=shapes)
    torch.export.save(program, "predictor.pt2")
    loaded = torch.export.load("predictor.pt2").module()
    for some in (slice(None), slice(1, 2)):
        found, expected = (
            [x.mean, x.std, *x.interval(), x.probabilities]
            for x in (loaded(*arguments(some)), model.predictor(*arguments(some)))
        )
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        x if x in ("student", "categorical") else pytest.param(x, marks=pytest.mark.slow)
        for x in LIKELIHOODS
    ],
)
def test_it_passes_torch_export(name):
    assert_exports(*example(name))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"sharing": "soft"}, {"backbone": "mlp"}], ids=str)
def test_other_networks_pass_torch_export(settings):
    assert_exports(*example("bernoulli", **settings))
