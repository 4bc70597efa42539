"""Predicting and adapting with `device=`, beside the CPU."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from ldr import LDRModule, TaskDataModule
from ldr.data.teacher import Teacher
from ldr.training import runner
from speed.timing import Figure, in_turn, seconds


def serving(device: str) -> Iterator[Figure]:
    """The demo's default model, briefly trained."""
    rows, module = Teacher().sample(0)[0], LDRModule()
    runner.fit(module, TaskDataModule(rows), None, accelerator=device, max_steps=200, logger=False)
    model, many = module.fitted, pd.concat([rows] * 8)
    works = {
        "predicting one row": partial(model.predict, rows[:1]),
        f"predicting {len(many):,} rows": partial(model.predict, many),
        f"refitting {len(model.tasks):,} tasks": partial(model.adapt, rows, "replace"),
    }
    for what, work in works.items():
        timers = [partial(seconds, partial(work, device=each)) for each in (device, "cpu")]
        in_turn(1, *timers)  # which loads the kernels
        there, here = in_turn(3, *timers)
        beside = f"{1e3 * here:,.1f} ms on the CPU"
        yield Figure(what, f"{1e3 * there:,.1f} ms", beside, f"{here / there:.1f}x as fast")
