"""Runs only on a GPU, and needs neither Hydra nor any data. `scripts/gpu_check.py` calls it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._pytree import tree_map_only

import ldr
from ldr.data.batching import BatchStream
from ldr.data.digits import digits
from ldr.inference.dynamics import Schedule, State
from ldr.inference.graphs import CudaRecorder, Graphs
from ldr.inference.heads import POSTERIORS, HeadInference
from ldr.inference.kernels import USED
from ldr.inference.kernels.cuda import solver
from ldr.likelihoods import LIKELIHOODS, likelihood_class
from ldr.nn.network import Network
from ldr.training.step import log_posterior
from tests.inference.kernels.problems import DEGENERATE, ONE_HEAD, assert_same, posed, regression
from tests.outcomes import SETTINGS, simulate
from tests.support import (
    fit,
    grouped,
    head_for,
    log_loss,
    on_torch,
    simulated,
    small_learner,
    step,
    table,
    trainer,
)

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

HEADS = pytest.mark.parametrize(
    "head", [("laplace", "bernoulli"), ("variational", "bernoulli"), ("laplace", "gaussian")]
)
ONE_GPU = {"accelerator": "cuda", "devices": 1}


@pytest.mark.parametrize("lengths", [[2, 3], [2, 30]], ids=["dual", "primal"])
@pytest.mark.parametrize("sharing", ["hard", "soft", "none"])
@HEADS
def test_a_step_agrees_with_the_cpu_and_does_not_synchronise(head, sharing, lengths):
    learner, state, tasks = small_learner(lengths, *head, sharing, covariance="full")
    reference = replace(learner, prior=on_torch(learner.prior))
    expected = log_posterior(reference, state.position, tasks.batch(np.arange(2))[0])[:2]
    learner.prior.cuda()
    state = State(0, *(field.cuda() for field in state[1:]))
    tasks = tasks.to(torch.device("cuda"))
    batch, _ = tasks.batch(np.arange(2))
    actual = log_posterior(learner, state.position, batch)[:2]
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.01, check_device=False)  # TF32
    step(learner, state, batch)  # which fills the caches
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2):
            state, _ = step(learner, state, tasks.batch(np.arange(2))[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("likelihood", ["bernoulli", "categorical"])
def test_effects_agree_with_the_cpu_and_do_not_synchronise(likelihood):
    learner, state, tasks = small_learner([2, 30], likelihood=likelihood, effects=True)
    expected = log_posterior(learner, state.position, tasks.batch(np.arange(2))[0])[:2]
    learner.prior.cuda()
    position, (batch, _) = state.position.cuda(), tasks.to(torch.device("cuda")).batch(np.arange(2))
    log_posterior(learner, position, batch)  # which fills the caches
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = log_posterior(learner, position, batch)[:2]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.01, check_device=False)


@pytest.mark.parametrize("hyperposterior", ["sampled", "point"])
def test_groups_are_learned_in_graphs(hyperposterior, caplog):
    frame, truth = grouped()
    data = {"groups": ["item", "school"]}
    model = fit(frame, 400, data, ONE_GPU, hyperposterior=hyperposterior).fitted
    found = model.group_effects.loc["item", "effect"]
    assert np.corrcoef(found, truth["item"][found.index.astype(int)])[0, 1] > 0.9
    assert "eagerly" not in caplog.text


def by_kernel(posterior, problem):
    there = tree_map_only(torch.Tensor, torch.Tensor.cuda, problem)
    found = solver.solve(solver.variant(posterior, there), there, 3)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, found)


@HEADS
@pytest.mark.parametrize(
    "shape", [(300, 32, 17), (40, 5, 29), (7, 60, 30), (3, 1, 1), (9, 500, 20), (20, 70, 52)]
)
def test_the_kernel_equals_the_reference(head, shape):
    posterior, likelihood = head
    for case in ("", *DEGENERATE):
        problem = regression(likelihood, *shape, case)
        assert_same(by_kernel(posterior, problem), POSTERIORS[posterior](problem, 3), problem, 1e-3)


@pytest.mark.parametrize("posterior", ["laplace", "variational"])
@pytest.mark.parametrize("name", ONE_HEAD)
def test_the_kernel_solves_every_likelihood_with_one_head(name, posterior):
    problem = posed(likelihood_class(name)(), 300, 70, 9)
    found = by_kernel(posterior, problem)
    expected = HeadInference(problem.likelihood, posterior).reference(problem, 3)
    assert_same(found, expected, problem, 1e-6)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_default_model_runs_in_graphs_and_learns_as_with_torch(name, caplog):
    (frame, _), scores = simulate(name, np.random.default_rng(0), tasks=400, rows=24), {}
    for choice in ("torch", "auto"):
        USED.clear()
        module = ldr.LDRModule(solver=choice)
        fitter = trainer(300, **ONE_GPU)
        data = ldr.TaskDataModule(frame, likelihood=name, **SETTINGS.get(name, {}))
        fitter.fit(module, data)
        scores[choice] = fitter.test(module, data, verbose=False)[0]["test/log_loss"]
    assert ("the Triton kernel" in USED) == (name in ONE_HEAD) and data.stream.per_pass == 1
    assert ("torch" in USED) == (name not in ONE_HEAD)
    assert "eagerly" not in caplog.text and "takes over" not in caplog.text
    assert scores["auto"] == pytest.approx(scores["torch"], abs=0.01)


def test_a_run_resumed_at_its_last_step_solves_its_heads_on_the_gpu(monkeypatch):
    frame, devices, solve = table(), set(), Network.fit
    module = fit(frame, steps=5, using=ONE_GPU)
    module.checkpoints_hold_model = False
    module.trainer.save_checkpoint("last.ckpt")
    monkeypatch.setattr(
        Network, "fit", lambda *given: devices.add(given[2].mask.device.type) or solve(*given)
    )
    again = ldr.LDRModule.load_from_checkpoint("last.ckpt")
    trainer(5, **ONE_GPU).fit(again, ldr.TaskDataModule(frame), ckpt_path="last.ckpt")
    assert devices == {"cuda"}


def run(learner, state, tasks, graphs):
    learner = replace(learner, prior=learner.prior.cuda(), schedule=Schedule(40, True, 0.05))
    state = State(0, *(field.cuda() for field in state[1:]))
    stream = BatchStream(tasks.to(torch.device("cuda")), 1000, 40, seed=0)
    generator = torch.Generator("cuda").manual_seed(0)
    for number in range(12):
        state, _ = step(learner, state, stream.batch(number), generator, graphs)
    return state.position


@HEADS
@pytest.mark.parametrize("sharing", ["hard", "soft", "none"])
def test_a_captured_run_is_the_eager_one(head, sharing):
    problem, graphs = small_learner([2, 5, 50], *head, sharing), Graphs(CudaRecorder())
    torch.testing.assert_close(run(*problem, graphs), run(*problem, None), atol=0.02, rtol=0)
    assert len(graphs) == 3 and not graphs.failed


@pytest.mark.parametrize("always", [True, False], ids=["in rehearsal", "in capture"])
def test_work_that_waits_for_the_host_runs_eagerly_and_leaves_the_gpu_usable(always, caplog):
    def waits(x):
        return x * (
            x.sum().item() if always or torch.cuda.is_current_stream_capturing() else x.sum()
        )

    graphs = Graphs(CudaRecorder())
    found = [graphs(waits, torch.full((2,), i, device="cuda")).sum().item() for i in range(5)]
    assert found == [4 * i * i for i in range(5)] and caplog.text.count("eagerly") == 1
    assert torch.randn(2, device="cuda").isfinite().all()


def test_rows_that_are_streamed_give_the_model_of_rows_on_the_device(monkeypatch):
    frame, settings = table(6, 80), {"hyperposterior": "point", "using": ONE_GPU}
    expected = fit(frame, **settings).fitted.predict(frame)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    pd.testing.assert_frame_equal(fit(frame, **settings).fitted.predict(frame), expected, atol=0.01)


def test_a_full_gpu_names_the_setting_to_lower(monkeypatch):
    monkeypatch.setattr(Network, "evidence", lambda *_: torch.empty(2**40, device="cuda"))
    with pytest.raises(ldr.LDRError, match=r"data\.batch_rows"):
        fit(table(), steps=1, using=ONE_GPU)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_model_trained_on_the_gpu_predicts_on_the_cpu(precision, caplog):
    frame = table(6, 80)
    model = fit(frame, steps=100, using=ONE_GPU | {"precision": precision}).fitted
    assert "eagerly" not in caplog.text
    model.save("run")
    pd.testing.assert_frame_equal(ldr.load("run").predict(frame), model.predict(frame))
    assert log_loss(model, frame) < 0.55


def test_a_backbone_trains_on_the_gpu_and_adapts_on_the_cpu():
    data = digits()
    known = {name: values[data["digit"] < 9] for name, values in data.items()}
    sizes = {"hidden": 16, "features": 12}
    model = fit(known, data={"classes": "digit"}, using=ONE_GPU, **sizes).fitted.adapt(data)
    assert (model.predict(data)["task"].astype(int) == data["digit"]).mean() > 0.8


@pytest.mark.parametrize("clipping", [None, 10.0])
@pytest.mark.parametrize("kind", ["tanh", "tuned", "frozen"])
def test_a_point_estimate_on_the_gpu_is_that_of_the_cpu(kind, clipping):
    frame, layer = table(6, 80), torch.nn.Linear(5, 2).requires_grad_(kind == "tuned")
    settings = {"hyperposterior": "point", "backbone": None if kind == "tanh" else layer}
    on_cpu, on_gpu = (
        fit(frame, 30, {"batch_rows": 2048}, device | {"gradient_clip_val": clipping}, **settings)
        for device in ({}, ONE_GPU)
    )
    assert log_loss(on_gpu.fitted, frame) == pytest.approx(log_loss(on_cpu.fitted, frame), abs=0.01)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_the_head_as_a_layer_agrees_with_the_cpu_under_autocast(likelihood):
    head, task = head_for(likelihood, 8), torch.arange(300) % 20
    labels = head.likelihood.observed(simulated(head.likelihood, torch.zeros(300)))

    def results(features):
        loss = head.loss(features.requires_grad_(), task, labels)
        predictive = head.predict(head.condition(features, task, labels), features, task)
        gradients = torch.autograd.grad(loss, [features, *head.parameters()])
        return loss, gradients, predictive.mean, predictive.log_prob(labels)

    features = torch.randn(300, 8)
    expected = results(features.clone())
    head.cuda()
    with torch.autocast("cuda", torch.bfloat16):
        found = results(features.cuda())
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3, check_device=False)
