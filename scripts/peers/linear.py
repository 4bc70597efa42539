"""Linear peers: one model for all tasks, one for each, and a mixed model between them."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge

from peers.rows import Prediction, Rows

_PENALTIES = (0.1, 1, 10, 100, 1000)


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
