"""A saved model gives the same answers on a GPU as on the CPU. `scripts/gpu_check.py` calls it."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import ldr
from ldr.data.digits import digits
from ldr.evaluation.scores import evaluate
from ldr.likelihoods import LIKELIHOODS
from ldr.nn.network import Network
from tests.outcomes import SETTINGS, simulate
from tests.support import fit, grouped, table

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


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
def test_every_likelihood(name):
    rows, _ = simulate(name, np.random.default_rng(0), tasks=12)
    data = {"likelihood": name, **SETTINGS.get(name, {})}
    model = fit(rows.query("task < 10"), 20, data, solver="torch").fitted
    assert_serves_alike(model, rows, rows.query("task >= 9").assign(x0=0.5))


@pytest.mark.parametrize(
    "settings", [{"sharing": "soft"}, {"sharing": "none"}, {"posterior": "map"}], ids=str
)
def test_every_kind_of_sharing(settings):
    model = fit(table(), 20, solver="torch", **settings).fitted
    assert_serves_alike(model, table(), table(14, seed=1))


def test_groups():
    rows, new = grouped()[0], grouped(seed=1, tasks=44, items=28)[0]
    model = fit(rows, 20, {"groups": ["item", "school"]}, solver="torch").fitted
    assert_serves_alike(model, rows, new)


def test_a_wide_table():
    rows, new = (table(numeric=True, seed=i).drop(columns="task").eval("b = x1**2") for i in (0, 1))
    model = fit(rows, 20, {"labels": ["label", "b"]}, solver="torch").fitted
    assert_serves_alike(model, rows, new)


def test_classes_of_images():
    data = digits()
    rows, new = (
        {k: x[kept][:200] for k, x in data.items()} for kept in data["digit"] < [[9], [10]]
    )
    model = fit(rows, 20, {"classes": "digit"}, hidden=16, features=12, solver="torch").fitted
    assert_serves_alike(model, rows, new, 1e-3)  # its convolutions are in float32


def test_the_work_is_done_there_and_the_model_is_saved_for_any_device(monkeypatch):
    model, seen = fit(table(), 5, solver="torch").fitted.to("cuda"), set()
    design = Network.design
    monkeypatch.setattr(
        Network, "design", lambda *given: seen.add(given[2].mask.device.type) or design(*given)
    )
    adapted = model.adapt(table(seed=1))
    expected = adapted.predict(table())
    assert seen == {"cuda"}
    adapted.save("run")
    for other in (ldr.load("run"), pickle.loads(pickle.dumps(adapted))):
        assert other.device.type == "cpu"
        pd.testing.assert_frame_equal(other.predict(table()), expected)
    inputs = torch.randn(20, model.network.inputs, device="cuda")
    assert model.predictor(inputs, torch.zeros(20, device="cuda").long()).mean.is_cuda
    assert len(model.explain(table()).features) == 3
    with pytest.raises(ldr.LDRError, match="torch sees"):
        model.to("cuda:99")
