"""The trained model on tensors."""

import numpy as np
import pytest
import torch

from ldr.inference.kernels import cpu
from ldr.nn.predictor import Predictor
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
