"""A saved model gives the same answers on a GPU as on the CPU. `scripts/gpu_check.py` calls it.

Without a GPU a stand-in checks that no devices are mixed, which says nothing of the arithmetic.
"""

import pickle
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch

import ldr
from ldr import devices
from ldr.data.digits import digits
from ldr.evaluation.scores import evaluate
from ldr.likelihoods import LIKELIHOODS
from ldr.nn.network import Network
from tests.fake_gpu import FakeGPU
from tests.outcomes import SETTINGS, simulate
from tests.support import fit, grouped, table


@pytest.fixture
def gpu(monkeypatch):
    """A context in which there is one."""
    if torch.cuda.is_available():
        return nullcontext()
    monkeypatch.setattr(devices, "_obstacle", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    return FakeGPU()


def assert_serves_alike(model, rows, new, tolerance=1e-6):
    def same(found, expected, tolerance=tolerance):
        pd.testing.assert_frame_equal(found, expected, atol=tolerance, rtol=tolerance)

    model.save("run")
    cpu, gpu = (ldr.load("run", solver="torch", device=device) for device in ("cpu", "cuda"))
    few = rows[:1] if isinstance(rows, pd.DataFrame) else {k: x[:1] for k, x in rows.items()}
    for given in (rows, few, new):
        same(gpu.predict(given, level=0.8), cpu.predict(given, level=0.8))
    same(cpu.predict(rows, device="cuda:0"), cpu.predict(rows))
    same(gpu.predict_tasks(few), cpu.predict_tasks(few))
    same(gpu.sample(new, 7, seed=0), cpu.sample(new, 7, seed=0))
    same(*(evaluate(each, each.schema.read(rows), True).by_task for each in (gpu, cpu)))
    if not model.network.sharing.shares:
        return
    same(gpu.embed(rows), cpu.embed(rows))
    for given in (new, few):
        there, here = (cpu.adapt(given, "append", device=device) for device in ("cuda", "cpu"))
        # Heads are kept in float32, and solved only so far.
        same(there.predict(given), here.predict(given), max(tolerance, 1e-4))
        same(there.report, here.report, max(tolerance, 1e-4))
    assert there.device.type == "cpu" and gpu.adapt(new).device.type == "cuda"


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_every_likelihood(name, gpu):
    rows, _ = simulate(name, np.random.default_rng(0), tasks=6, rows=10, test_rows=4)
    data = {"likelihood": name, **SETTINGS.get(name, {})}
    model = fit(rows.query("task < 4"), 6, data, solver="torch").fitted
    with gpu:
        assert_serves_alike(model, rows, rows.query("task >= 3").assign(x0=0.5))


@pytest.mark.parametrize(
    "settings", [{"sharing": "soft"}, {"sharing": "none"}, {"posterior": "map"}], ids=str
)
def test_every_kind_of_sharing(settings, gpu):
    model = fit(table(), 6, solver="torch", **settings).fitted
    with gpu:
        assert_serves_alike(model, table(), table(14, seed=1))


def test_groups(gpu):
    rows, new = grouped()[0], grouped(seed=1, tasks=44, items=28)[0]
    model = fit(rows, 6, {"groups": ["item", "school"]}, solver="torch").fitted
    with gpu:
        assert_serves_alike(model, rows, new)


def test_a_wide_table(gpu):
    rows, new = (table(numeric=True, seed=i).drop(columns="task").eval("b = x1**2") for i in (0, 1))
    model = fit(rows, 6, {"labels": ["label", "b"]}, solver="torch").fitted
    with gpu:
        assert_serves_alike(model, rows, new)


def test_classes_of_images(gpu):
    data = digits()
    rows, new = ({k: x[kept][:60] for k, x in data.items()} for kept in data["digit"] < [[9], [10]])
    model = fit(rows, 6, {"classes": "digit"}, hidden=16, features=12, solver="torch").fitted
    with gpu:
        assert_serves_alike(model, rows, new, 1e-3)  # its convolutions are in float32


def test_the_work_is_done_there_and_the_model_is_saved_for_any_device(monkeypatch, gpu):
    model, seen = fit(table(), 5, solver="torch").fitted, set()
    design = Network.design
    monkeypatch.setattr(
        Network, "design", lambda *given: seen.add(given[2].mask.device.type) or design(*given)
    )
    with gpu:
        adapted = model.to("cuda").adapt(table(seed=1))
        expected = adapted.predict(table())
        assert seen == {"cuda"}
        adapted.save("run")
        for other in (ldr.load("run"), pickle.loads(pickle.dumps(adapted))):
            assert other.device.type == "cpu"
            pd.testing.assert_frame_equal(other.predict(table()), expected)
        inputs = torch.randn(20, model.network.inputs, device="cuda")
        assert adapted.predictor(inputs, torch.zeros(20, device="cuda").long()).mean.is_cuda
        assert len(adapted.explain(table()).features) == 3
        with pytest.raises(ldr.LDRError, match="torch sees"):
            model.to("cuda:99")


def test_a_mixture_of_devices_would_be_noticed(gpu):
    with gpu:
        here, there = torch.ones(2), torch.ones(2).to("cuda")[:2].exp()
        for mistake in (lambda: here + there, there.numpy, lambda: here[there.long() * 0]):
            with pytest.raises((AssertionError, RuntimeError, TypeError)):
                mistake()
