"""The tools that `ldr` is compared with. Each is tuned on training rows alone.

A peer takes training rows, test rows and a seed, and returns each test row's predicted
probability, or its predicted mean and variance.
"""

import itertools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

Prediction = tuple[np.ndarray, np.ndarray | float]
_PENALTIES = (0.1, 1, 10, 100, 1000)


@dataclass
class Rows:
    x: np.ndarray
    task: np.ndarray
    y: np.ndarray
    binary: bool

    def __getitem__(self, chosen: np.ndarray) -> "Rows":
        return Rows(self.x[chosen], self.task[chosen], self.y[chosen], self.binary)

    def log_loss(self, mean: np.ndarray, variance: np.ndarray | float) -> float:
        if self.binary:
            return float(-np.log(np.where(self.y == 1, mean, 1 - mean).clip(1e-9)).mean())
        return float(np.mean((self.y - mean) ** 2 / variance + np.log(2 * np.pi * variance)) / 2)

    def holdout(self, seed: int) -> tuple["Rows", "Rows"]:
        held = np.random.default_rng(seed).random(len(self.y)) < 0.2
        return self[~held], self[held]


def encode(table: pd.DataFrame) -> tuple[Rows, Rows]:
    """Standardised numbers with flags for missing ones, and one-hot text."""
    features, train = table.drop(columns=["task", "split", "label"]), table["split"] == "train"
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    text = OneHotEncoder(drop="if_binary", handle_unknown="ignore", sparse_output=False)
    coder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=text
    )
    x = coder.fit(features[train]).transform(features)
    binary = table["label"].nunique() == 2
    y = table["label"] == table["label"].max() if binary else table["label"]
    rows = Rows(x, pd.factorize(table["task"])[0], y.to_numpy(float), binary)
    return rows[train.to_numpy()], rows[(table["split"] == "test").to_numpy()]


def _tuned(
    fit: Callable[[Rows, Rows, Any], np.ndarray], grid: Iterable[Any], *data: Rows, seed: int
) -> Prediction:
    """Choose a setting, and a noise variance, on a fifth of the training rows; then refit."""
    train, test = data
    inner, held = train.holdout(seed)
    tried = []
    for setting in grid:
        mean = fit(inner, held, setting)
        variance = float(np.mean((held.y - mean) ** 2))
        tried.append((held.log_loss(mean, variance), variance, setting))
    _, variance, best = min(tried, key=lambda entry: entry[0])
    return fit(train, test, best), variance


def _linear(train: Rows, test: Rows, penalty: float) -> np.ndarray:
    if not train.binary:
        return Ridge(penalty).fit(train.x, train.y).predict(test.x)
    if np.ptp(train.y) == 0:
        return np.full(len(test.y), (train.y.sum() + 0.5) / (len(train.y) + 1))
    model = LogisticRegression(C=1 / penalty, max_iter=300).fit(train.x, train.y)
    return model.predict_proba(test.x)[:, 1]


def pooled_linear(train: Rows, test: Rows, seed: int) -> Prediction:
    return _tuned(_linear, _PENALTIES, train, test, seed=seed)


def separate_linear(train: Rows, test: Rows, seed: int) -> Prediction:
    def fit(train: Rows, test: Rows, penalty: float) -> np.ndarray:
        mean = np.full(len(test.y), train.y.mean())
        for task in np.intersect1d(train.task, test.task):
            here = test.task == task
            mean[here] = _linear(train[train.task == task], test[here], penalty)
        return mean

    return _tuned(fit, _PENALTIES, train, test, seed=seed)


def mixed_model(train: Rows, test: Rows, seed: int) -> Prediction:
    """GPBoost: fixed slopes and a random intercept, with random slopes if they validate."""
    import gpboost

    def fit(train: Rows, test: Rows, slopes: bool) -> Prediction:
        varying = np.flatnonzero(train.x.std(0) > 0)
        # Collinear fixed effects have no maximum likelihood, so keep a basis of them.
        _, scales, basis = np.linalg.svd(train.x - train.x.mean(0), full_matrices=False)
        basis = basis[scales > 1e-6 * scales[0]].T

        def fixed(rows: Rows) -> np.ndarray:
            return np.column_stack([np.ones(len(rows.y)), rows.x @ basis])

        model = gpboost.GPModel(
            group_data=train.task,
            group_rand_coef_data=train.x[:, varying] if slopes else None,
            ind_effect_group_rand_coef=[1] * len(varying) if slopes else None,
            likelihood="bernoulli_logit" if train.binary else "gaussian",
            matrix_inversion_method="cholesky",
        )
        model.fit(train.y, X=fixed(train), params={"maxit": 40})
        result = model.predict(
            group_data_pred=test.task,
            group_rand_coef_data_pred=test.x[:, varying] if slopes else None,
            X_pred=fixed(test),
            predict_var=not train.binary,
        )
        return result["mu"], 1.0 if train.binary else result["var"]

    inner, held = train.holdout(seed)
    choices = (False, True) if train.x.shape[1] <= 32 else (False,)
    return fit(train, test, min(choices, key=lambda s: held.log_loss(*fit(inner, held, s))))


def boosted_trees(train: Rows, test: Rows, seed: int) -> Prediction:
    """LightGBM with the task as a category or left out, stopped early in cross-validation."""
    import lightgbm

    def inputs(rows: Rows, with_task: bool) -> np.ndarray:
        return np.column_stack([rows.task * with_task, rows.x])

    tried = []
    for leaves, smoothing in itertools.product((4, 12, 32), (None, 1, 10)):
        settings = {
            "objective": "binary" if train.binary else "l2",
            "num_leaves": leaves,
            "learning_rate": 0.05,
            "feature_fraction": 0.8,
            "min_data_per_group": 5,
            "cat_smooth": smoothing or 1,
            "seed": seed,
            "verbose": -1,
        }
        with_task = smoothing is not None
        data = lightgbm.Dataset(
            inputs(train, with_task), train.y, categorical_feature=[0], free_raw_data=False
        )
        stop = lightgbm.early_stopping(30, verbose=False)
        losses, _ = lightgbm.cv(
            settings, data, 1000, nfold=4, stratified=False, seed=seed, callbacks=[stop]
        ).values()
        tried.append((losses[-1], len(losses), with_task, settings, data))
    loss, rounds, with_task, settings, data = min(tried, key=lambda entry: entry[0])
    return lightgbm.train(settings, data, rounds).predict(inputs(test, with_task)), loss


def shared_network(train: Rows, test: Rows, seed: int) -> Prediction:
    """A tanh network under a head for each task, shrunk toward a common head."""
    centre, scale = (0.0, 1.0) if train.binary else (train.y.mean(), train.y.std())
    tasks = max(train.task.max(), test.task.max()) + 1
    functional = torch.nn.functional

    def fit(train: Rows, test: Rows, setting: tuple[float, float]) -> np.ndarray:
        decay, shrinkage = setting
        torch.manual_seed(seed)
        layers = torch.nn.Linear(train.x.shape[1], 32), torch.nn.Linear(32, 8)
        common, own = (
            torch.nn.Parameter(torch.randn(9) / 3),
            torch.nn.Parameter(torch.zeros(tasks, 9)),
        )

        def output(rows: Rows) -> torch.Tensor:
            features = layers[1](layers[0](torch.tensor(rows.x).float()).tanh()).tanh()
            heads = common + own[rows.task]
            return (features * heads[:, :8]).sum(1) + heads[:, 8]

        labels = torch.tensor((train.y - centre) / scale).float()
        misfit = (
            functional.binary_cross_entropy_with_logits if train.binary else functional.mse_loss
        )
        weights = [*layers[0].parameters(), *layers[1].parameters(), common, own]
        optimiser = torch.optim.Adam(weights, 0.02)
        for _ in range(300):
            optimiser.zero_grad()
            penalty = decay * sum(layer.weight.square().sum() for layer in layers)
            penalty = (penalty + shrinkage * own.square().sum()) / 2
            (misfit(output(train), labels, reduction="sum") + penalty).backward()
            optimiser.step()
        result = output(test).detach().double()
        return (result.sigmoid() if train.binary else centre + scale * result).numpy()

    return _tuned(fit, itertools.product((3, 10, 30), (0.3, 3, 30)), train, test, seed=seed)


PEERS: dict[str, Callable[[Rows, Rows, int], Prediction]] = {
    "pooled linear": pooled_linear,
    "separate linear": separate_linear,
    "GPBoost mixed": mixed_model,
    "LightGBM": boosted_trees,
    "shared network": shared_network,
}


def log_loss(peer: str, table: pd.DataFrame, seed: int) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # convergence notes from thousands of tiny fits
        train, test = encode(table)
        return test.log_loss(*PEERS[peer](train, test, seed))
