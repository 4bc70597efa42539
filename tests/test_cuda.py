"""Runs only on a GPU, and needs neither Hydra nor any data. `scripts/gpu_check.py` calls it."""

import numpy as np
import pandas as pd
import pytest
import torch

import ldr
from ldr.data.digits import digits
from ldr.inference.dynamics import State
from ldr.inference.step import log_posterior, step
from tests.support import fit, log_loss, small_learner, table

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.mark.parametrize("lengths", [[2, 3], [2, 30]], ids=["dual", "primal"])
@pytest.mark.parametrize("sharing", ["hard", "soft", "none"])
@pytest.mark.parametrize(
    "head", [("laplace", "bernoulli"), ("variational", "bernoulli"), ("laplace", "gaussian")]
)
def test_a_step_agrees_with_the_cpu_and_does_not_synchronise(head, sharing, lengths):
    learner, state, tasks = small_learner(lengths, *head, sharing, covariance="full")
    expected = log_posterior(learner, state.position, tasks.batch(np.arange(2))[0])[:2]
    learner.prior.cuda()
    state = State(0, *(field.cuda() for field in state[1:]))
    batch, _ = tasks.to(torch.device("cuda")).batch(np.arange(2))
    actual = log_posterior(learner, state.position, batch)[:2]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3, check_device=False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(learner, step(learner, state, batch)[0], batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_model_trained_on_the_gpu_predicts_on_the_cpu(precision):
    frame, settings = table(6, 80), {"accelerator": "cuda", "devices": 1, "precision": precision}
    model = fit(frame, steps=100, using=settings).fitted
    model.save("run")
    pd.testing.assert_frame_equal(ldr.load("run").predict(frame), model.predict(frame))
    assert log_loss(model, frame) < 0.55


def test_a_backbone_trains_on_the_gpu_and_adapts_on_the_cpu():
    data, settings = digits(), {"accelerator": "cuda", "devices": 1}
    known = {name: values[data["digit"] < 9] for name, values in data.items()}
    sizes = {"hidden": 16, "features": 12}
    model = fit(known, data={"classes": "digit"}, using=settings, **sizes).fitted.adapt(data)
    assert (model.predict(data)["task"].astype(int) == data["digit"]).mean() > 0.8
