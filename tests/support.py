"""Small tables, problems and fits that several test files use."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Trainer

import ldr
from ldr.data.tasks import Tasks
from ldr.inference.dynamics import Schedule, initial_state
from ldr.inference.heads import HeadInference
from ldr.inference.step import Learner
from ldr.model.architecture import Architecture
from ldr.model.prior import Prior

ROOT = Path(__file__).resolve().parent.parent
POSTERIORS = ("laplace", "variational", "map")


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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer(steps, **using or {}).fit(module, ldr.TaskDataModule(frame, **data or {}))
    return module


def log_loss(model, frame):
    """Of the test rows, from the public columns alone."""
    test = frame[frame["split"] == "test"]
    p = model.predict(test)["prediction"]
    return -np.log(np.where(test["label"] == 1, p, 1 - p)).mean()


def ragged(lengths, inputs=3, numeric=False):
    owners = np.random.default_rng(0).permutation(np.repeat(np.arange(len(lengths)), lengths))
    labels = torch.randn(len(owners)) if numeric else torch.rand(len(owners)).round()
    return Tasks.group(torch.randn(len(owners), inputs), labels, owners, len(lengths))


def small_learner(
    lengths,
    posterior="laplace",
    likelihood="bernoulli",
    sharing="hard",
    chains=1,
    steps=2,
    solver="auto",
    **prior,
):
    """A learner, a state with nothing at its median, and ragged tasks for them."""
    architecture = Architecture(3, 4, 2, 3, likelihood, sharing)
    prior = Prior(architecture, (0, 1, 2), len(lengths), **prior)
    schedule = Schedule(10, sampled=True, learning_rate=0.05)
    learner = Learner(prior, HeadInference(architecture, posterior, steps, solver), schedule)
    state = initial_state(0.5 * torch.randn(chains, prior.size))
    return learner, state, ragged(lengths, numeric=likelihood == "gaussian")


def python(*words, **variables):
    """What a fresh interpreter prints, in the root of the checkout. It must succeed."""
    command, variables = [sys.executable, *words], os.environ | variables
    done = subprocess.run(command, capture_output=True, text=True, env=variables, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
