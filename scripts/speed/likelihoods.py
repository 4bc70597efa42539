"""A default fit under each likelihood, on the same inputs."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.special import softmax

from ldr import LDRModule, TaskDataModule
from ldr.training import defaults, runner
from speed.timing import Figure, in_turn, seconds, table

_ROUNDS, _CLASSES = 3, 4


def _data() -> dict[str, TaskDataModule]:
    rng, rows = np.random.default_rng(0), table([32] * 300, inputs=10)
    z, count = (rows["x0"] / 2 + rows["label"]).to_numpy(), len(rows)
    counts, times = rng.poisson(np.exp(z)), np.exp(z) * rng.weibull(2, count)
    chances = softmax(np.outer(z, np.arange(_CLASSES) - 1.5), axis=1)
    event = {"event": rng.random(count) < 0.7}
    labels = {
        "bernoulli": (rows["label"], {}),
        "gaussian": (rng.normal(z), {}),
        "student": (rng.normal(z), {}),
        "binomial": (counts.clip(max=20), {"trials": 20}),
        "poisson": (counts, {"exposure": 1}),
        "negative_binomial": (counts, {"exposure": 1}),
        "ordinal": (np.digitize(rng.logistic(z), [-1, 0, 1, 2]), {}),
        "categorical": (rng.multinomial(1, chances).argmax(1), {}),
        "lognormal": (times, event),
        "weibull": (times, event),
    }
    return {
        name: TaskDataModule(
            rows.assign(label=label, **more), likelihood=name, **{x: x for x in more}
        )
        for name, (label, more) in labels.items()
    }


def likelihoods(device: str) -> Iterator[Figure]:
    """`student` stands beside `gaussian`, and the others beside `bernoulli`."""

    def fit(data: TaskDataModule, steps: int | None = None) -> float:
        module = LDRModule()
        steps = steps or defaults.steps(data.stream, module.architecture_for(data), 1, device)
        settings = {"accelerator": device, "max_steps": steps, "logger": False}
        return seconds(lambda: runner.fit(module, data, None, **settings))

    tables = _data()
    for data in tables.values():
        fit(data, 2)  # so that compiling is not timed
    times = in_turn(_ROUNDS, *(partial(fit, data) for data in tables.values()))
    by_name = dict(zip(tables, times, strict=True))
    for name, time in by_name.items():
        other = "gaussian" if name == "student" else "bernoulli"
        what = f"a default fit, {name}" + f" of {_CLASSES} classes" * (name == "categorical")
        yield Figure(what, f"{time:.1f} s", other, f"{time / by_name[other]:.2f}x")
