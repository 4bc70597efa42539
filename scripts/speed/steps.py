"""What a training step costs, through Lightning's Trainer and with its batch's assembly."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import nn

from ldr import LDRModule, TaskDataModule
from ldr.data.teacher import Teacher
from ldr.training import runner
from speed.timing import Figure, in_turn, now, seconds, tasks

TASKS, ROWS, INPUTS = 256, 32, 64
BAXTER = {"hidden": 128, "features": 16, "direct_inputs": 0}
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


def bare_seconds(device: str) -> float:
    """The network alone, on one batch that is already in place."""
    hidden, features = BAXTER["hidden"], BAXTER["features"]
    layers = nn.Linear(INPUTS, hidden), nn.Tanh(), nn.Linear(hidden, features), nn.Tanh()
    network = nn.Sequential(*layers).to(device)
    optimiser = torch.optim.Adam(network.parameters(), 1e-4)
    inputs = torch.randn(TASKS * ROWS, INPUTS, device=device)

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
    targets = {"laplace": "1.6x", "variational": "2.2x"}
    timers = [partial(step_seconds, data, device, posterior=name, **BAXTER) for name in targets]
    bare, *ours = in_turn(_ROUNDS, partial(bare_seconds, device), *timers)
    for (name, target), time in zip(targets.items(), ours, strict=True):
        beside = f"{_ms(bare)}, the bare network"
        yield Figure(
            f"a {name} step", _ms(time), beside, f"{time / bare:.2f}x", f"at most {target}"
        )


def long_tasks(device: str) -> Iterator[Figure]:
    """The network's size is fixed, because the default would grow with the rows."""
    tables = (TaskDataModule(tasks([rows] * 4, 16), batch_rows=8192) for rows in (10**6, 10**4))
    timers = [partial(step_seconds, data, device, hidden=32, features=8) for data in tables]
    long, short = in_turn(3, *timers)
    what, beside = "a step on 4 tasks of a million rows", f"{_ms(short)} with 10,000 rows"
    yield Figure(what, _ms(long), beside, f"{long / short:.2f}x", "at most 2x")


def capture(device: str) -> Iterator[Figure]:
    data = TaskDataModule(Teacher().sample(0)[0].query("split == 'train'"))
    timers = [partial(step_seconds, data, device, cuda_graphs=on) for on in (True, False)]
    captured, eager = in_turn(3, *timers)
    what, beside = "a captured step of the default model", f"{_ms(eager)} eagerly"
    yield Figure(what, _ms(captured), beside, f"{eager / captured:.1f}x faster", "3x")


def throughput(device: str) -> Iterator[Figure]:
    rows = 1 << 21
    data = TaskDataModule(tasks([ROWS] * (2 * rows // ROWS), INPUTS), batch_rows=rows)
    for precision in ("32-true", "bf16-mixed"):
        time = step_seconds(data, device, precision, posterior="laplace", **BAXTER)
        what, rate = f"a laplace step on {rows:,} rows, {precision}", rows / time / 1e6
        yield Figure(what, _ms(time), "", f"{rate:.0f} million rows a second", "200 million")
