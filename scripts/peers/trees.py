"""Boosted trees from three libraries, under one way of tuning."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from peers.rows import FOLDS, Prediction, Rows
from peers.search import Ladder, Setting, climb

_ROUNDS, _PATIENCE = 1500, 30
_SLOWER = 3  # the refit divides the learning rate by this


@dataclass
class Trees(ABC):
    setting: Setting
    seed: int

    ladders: ClassVar[dict[str, Ladder]]  # "rate" is the learning rate
    trials: ClassVar[int]
    judges: ClassVar[int]  # the search uses enough folds to hold out this many rows

    @abstractmethod
    def curve(self, train: Rows, held: Rows) -> list[float]:
        """The held-out log loss or squared error after each round, until it stops falling."""

    @abstractmethod
    def predict(self, train: Rows, test: Rows, rounds: int) -> Prediction:
        """The variance is relative to that of a typical row."""

    @classmethod
    def search(cls, loss: Callable[[Setting], float]) -> Setting:
        return climb(loss, cls.ladders, cls.trials)

    @classmethod
    def tuned(cls, train: Rows, test: Rows, seed: int) -> Prediction:
        """Search, count the rounds on all the folds, and refit to all rows more slowly."""
        centre, scale = (0.0, 1.0) if train.binary else (train.y.mean(), train.y.std())
        train = replace(train, y=(train.y - centre) / scale)
        folds = train.folds(seed, repeats=2 if len(train.y) < 500 else 1)
        searched = min(len(folds), math.ceil(cls.judges * FOLDS / len(train.y)))

        @functools.cache
        def curve(fold: int, **setting: Any) -> list[float]:
            return cls(setting, seed).curve(train[~folds[fold]], train[folds[fold]])

        def mean_curve(setting: Setting, count: int) -> np.ndarray:
            curves = [curve(fold, **setting) for fold in range(count)]
            longest = max(map(len, curves))
            return np.mean([np.pad(c, (0, longest - len(c)), "edge") for c in curves], axis=0)

        best = cls.search(lambda setting: mean_curve(setting, searched).min())
        losses = mean_curve(best, len(folds))
        # The refit has a quarter more rows than a fold had, and so bears somewhat more rounds.
        rounds = round(1.1 * _SLOWER * (losses.argmin() + 1))
        slower = cls(best | {"rate": best["rate"] / _SLOWER}, seed)
        mean, variance = slower.predict(train, test, rounds)
        return centre + scale * mean, scale**2 * losses.min() * variance


def _inputs(rows: Rows, native: bool, task: bool) -> pd.DataFrame:
    """Native inputs leave gaps and categories to the library."""
    columns = rows.columns if native else pd.DataFrame(rows.x).add_prefix("x")
    return columns.assign(task=pd.Categorical(rows.task)) if task else columns


class LightGBM(Trees):
    ladders: ClassVar = {
        "task": Ladder((False, True), True),
        "num_leaves": Ladder((2, 4, 8, 16, 32, 64, 128), 8),
        "extra_trees": Ladder((False, True), False),
        "min_data_in_leaf": Ladder((2, 5, 20, 50, 100), 20),
        "feature_fraction": Ladder((0.3, 0.5, 0.8, 1.0), 0.8),
        # A task with fewer rows than this is never split off, so the default would hide small ones.
        "cat_smooth": Ladder((0, 1, 3, 10, 30), 1),
        "max_cat_threshold": Ladder((4, 32, 256, 2048), 32),
        "lambda_l2": Ladder((0, 3, 30, 100), 3),
        "bagging_fraction": Ladder((0.5, 0.8, 1.0), 0.8),
        "min_data_per_group": Ladder((5,), 5),
        "native": Ladder((False, True), False),
        "rate": Ladder((0.05, 0.1), 0.1),
    }
    trials, judges = 24, 3000

    @classmethod
    def search(cls, loss: Callable[[Setting], float]) -> Setting:
        """A task that overfits at first may still help once its splits are restrained."""
        best = super().search(loss)
        if best["task"]:
            return best
        restrained = {
            "task": Ladder((True,), True),
            "cat_smooth": Ladder((1, 3, 10, 30, 100), 10),
            "max_cat_threshold": Ladder((2, 8, 32, 256), 32),
            "min_data_per_group": Ladder((5, 25, 100), 5),
        }
        others = {name: ladder for name, ladder in cls.ladders.items() if name not in restrained}
        return min(best, climb(loss, restrained | others, cls.trials), key=loss)

    def _grow(self, train: Rows, rounds: int, held: Rows | None = None) -> tuple[Any, dict]:
        import lightgbm

        options = {k: v for k, v in self.setting.items() if k not in ("task", "native", "rate")}
        options |= {
            "objective": "binary" if train.binary else "l2",
            "learning_rate": self.setting["rate"],
            "bagging_freq": 1,
            "min_data_in_bin": 1,
            "early_stopping_round": _PATIENCE if held else 0,
            "seed": self.seed,
            "verbose": -1,
        }
        data, history = lightgbm.Dataset(self._inputs(train), train.y), {}
        watched = [data.create_valid(self._inputs(held), held.y)] if held else []
        record = lightgbm.record_evaluation(history)
        return lightgbm.train(options, data, rounds, watched, callbacks=[record]), history

    def _inputs(self, rows: Rows) -> pd.DataFrame:
        return _inputs(rows, self.setting["native"], self.setting["task"])

    def curve(self, train: Rows, held: Rows) -> list[float]:
        (losses,) = self._grow(train, _ROUNDS, held)[1]["valid_0"].values()
        return losses

    def predict(self, train: Rows, test: Rows, rounds: int) -> Prediction:
        return self._grow(train, rounds)[0].predict(self._inputs(test)), 1.0


class CatBoost(Trees):
    ladders: ClassVar = {
        "task": Ladder((False, True), True),
        "depth": Ladder((2, 4, 6, 8), 4),
        "one_hot_max_size": Ladder((2, 32), 32),  # larger categories get target statistics
        "max_ctr_complexity": Ladder((1, 2), 1),  # 2 crosses the task with other columns
        "l2_leaf_reg": Ladder((1, 5, 25, 100), 5),
        "random_strength": Ladder((0.2, 1, 5), 1),
        "rate": Ladder((0.05, 0.12), 0.12),
    }
    trials, judges = 12, 2000

    def _pool(self, rows: Rows, labelled: bool = True) -> Any:
        import catboost

        inputs = _inputs(rows, native=True, task=self.setting["task"])
        categories = list(inputs.select_dtypes("category"))
        return catboost.Pool(inputs, rows.y if labelled else None, cat_features=categories)

    def _model(self, binary: bool, rounds: int) -> Any:
        import catboost

        options = {k: v for k, v in self.setting.items() if k not in ("task", "rate")}
        options |= {
            "loss_function": "Logloss" if binary else "RMSE",
            "learning_rate": self.setting["rate"],
            "iterations": rounds,
            "leaf_estimation_iterations": 1,
            "random_seed": self.seed,
            "thread_count": torch.get_num_threads(),  # it ignores OMP_NUM_THREADS
            "allow_writing_files": False,
            "logging_level": "Silent",
        }
        if not binary:  # by default a category knows only how many of its labels pass one border
            mean = "BinarizedTargetMeanValue:TargetBorderCount=63:CtrBorderCount=63"
            options["simple_ctr"] = [mean, "Borders:TargetBorderCount=3", "Counter"]
            options["combinations_ctr"] = [mean, "Counter"]
        return catboost.CatBoost(options)

    def curve(self, train: Rows, held: Rows) -> list[float]:
        model = self._model(train.binary, _ROUNDS)
        model.fit(self._pool(train), eval_set=self._pool(held), early_stopping_rounds=_PATIENCE)
        (losses,) = model.get_evals_result()["validation"].values()
        return losses if train.binary else [rmse**2 for rmse in losses]

    def predict(self, train: Rows, test: Rows, rounds: int) -> Prediction:
        model = self._model(train.binary, rounds).fit(self._pool(train))
        output = model.predict(self._pool(test, labelled=False), "RawFormulaVal", thread_count=1)
        return expit(output) if train.binary else output, 1.0


class GPBoost(Trees):
    """Trees for the fixed effects, and a random intercept for each task."""

    ladders: ClassVar = {
        "num_leaves": Ladder((2, 4, 8, 16, 32, 64), 8),
        "extra_trees": Ladder((False, True), False),
        "min_data_in_leaf": Ladder((5, 20, 80), 20),
        "feature_fraction": Ladder((0.5, 1.0), 1.0),
        "lambda_l2": Ladder((0, 30), 0),
        "rate": Ladder((0.05, 0.1, 0.2), 0.1),
    }
    trials, judges = 11, 1500

    def _grow(self, train: Rows, rounds: int, held: Rows | None = None) -> tuple[Any, dict]:
        import gpboost

        options = {k: v for k, v in self.setting.items() if k != "rate"} | {
            # A step follows the gradient, whose size depends on the noise. A line search undoes
            # that, but is slow for binary labels, whose curvature is at most a quarter.
            "line_search_step_length": not train.binary,
            "learning_rate": self.setting["rate"] * (4 if train.binary else 1),
            "metric": "binary_logloss" if train.binary else "l2",
            "seed": self.seed,
            "verbose": -1,
        }
        likelihood = "bernoulli_logit" if train.binary else "gaussian"
        effects = gpboost.GPModel(group_data=train.task, likelihood=likelihood)
        data, history = gpboost.Dataset(train.x, train.y), {}
        watching = {}
        if held:
            effects.set_prediction_data(group_data_pred=held.task)
            watching = {
                "valid_sets": data.create_valid(held.x, held.y),
                "early_stopping_rounds": _PATIENCE,
                "evals_result": history,
                "verbose_eval": False,
            }
        return gpboost.train(options, data, rounds, gp_model=effects, **watching), history

    def curve(self, train: Rows, held: Rows) -> list[float]:
        (losses,) = self._grow(train, _ROUNDS, held)[1]["valid_0"].values()
        return losses

    def predict(self, train: Rows, test: Rows, rounds: int) -> Prediction:
        model, _ = self._grow(train, rounds)
        seen, new = (
            model.predict(rows.x, group_data_pred=rows.task, predict_var=True)
            for rows in (train, test)
        )
        return new["response_mean"], new["response_var"] / seen["response_var"].mean()
