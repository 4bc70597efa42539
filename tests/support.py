"""Small tables, problems and fits that several test files use."""

import copy
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Trainer

import ldr
from ldr.data.dataset import prepare
from ldr.data.io.reader import read_table
from ldr.inference.dynamics import Schedule, initial_state
from ldr.inference.heads import HeadInference
from ldr.likelihoods import likelihood_class
from ldr.nn import BayesianHead
from ldr.nn.effects import Effects
from ldr.nn.encoders import TanhEncoder
from ldr.nn.grids import Axis, Grids
from ldr.nn.network import Network
from ldr.nn.prior import ModelPrior
from ldr.nn.sharing import sharing_named
from ldr.ragged.tasks import Tasks
from ldr.settings import DataSettings
from ldr.training.step import Learner, evaluate, log_posterior, moved

ROOT = Path(__file__).resolve().parent.parent


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return path


def table(tasks=12, rows=20, numeric=False, seed=0):
    """Each task has its own intercept and slope on x1. A quarter of its rows are for testing."""
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(tasks), rows)
    x1, x2 = rng.standard_normal((2, len(task)))
    colour = rng.choice(["red", "green", "blue"], len(task))
    slope, intercept = rng.standard_normal((2, tasks))
    z = intercept[task] + slope[task] * x1 + 2 * x2 + (colour == "red")
    noise = 0.5 * rng.standard_normal(len(z)) if numeric else rng.logistic(size=len(z))
    return pd.DataFrame(
        {
            "task": [f"t{i}" for i in task],
            "split": np.tile(np.where(np.arange(rows) % 4 == 3, "test", "train"), tasks),
            "x1": x1.round(4),
            "x2": x2.round(4),
            "colour": colour,
            "label": (50 + 10 * (z + noise)).round(3) if numeric else (z + noise > 0).astype(int),
        }
    )


def grouped(seed=0, tasks=40, rows=12, items=25, schools=8, noise=0.5):
    """Numeric tasks that are nested in schools and crossed with items; and the true effects."""
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(tasks), rows)
    item, school, x = (
        rng.integers(items, size=len(task)),
        task % schools,
        rng.normal(size=len(task)),
    )
    truth = {"item": 0.8 * rng.normal(size=items), "school": rng.normal(size=schools)}
    intercept, slope = 0.5 * rng.normal(size=(2, tasks))
    z = intercept[task] + (1 + slope[task]) * x + truth["item"][item] + truth["school"][school]
    columns = {"task": task, "item": item, "school": school, "x": x}
    return pd.DataFrame(columns).assign(label=z + noise * rng.normal(size=len(z))), truth


def trainer(steps, **settings):
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(max_steps=steps, **quiet | settings)


def fit(frame, steps=60, data=None, using=None, **settings):
    module = ldr.LDRModule(**{"hidden": 6, "features": 2, "draws": 4, "chains": 1} | settings)
    trainer(steps, **using or {}).fit(module, ldr.TaskDataModule(frame, **data or {}))
    return module


def fitted(numeric=False, sharing="hard", solver="auto", **settings):
    """A briefly trained model of `table()`. Models never change, so tests share them."""
    return _fitted(numeric, sharing=sharing, solver=solver, **settings)


@cache
def _fitted(numeric, **settings):
    return fit(table(numeric=numeric), steps=30, **settings).fitted


@cache
def gaussian():
    """As `fitted`, with heads whose posteriors are exact."""
    return fit(table(numeric=True), 30, {"likelihood": "gaussian"}, covariance="full").fitted


def prepared(source, **settings):
    return prepare(read_table(source), DataSettings(source, **settings))


def log_loss(model, frame):
    """Of the test rows, from the public columns alone."""
    test = frame[frame["split"] == "test"]
    p = model.predict(test)["prediction"]
    return -np.log(np.where(test["label"] == 1, p, 1 - p)).mean()


def medians(likelihood, dtype=torch.float64):
    """One draw of its parameters, each at the median of its prior."""
    priors = likelihood.parameters.items()
    return {name: torch.tensor([prior.median], dtype=dtype) for name, prior in priors}


def simulated(likelihood, z):
    """Encoded labels at these logits. Classes get multiples of them."""
    logits = z.reshape(1, -1)
    if likelihood.outputs > 1:
        logits = logits.unsqueeze(-1) * torch.linspace(-1, 1, likelihood.outputs)
    labels = likelihood.sample(logits, medians(likelihood, z.dtype), torch.default_generator)
    return labels.view_as(z)


def head_for(name, *sizes, **settings):
    """A `BayesianHead`, with three levels if its labels have levels."""
    levels = {"levels": 3} if hasattr(likelihood_class(name), "levels") else {}
    return BayesianHead(*sizes, name, **levels, **settings)


def some_extras(likelihood, labels):
    """Uneven weights, and whatever else suits these labels."""
    uniform = torch.rand(2, *labels.shape, dtype=torch.float64)
    own = {
        "trials": labels + 1 + (9 * uniform[1]).floor(),
        "exposure": 0.5 + uniform[1],
        "event": (uniform[1] < 0.6).double(),
    }
    return {"weight": 0.2 + 2 * uniform[0]} | {
        k: x for k, x in own.items() if k == likelihood.takes
    }


def ragged(lengths, inputs=3, likelihood="bernoulli", extras=False):
    owners = np.random.default_rng(0).permutation(np.repeat(np.arange(len(lengths)), lengths))
    likelihood = likelihood_class(likelihood)()
    labels = simulated(likelihood, torch.zeros(len(owners)))
    extras = some_extras(likelihood, labels) if extras else {}
    return Tasks.group(torch.randn(len(owners), inputs), labels, owners, len(lengths), None, extras)


def network(
    inputs, hidden, features, direct=0, likelihood="bernoulli", sharing="hard", **inference
):
    """Of tanh layers."""
    inference = HeadInference(likelihood_class(likelihood)(), **inference)
    return Network(TanhEncoder(inputs, hidden, features), direct, inference, sharing_named(sharing))


def with_effects(heads, tasks):
    """Every kind of term, with some unknown levels; and selected direct inputs."""
    cut, sign = Axis((0,), (-0.5, 0.25)), Axis((1,), (0.0,))
    effects = Effects(Grids(((cut, sign), (Axis((2,), (1.0,)),))), (4, 3), Grids(((cut,),)), (1,))
    levels = {f"group{i}": torch.randint(-1, 4 - i, tasks.labels.shape) for i in range(2)}
    heads = replace(heads, effects=effects, direct=2, selected=(0, 2))
    return heads, replace(tasks, extras={**tasks.extras, **levels})


def small_learner(
    lengths,
    posterior="laplace",
    likelihood="bernoulli",
    sharing="hard",
    chains=1,
    steps=2,
    solver="auto",
    extras=False,
    effects=False,
    **prior,
):
    """A learner, a state with nothing at its median, and ragged tasks for them."""
    small = network(
        3, 4, 2, 3, likelihood, sharing, posterior=posterior, solver_steps=steps, solver=solver
    )
    tasks = ragged(lengths, likelihood=likelihood, extras=extras) if effects else None
    if effects:
        small, tasks = with_effects(small, tasks)
    prior = ModelPrior(small, (0, 1, 2), len(lengths), **prior)
    learner = Learner(prior, Schedule(10, sampled=True, learning_rate=0.05))
    state = initial_state(0.5 * torch.randn(chains, prior.size))
    return learner, state, tasks or ragged(lengths, likelihood=likelihood, extras=extras)


def step(learner, state, batch, generator=None, graphs=None):
    """Both halves of one, as the sampler takes them."""
    value, gradient, diagnostics = evaluate(learner, state.position, batch, graphs)
    state = moved(learner.prior, learner.schedule, state, value, gradient, generator, graphs)
    return state, diagnostics


def on_torch(prior):
    """The same prior, over a network that uses no compiled kernel."""
    reference = copy.copy(prior)
    reference.network = prior.network.inferring(solver="torch")
    return reference


def python(*words, **variables):
    """What a fresh interpreter prints, in the root of the checkout. It must succeed."""
    command, variables = [sys.executable, *words], os.environ | variables
    done = subprocess.run(command, capture_output=True, text=True, env=variables, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def sites(rows=240, seed=0):
    """Six numbered tasks whose numeric labels lie one apart, with noise of s.d. 0.2."""
    rng = np.random.default_rng(seed)
    task, x = 101 + np.arange(rows) % 6, rng.standard_normal(rows)
    label = x + task - 101 + 0.2 * rng.standard_normal(rows)
    return pd.DataFrame({"task": task, "x": x, "label": label})


def assert_gradient_matches_differences(learner, state, batch):
    """Along three random directions, in double precision."""
    learner.prior.double()
    position, batch = state.position.double(), batch.to("cpu", torch.float64)
    _, gradient, _ = log_posterior(learner, position, batch)
    for direction in torch.randn(3, *position.shape, dtype=torch.float64):
        up, down = (
            log_posterior(learner, position + h * direction, batch)[0] for h in (1e-6, -1e-6)
        )
        assert (gradient * direction).sum().item() == pytest.approx((up - down).item() / 2e-6, 1e-5)
