"""The time to predict one row and to add one, with the default model of teacher.csv."""

import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import ldr
from ldr.training import defaults, runner
from speed.timing import ROOT, Figure, in_turn, process, seconds

_REQUESTS, _ROUNDS, _MANY_TASKS = 100, 5, 1_000_000


def _train(path: str, run: str) -> None:
    """This and `_measure` use nothing that the first release lacks."""
    module, data = ldr.LDRModule(), ldr.TaskDataModule(path)
    steps = defaults.steps(data.stream, module.architecture_for(data))
    runner.fit(module, data, None, accelerator="cpu", max_steps=steps, logger=False)
    module.fitted.save(run)


def _measure(path: str, run: str) -> None:
    model = ldr.load(run)
    rows = _requests(Path(path), model)
    frames = [rows.iloc[[i]] for i in range(len(rows))]
    print(json.dumps({what: timer() for what, timer in _timers(model, frames).items()}))


def _requests(path: Path, model: ldr.FittedModel) -> pd.DataFrame:
    """Test rows, each given to a random one of the model's tasks."""
    rows = pd.read_csv(path).query("split == 'test'").drop(columns="split")
    rows, rng = rows.sample(_REQUESTS, random_state=0), np.random.default_rng(0)
    return rows.assign(task=model.tasks.index[rng.integers(len(model.tasks), size=len(rows))])


def _timers(model: ldr.FittedModel, requests: list[Any]) -> dict[str, Callable[[], float]]:
    """The mean time of a request, once the model is in memory. Each update builds on the last."""

    def predict() -> None:
        for request in requests:
            model.predict(request)

    def add(rows: list[Any], reading_the_report: bool = False) -> None:
        latest = model
        for request in rows:
            latest = latest.adapt(request)
            assert not reading_the_report or latest.report is not None

    def of_a_new_task(number: int, request: Any) -> Any:
        task = {"task": f"new {number}"}
        return request | task if isinstance(request, dict) else request.assign(**task)

    def timed(work: Callable[[], None]) -> float:
        return seconds(work) / len(requests)

    works = {
        "predicting a row": predict,
        "adding a row to a task": partial(add, requests),
        "the same, and reading its report": partial(add, requests, reading_the_report=True),
        "adding a task of one row": partial(add, [*map(of_a_new_task, range(_REQUESTS), requests)]),
    }
    for work in works.values():
        work()
    return {what: partial(timed, work) for what, work in works.items()}


def _repeated(model: ldr.FittedModel, tasks: int) -> ldr.FittedModel:
    """With its first chunk of tasks over and over. Their own heads would take 45 GB."""
    from ldr.fitted.ledger import Ledger
    from ldr.patched import PatchedArray

    heads, originals = model.heads, np.arange(tasks) % model.heads.chunk_tasks
    chunks = [heads.chunks[0]().detach] * -(-tasks // heads.chunk_tasks)
    chunks[-1] = chunks[0]()[: originals[-1] + 1].detach
    marks = PatchedArray(model.marks().take(originals))
    ledger = Ledger.of([f"t{i}" for i in range(tasks)], model.tasks.iloc[originals])
    return replace(model, ledger=ledger, heads=replace(heads, chunks=chunks), marks=lambda: marks)


def _ms(time: float) -> str:
    return f"{1e3 * time:.3g} ms"


def latency(device: str, path: Path, other: Path) -> Iterator[Figure]:
    """Data frames beside another checkout's own default model; then records, with many tasks."""
    with tempfile.TemporaryDirectory() as folder:
        runs = {ROOT: f"{folder}/ours", other.resolve(): f"{folder}/theirs"}

        def call(name: str, root: Path) -> str:
            return process(__file__, name, str(path.resolve()), runs[root], root=root)[1]

        for root in runs:
            call("train", root)
        rounds = [[json.loads(call("measure", root)) for root in runs] for _ in range(_ROUNDS)]
        for what in rounds[0][0]:
            ours, theirs = (statistics.median(x[i][what] for x in rounds) for i in range(2))
            beside, result = f"{_ms(theirs)} in the other checkout", f"{theirs / ours:.1f}x as fast"
            yield Figure(f"{what}, from a data frame", _ms(ours), beside, result)

        model = ldr.load(runs[ROOT])
        models = model, _repeated(model, _MANY_TASKS)
        few, many = (_timers(x, _requests(path, x).to_dict("records")) for x in models)
        for what in few:
            small, large = in_turn(_ROUNDS, few[what], many[what])
            beside = f"{_ms(large)} with {_MANY_TASKS:,} tasks"
            yield Figure(f"{what}, from a record", _ms(small), beside, f"{large / small:.2f}x")


if __name__ == "__main__":
    {"train": _train, "measure": _measure}[sys.argv[1]](*sys.argv[2:])
