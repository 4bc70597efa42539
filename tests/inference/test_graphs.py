"""Static shapes and replay, on the CPU: a tape of operations stands in for a CUDA graph."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ldr.data.batching import BatchStream
from ldr.inference.graphs import Graphs, static
from ldr.training.step import log_posterior
from tests.support import ragged, small_learner, step

# A tape sees nothing of what the CPU kernels do, and they are never captured.
small_learner = partial(small_learner, solver="torch")

HEADS = pytest.mark.parametrize(
    "head", [("laplace", "bernoulli"), ("variational", "bernoulli"), ("laplace", "gaussian")]
)


class Tape(TorchDispatchMode):
    """Like a graph, it repeats the operations with every Python value as it was."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.operations.append((function, args, kwargs or {}, result))
        return result

    def replay(self, outputs):
        fresh = {}
        with torch.inference_mode():
            for function, args, kwargs, result in self.operations:
                args, kwargs = tree_map_only(
                    torch.Tensor, lambda x: fresh.get(id(x), x), (args, kwargs)
                )
                again = tree_leaves(function(*args, **kwargs))
                fresh.update(zip(map(id, tree_leaves(result)), again, strict=True))
            for output in tree_leaves(outputs):
                if isinstance(output, torch.Tensor):
                    output.copy_(fresh.get(id(output), output))


def record(work):
    with Tape() as tape:
        outputs = work()
    return lambda: tape.replay(outputs), outputs


def trained(learner, state, tasks, graphs):
    stream, generator = BatchStream(tasks, 1000, 40, seed=0), torch.Generator().manual_seed(0)
    for number in range(learner.schedule.steps):
        state, diagnostics = step(learner, state, stream.batch(number), generator, graphs)
    return state, diagnostics


@HEADS
@pytest.mark.parametrize("sharing", ["hard", "soft", "none"])
def test_a_static_shape_changes_nothing(head, sharing):
    learner, state, tasks = small_learner([1, 2, 19] + [3] * 14, *head, sharing, chains=2)
    learner.prior.double()
    batch = tasks.batch(np.arange(17), weight=2.0)[0].to("cpu", torch.float64)
    assert static(batch).mask.shape == (18, 20) and len(static(batch).inputs) == 64
    batch = batch._replace(inputs=torch.cat([batch.inputs, batch.inputs[:1]]))
    assert len(static(batch).inputs) == 96
    plain, padded = (
        log_posterior(learner, state.position.double(), b) for b in (batch, static(batch))
    )
    torch.testing.assert_close(padded, plain)


def test_ragged_tasks_come_in_a_few_shapes_with_little_waste():
    stream = BatchStream(ragged(np.random.default_rng(0).integers(1, 200, 3000)), 2048, 4096, 0)
    plain = [stream.batch(i) for i in range(2 * stream.per_pass)]
    padded = list(map(static, plain))

    def shapes(batches):
        return len({(batch.mask.shape, batch.inputs.shape) for batch in batches})

    assert shapes(padded) <= 3 * len(stream.buckets) < shapes(plain) / 4
    assert sum(b.mask.numel() for b in padded) < 1.15 * sum(b.mask.numel() for b in plain)


@HEADS
def test_a_replayed_run_is_the_eager_one_through_every_phase(head, caplog):
    learner, state, tasks = small_learner([2, 5, 50], *head, chains=2)
    learner = replace(learner, schedule=replace(learner.schedule, steps=41))
    graphs = Graphs(record)
    expected = trained(learner, state, tasks, None)
    torch.testing.assert_close(
        trained(learner, state, tasks, graphs), expected, atol=1e-3, rtol=1e-3
    )
    assert len(graphs) == 3 and not caplog.records  # the gradient, Adam and the sampler


def refuse(work):
    raise RuntimeError("no capture here")


def stale(work):
    return lambda: None, work()


@pytest.mark.parametrize(("recorder", "cause"), [(refuse, "no capture"), (stale, "another result")])
def test_a_failure_is_told_once_and_costs_nothing(recorder, cause, caplog):
    problem = small_learner([2, 5, 8])
    torch.testing.assert_close(trained(*problem, Graphs(recorder)), trained(*problem, None))
    assert len(caplog.records) == 1 and cause in caplog.text and "eagerly" in caplog.text
