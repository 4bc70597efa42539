"""What a training step costs, through Lightning's Trainer and with its batch's assembly."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import nn

from ldr import LDRModule, TaskDataModule
from ldr.data.teacher import Teacher
from ldr.inference.heads import POSTERIORS, HeadInference
from ldr.inference.regression import pose
from ldr.likelihoods.bernoulli import Bernoulli
from ldr.training import defaults, runner
from speed.timing import Figure, in_turn, now, seconds, tasks

TASKS, ROWS, INPUTS = 256, 32, 64
BAXTER = {"hidden": 128, "features": 16, "direct_inputs": 0}
_SIZES = INPUTS, BAXTER["hidden"], BAXTER["features"]
_WARM_UP, _TIMED, _ROUNDS = 40, 100, 5


class _Done(Exception):
    """Ends a fit before its final pass."""


class _Stopwatch(Callback):
    """The schedule is such that only the sampler's steps are timed."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == _WARM_UP:
            self.started = now()
        if trainer.global_step == _WARM_UP + _TIMED:
            self.seconds = (now() - self.started) / _TIMED
            raise _Done


def step_seconds(
    data: TaskDataModule, device: str, precision: str = "32-true", **model: Any
) -> float:
    watch, steps = _Stopwatch(), 2 * (_WARM_UP + _TIMED)
    settings = {"accelerator": device, "precision": precision, "logger": False}
    try:
        runner.fit(LDRModule(**model), data, None, max_steps=steps, callbacks=[watch], **settings)
    except _Done:
        return watch.seconds
    raise AssertionError("the stopwatch did not stop the fit")


def bare_seconds(
    device: str, rows: int = TASKS * ROWS, sizes: tuple[int, int, int] = _SIZES
) -> float:
    """The network alone, on one batch that is already in place."""
    width, hidden, features = sizes
    layers = nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, features), nn.Tanh()
    network = nn.Sequential(*layers).to(device)
    optimiser = torch.optim.Adam(network.parameters(), 1e-4)
    inputs = torch.randn(rows, width, device=device)

    def step() -> None:
        optimiser.zero_grad()
        network(inputs).square().mean().backward()
        optimiser.step()

    seconds(step, _WARM_UP)
    return seconds(step, _TIMED)


def _ms(time: float) -> str:
    return f"{1e3 * time:.3g} ms"


def overhead(device: str) -> Iterator[Figure]:
    data = TaskDataModule(tasks([ROWS] * 16 * TASKS, INPUTS), batch_rows=TASKS * ROWS)
    models = {
        "a Laplace step": BAXTER | {"posterior": "laplace"},
        "a variational step": BAXTER,
        "a variational step, solver=torch": BAXTER | {"solver": "torch"},
        "a variational step with 48 direct inputs": BAXTER | {"direct_inputs": 48},
    }
    timers = [partial(step_seconds, data, device, **model) for model in models.values()]
    bare, *ours = in_turn(_ROUNDS, partial(bare_seconds, device), *timers)
    for what, time in zip(models, ours, strict=True):
        yield Figure(what, _ms(time), f"{_ms(bare)}, the bare network", f"{time / bare:.2f}x")


def kernel(device: str) -> Iterator[Figure]:
    """The head solver alone: three steps on heads of 17 weights."""
    heads = TASKS * (1 if device == "cpu" else 256)
    design = torch.randn(1, heads, ROWS, 17, device=device) / 4
    labels = torch.rand(heads, ROWS, device=device).round()
    for name, reference in ((name, POSTERIORS[name]) for name in ("laplace", "variational")):
        inference = HeadInference(Bernoulli(), name)
        problem, _ = pose(
            inference.likelihood, 0 * labels[None], design, labels, torch.ones_like(labels), {}
        )
        works = [
            partial(each, problem, 3) for each in (inference.solver_on(design.device), reference)
        ]
        ours, theirs = in_turn(_ROUNDS, *(partial(seconds, work, 5) for work in works))
        beside, result = f"{_ms(theirs)} in torch", f"{theirs / ours:.1f}x as fast"
        yield Figure(f"solving {heads:,} {name} heads", _ms(ours), beside, result)


def default_fit(device: str) -> Iterator[Figure]:
    """The demo's table, with every setting left to the data and the device."""
    data = TaskDataModule(Teacher().sample(0)[0].query("split == 'train'"))
    shape = LDRModule().architecture_for(data)
    data.size_batches(device, shape)
    steps, rows = defaults.steps(data.stream, shape, 1, device), len(data.stream.batch(0).inputs)

    def fit() -> None:
        runner.fit(LDRModule(), data, None, accelerator=device, max_steps=steps, logger=False)

    bare, step, whole = in_turn(
        3,
        partial(bare_seconds, device, rows, (shape.inputs, shape.hidden, shape.features)),
        partial(step_seconds, data, device),
        partial(seconds, fit),
    )
    beside = f"{_ms(bare)}, the bare network"
    yield Figure(f"a default step on {rows:,} rows", _ms(step), beside, f"{step / bare:.2f}x")
    beside, result = f"{steps * bare:.3g} s, the bare network", f"{whole / (steps * bare):.2f}x"
    yield Figure(f"a default fit of {steps:,} steps", f"{whole:.3g} s", beside, result)


def long_tasks(device: str) -> Iterator[Figure]:
    """The network's size is fixed, because the default would grow with the rows."""
    tables = (TaskDataModule(tasks([rows] * 4, 16), batch_rows=8192) for rows in (10**6, 10**4))
    timers = [partial(step_seconds, data, device, hidden=32, features=8) for data in tables]
    long, short = in_turn(3, *timers)
    what, beside = "a step on 4 tasks of a million rows", f"{_ms(short)} with 10,000 rows"
    yield Figure(what, _ms(long), beside, f"{long / short:.2f}x")


def capture(device: str) -> Iterator[Figure]:
    data = TaskDataModule(Teacher().sample(0)[0].query("split == 'train'"))
    timers = [partial(step_seconds, data, device, cuda_graphs=on) for on in (True, False)]
    captured, eager = in_turn(3, *timers)
    what, beside = "a captured step of the default model", f"{_ms(eager)} eagerly"
    yield Figure(what, _ms(captured), beside, f"{eager / captured:.1f}x faster")


def throughput(device: str) -> Iterator[Figure]:
    rows = 1 << 21
    data = TaskDataModule(tasks([ROWS] * (2 * rows // ROWS), INPUTS), batch_rows=rows)
    bare = f"{_ms(bare_seconds(device, rows))}, the bare network"
    for posterior, precision in product(("laplace", "variational"), ("32-true", "bf16-mixed")):
        time = step_seconds(data, device, precision, posterior=posterior, **BAXTER)
        what, rate = f"a {posterior} step on {rows:,} rows, {precision}", rows / time / 1e6
        yield Figure(what, _ms(time), bare, f"{rate:.0f} million rows a second")
