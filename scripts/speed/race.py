"""The time to a given test loss, beside the same network and hierarchical heads in Pyro."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoGuideList, AutoNormal, init_to_value

from ldr import LDRModule, TaskDataModule
from ldr.training import runner
from speed.timing import Figure, now, seconds

_TARGET = 0.465
_HIDDEN, _FEATURES = 32, 8
_LENGTHS = (100, 140, 200, 280, 400, 560, 800, 1300)
_CHECK_EVERY, _SCHEDULES = 50, (1000, 4000)
_RATES = (0.02, 0.05, 0.1)


def _ldr_seconds(table: pd.DataFrame, device: str, seed: int) -> float:
    """The whole `fit` of the shortest run that gets there, since a schedule needs its length."""
    data, test = TaskDataModule(table, seed=seed), table[table["split"] == "test"]
    sizes = {"hidden": _HIDDEN, "features": _FEATURES, "direct_inputs": 0}
    for steps in _LENGTHS:
        module, started = LDRModule(seed=seed, **sizes), now()
        settings = {"accelerator": device, "logger": False, "limit_val_batches": 0}
        runner.fit(module, data, None, max_steps=steps, **settings)
        elapsed, p = now() - started, module.fitted.predict(test)["prediction"]
        if -np.log(np.where(test["label"] == 1, p, 1 - p)).mean() <= _TARGET:
            return elapsed
    return math.inf


def _logits(x: torch.Tensor) -> torch.Tensor:
    def normal(name: str, scale: float, *shape: int) -> torch.Tensor:
        return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))

    for layer, width in enumerate((_HIDDEN, _FEATURES)):
        weight = normal(f"ldr.weight{layer}", x.shape[-1] ** -0.5, x.shape[-1], width)
        x = torch.tanh(x @ weight + normal(f"ldr.bias{layer}", 0.5, width))
    mean, scale = normal("mean", 0.3, _FEATURES + 1), normal("scale", 1.0, _FEATURES + 1).exp()
    heads = mean + scale * normal("heads", 1.0, len(x), _FEATURES + 1)
    return (x @ heads[:, :-1, None]).squeeze(-1) + heads[:, -1:]


def _model(x: torch.Tensor, y: torch.Tensor) -> None:
    pyro.sample("y", dist.Bernoulli(logits=_logits(x)).to_event(2), obs=y)


def _pyro(
    table: pd.DataFrame, seed: int, rate: float, spread: bool, steps: int
) -> tuple[float, float]:
    """Its best loss, down to the target, and the steps' time. `spread` makes the LDR random."""

    def grid(split: str) -> tuple[torch.Tensor, torch.Tensor]:
        rows = table[table["split"] == split].sort_values("task", kind="stable")
        values = rows.drop(columns=["task", "split"]).to_numpy(np.float32)
        cube = torch.tensor(values).view(rows["task"].nunique(), -1, values.shape[1])
        return cube[..., :-1].contiguous(), cube[..., -1].contiguous()

    train, (x, y) = grid("train"), grid("test")
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    drawn = pyro.poutine.trace(_model).get_trace(*train)
    shrink = {name: 0.7 * name.startswith("ldr.") for name in drawn.stochastic_nodes}
    start = init_to_value(values={k: by * drawn.nodes[k]["value"] for k, by in shrink.items()})
    varied = [name for name in shrink if name == "heads" or (spread and name.startswith("ldr."))]
    guide = AutoGuideList(_model)
    guide.append(AutoDelta(pyro.poutine.block(_model, hide=varied), init_loc_fn=start))
    for names, scale in ((["heads"], 0.5), ([name for name in varied if name != "heads"], 0.01)):
        part = pyro.poutine.block(_model, expose=names)
        guide.extend([AutoNormal(part, init_loc_fn=start, init_scale=scale)] if names else [])
    optimiser = pyro.optim.ClippedAdam(
        {"lr": rate, "lrd": 0.05 ** (1 / steps), "clip_norm": math.inf}
    )
    svi, elapsed = SVI(_model, guide, optimiser, Trace_ELBO()), 0.0
    best = (math.inf, math.inf)
    for _ in range(steps // _CHECK_EVERY):
        elapsed += _CHECK_EVERY * seconds(lambda: svi.step(*train), _CHECK_EVERY)
        with torch.no_grad():
            draws = [pyro.poutine.condition(_logits, guide(*train))(x) for _ in range(24)]
        loss = torch.nn.functional.binary_cross_entropy(torch.stack(draws).sigmoid().mean(0), y)
        best = min(best, (max(float(loss), _TARGET), elapsed))
        if loss <= _TARGET:
            break
    return best


def race(device: str, path: Path) -> Iterator[Figure]:
    """Medians of three seeds. Pyro gets whichever of its settings does best on the test rows."""
    table = pd.read_csv(path)
    pyro.enable_validation(False)
    tried = {
        each: _pyro(table, 0, *each)
        for each in itertools.product(_RATES, (True, False), _SCHEDULES)
    }
    best = min(tried, key=tried.__getitem__)
    loss, theirs = sorted([tried[best], *(_pyro(table, seed, *best) for seed in (1, 2))])[1]
    _ldr_seconds(table, device, 0)  # which loads the kernels
    ours = np.median([_ldr_seconds(table, device, seed) for seed in range(3)])
    result = f"{theirs / ours:.1f}x sooner" if loss <= _TARGET else "Pyro does not get there"
    beside = f"{theirs:.3g} s to {loss:.3f} in Pyro"
    yield Figure(f"to a test log loss of {_TARGET}", f"{ours:.3g} s", beside, result)
