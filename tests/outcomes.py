"""Tables of every kind of label. NumPy and SciPy draw them and give their true log losses."""

import numpy as np
import pandas as pd
from scipy import special, stats

LEVELS = ["none", "Mild", "moderate", "severe"]
CLASSES = ["bus", "Car", "walk"]
# What `TaskDataModule` must be told of each table.
SETTINGS = {
    "binomial": {"trials": "trials"},
    "poisson": {"exposure": "exposure"},
    "negative_binomial": {"exposure": "exposure"},
    "ordinal": {"levels": LEVELS},
    "lognormal": {"event": "event"},
    "weibull": {"event": "event"},
}


def linear(rng, tasks=30, rows=30, test_rows=30, inputs=4, outputs=()):
    """Rows whose tasks have their own linear truths around a shared one, and those truths."""
    task = np.repeat(np.arange(tasks), rows + test_rows)
    x = rng.standard_normal((len(task), inputs))
    heads = rng.standard_normal((inputs + 1, *outputs))
    heads = (heads + 0.6 * rng.standard_normal((tasks, *heads.shape))) / (inputs + 1) ** 0.5
    frame = pd.DataFrame(x, columns=[f"x{i}" for i in range(inputs)]).assign(task=task)
    frame["split"] = np.tile(np.repeat(["train", "test"], [rows, test_rows]), tasks)
    return frame, np.einsum("ri,ri...->r...", np.c_[x, np.ones(len(x))], heads[task])


def simulate(name, rng, **sizes):
    """The table; and each row's `loss` under the truth and its uncensored `label`."""
    frame, z = linear(rng, outputs=(3,) * (name == "categorical"), **sizes)
    if name in ("ordinal", "categorical"):
        names, chances = CLASSES, special.softmax(1.5 * z, -1)
        if name == "ordinal":
            cuts = np.array([-np.inf, -1.5, 0, 2, np.inf])
            names, chances = LEVELS, np.diff(special.expit(cuts - 2 * z[:, None]))
        drawn = rng.multinomial(1, chances).argmax(1)
        frame["label"], loss = np.array(names)[drawn], -np.log(chances[np.arange(len(z)), drawn])
        return frame, pd.DataFrame({"loss": loss, "label": frame["label"]})

    column = next(iter(SETTINGS.get(name, [None])))
    size = rng.integers(1, 40, len(z))
    mean, noise = size * np.exp(z - 1), np.exp(0.7 * rng.standard_normal(len(z)))[frame["task"]]
    truth = {
        "bernoulli": lambda: stats.bernoulli(special.expit(2 * z)),
        "gaussian": lambda: stats.norm(50 + 10 * z, 4),
        "student": lambda: stats.t(4, 50 + 10 * z, 3 * noise),
        "binomial": lambda: stats.binom(size, special.expit(z)),
        "poisson": lambda: stats.poisson(mean),
        "negative_binomial": lambda: stats.nbinom(3, 3 / (3 + mean)),
        "lognormal": lambda: stats.lognorm(0.6, scale=100 * np.exp(z)),
        "weibull": lambda: stats.weibull_min(1.8, scale=100 * np.exp(z)),
    }[name]()
    labels = frame["label"] = truth.rvs(random_state=rng)
    loss = -(truth.logpmf if labels.dtype.kind == "i" else truth.logpdf)(labels)
    if column == "event":
        end = rng.exponential(300, len(z))
        frame["label"], frame["event"] = np.minimum(labels, end), (labels <= end).astype(int)
        loss = np.where(labels <= end, loss, -truth.logsf(end))
    elif column:
        frame[column] = size if column == "trials" else 1000 * size
    return frame, pd.DataFrame({"loss": loss, "label": labels})
