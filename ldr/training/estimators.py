"""scikit-learn estimators that take each row's task from a column of X."""

import inspect
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import narwhals as nw
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from ldr.data.io.arrow import as_pandas, is_frame
from ldr.data.io.reader import read_table
from ldr.data.layouts import layout_of
from ldr.data.layouts.classes import exactly_one
from ldr.data.matrix import TASK, Matrix
from ldr.errors import LDRError, check_choice, listing
from ldr.fitted.model import FittedModel
from ldr.likelihoods import AUTO, LIKELIHOODS, likelihood_class
from ldr.settings import ModelSettings, TrainerSettings, check, documented, setting, values
from ldr.training import plain
from ldr.training.datamodule import TaskDataModule
from ldr.training.module import LDRModule

# Names that no feature is likely to have.
_LABEL, _WEIGHT = "(label)", "(weight)"


@dataclass(eq=False, repr=False)
class _Estimator(TrainerSettings, ModelSettings, BaseEstimator):
    task_column: str | int | None = setting(
        None, "the name or position of the column of task ids; without it, all rows are one task"
    )
    _: KW_ONLY
    categorical: Sequence[str | int] = setting((), "the columns of X whose numbers are codes")
    groups: Sequence[str | int] = setting((), "the columns of X that group rows, besides tasks")
    text: Sequence[str | int] = setting((), "the columns of X with free text, for `encoder`")
    random_state: int | np.random.RandomState | None = setting(0, "fixes every random number")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release's `model_` could not read an X."""
        super().__setstate__(state)
        if "model_" in state:
            self._adopt(state["model_"])

    def _frame(self, X: ArrayLike, reset: bool) -> pd.DataFrame:
        """X with its tasks in a column of their own. Columns go by name, or else by position."""
        if not reset:
            check_is_fitted(self)
        given: Any
        if is_frame(X):
            given, names = as_pandas(X), list(getattr(self, "feature_names_in_", ()))
            if not reset and given.columns.is_unique and set(given.columns) == set(names):
                given = given[names]
        else:
            given = check_array(X, dtype=None, ensure_all_finite="allow-nan", estimator=self)
        validate_data(self, given, reset=reset, skip_check_array=True)
        frame = pd.DataFrame(given).infer_objects()
        if reset:
            self._task_position = self._position("task_column", self.task_column, list(frame))
        names = self._matrix.columns
        if self._task_position is None:
            return frame.set_axis(names, axis=1).assign(**{TASK: "0"})
        names[self._task_position] = TASK
        return frame.set_axis(names, axis=1)

    @property
    def _matrix(self) -> Matrix:
        numbered = (f"x{i}" for i in range(self.n_features_in_))
        return Matrix(list(getattr(self, "feature_names_in_", numbered)), self._task_position)

    def _adopt(self, model: FittedModel) -> None:
        self.model_ = replace(model, schema=replace(model.schema, matrix=self._matrix))

    def _position(self, key: str, column: Any, columns: list[Any]) -> int | None:
        """Of the column of X that this setting names."""
        if column is None or column in columns:
            return None if column is None else columns.index(column)
        if isinstance(column, Integral) and -len(columns) <= int(column) < len(columns):
            return int(column) % len(columns)
        raise LDRError(
            f"{key}={column!r} is not a column of X, which has {listing(columns)}. "
            "In a pipeline, keep the names with set_output(transform='pandas'), or give a position."
        )

    def _column(self, key: str, column: Any, frame: pd.DataFrame) -> str:
        """The same, as its name in the `_frame`."""
        given = list(getattr(self, "feature_names_in_", range(self.n_features_in_)))
        return frame.columns[self._position(key, column, given) or 0]

    def _target(self, frame: pd.DataFrame, y: ArrayLike, dtype: type | None) -> NDArray:
        target = column_or_1d(y, warn=True)
        check_consistent_length(frame, target)
        return check_array(
            target, ensure_2d=False, dtype=dtype, ensure_min_samples=2, input_name="y"
        )

    def _fit(self, frame: pd.DataFrame, sample_weight: ArrayLike | None, **reading: Any) -> None:
        check(self)
        for key in ("categorical", "groups", "text"):
            reading[key] = [self._column(key, x, frame) for x in _listed(getattr(self, key))]
        if sample_weight is not None:
            frame = frame.assign(**{_WEIGHT: _weights(sample_weight, len(frame))})
            reading["weight"] = _WEIGHT
        state = self.random_state
        seed = int(
            state if isinstance(state, Integral) else check_random_state(state).randint(2**31)
        )
        module = LDRModule(seed=seed, **values(self, ModelSettings))
        data = TaskDataModule(frame, task=TASK, label=_LABEL, split="", seed=seed, **reading)
        self._adopt(plain.fit(module, data, self))


def _listed(columns: Any) -> list[Any]:
    """Names or positions, from one of them, several, or a mask."""
    listed = [] if columns is None else np.atleast_1d(np.array(columns, object)).tolist()
    masks = all(isinstance(each, bool | np.bool_) for each in listed)
    return np.flatnonzero(listed).tolist() if masks else listed


def _as_series(y: Any) -> Any:
    """A column of polars or Arrow as one of pandas, which keeps the order of its categories."""
    column = nw.from_native(y, allow_series=True, pass_through=True)
    if isinstance(y, pd.Series) or not isinstance(column, nw.Series):
        return y
    return as_pandas(column.alias("y").to_frame())["y"]


def _weights(given: ArrayLike, rows: int) -> NDArray[np.float64]:
    weights = np.asarray(given, np.float64)
    if weights.shape not in ((), (rows,)):
        raise LDRError(f"sample_weight must have the shape ({rows},); got {weights.shape}.")
    if not weights.any():
        raise LDRError("Every sample_weight is zero; there is nothing to learn.")
    return np.broadcast_to(weights, rows)


@dataclass(eq=False, repr=False, kw_only=True)
class LDRClassifier(ClassifierMixin, _Estimator):
    """A scikit-learn classifier for many related tasks. One column of X names each row's task.

    X may hold text and missing values, and needs no scaling. After `fit`, `classes_` lists the
    classes, and `model_` is the `FittedModel`, which reads the same X and names each class by its
    position in `classes_`.
    """

    likelihood: str = setting(
        "auto",
        "`auto` is bernoulli for two classes, ordinal if they have an order, or else categorical",
        choices=("auto", "bernoulli", "categorical", "ordinal"),
    )
    levels: Sequence[Any] | None = setting(
        None, "the classes from lowest to highest; by default those of an ordered Categorical"
    )

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train on the rows of X, and return the classifier.

        Args:
            X: An array, or a frame of pandas, polars or Arrow, with any `task_column` in it.
            y: The class of each row.
            sample_weight: The weight of each row. A row of weight two counts twice.
        """
        frame, y = self._frame(X, reset=True), _as_series(y)
        target = self._target(frame, y, None)
        check_classification_targets(target)
        check(self)
        if len(np.unique(target)) < 2:
            raise LDRError("y has only one class; there is nothing to learn.")
        order, name = self._order(y, target), self.likelihood
        self.classes_ = np.unique(target) if order is None else np.unique(order)
        if name == "auto" and len(self.classes_) > 2:
            name = "categorical" if order is None else "ordinal"
        codes = partial(np.searchsorted, self.classes_)
        levelled = name != "auto" and not likelihood_class(name).binary
        levels = codes(self.classes_ if order is None else order) if levelled else None
        if self.levels is not None and not levelled:
            raise LDRError("levels is for three or more classes, ordinal or categorical.")
        frame = frame.assign(**{_LABEL: codes(target)})
        self._fit(frame, sample_weight, likelihood=name, levels=levels)
        return self

    def _order(self, y: ArrayLike, target: NDArray) -> NDArray | None:
        """The classes from lowest to highest, if `levels` or an ordered Categorical says."""
        kind, order = getattr(y, "dtype", None), self.levels
        if order is None and isinstance(kind, pd.CategoricalDtype) and kind.ordered:
            order = kind.categories.tolist() if len(kind.categories) > 2 else None
        if order is None:
            ordered = self.likelihood != "auto" and likelihood_class(self.likelihood).ordered
            if ordered and target.dtype.kind not in "iuf":
                raise LDRError("Words have no order. List them from lowest to highest in levels.")
            return None
        if len(set(order)) < len(order):
            raise LDRError(f"levels names a class twice: {listing(order)}.")
        if (unknown := np.flatnonzero(~np.isin(target, order))).size:
            raise LDRError(
                f"y[{unknown[0]}] is {listing(target[unknown[:1]])}, which levels lacks."
            )
        return np.asarray(order)

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """The probability of each class for each row of X: [rows, classes], in `classes_` order."""
        frame, count = self._frame(X, reset=False), len(self.classes_)
        if not self.model_.schema.likelihood.binary:
            columns = [f"probability_{code}" for code in range(count)]
            return self.model_.predict(frame)[columns].to_numpy(copy=True)
        if count == 2:
            positive = self.model_.predict(frame)["prediction"].to_numpy()
            return np.column_stack([1 - positive, positive])
        # One from the first release, which gave each class a binary task against the rest.
        if self._task_position is None:
            return self.model_.predict_tasks(frame, list(map(str, range(count)))).to_numpy(
                copy=True
            )
        each = self.model_.predict(self._for_each_class(frame))["prediction"].to_numpy()
        return exactly_one(each.reshape(count, -1)).T

    def predict(self, X: ArrayLike) -> NDArray:
        """The most probable class for each row of X."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def _for_each_class(self, frame: pd.DataFrame) -> pd.DataFrame:
        ids = layout_of(TASK).task_ids(read_table(frame[[TASK]])).set_axis(frame.index)
        copies = (frame.assign(**{TASK: ids + f"/{c}"}) for c in range(len(self.classes_)))
        return pd.concat(copies, ignore_index=True)


@dataclass(eq=False, repr=False, kw_only=True)
class LDRRegressor(RegressorMixin, _Estimator):
    """A scikit-learn regressor for many related tasks. One column of X names each row's task.

    X may hold text and missing values, and needs no scaling. After `fit`, `model_` is the
    `FittedModel`, which reads the same X and also gives intervals.
    """

    likelihood: str = setting(
        "auto", "the labels' distribution; `auto` is student, or follows trials, exposure or event"
    )
    trials: str | int | None = setting(None, "the column of X that holds trials, if y is successes")
    exposure: str | int | None = setting(None, "the column of X that counts are proportional to")
    event: str | int | None = setting(None, "the column of X that is 0 where y is censored")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release had no `likelihood`, and its was the Gaussian."""
        super().__setstate__({"likelihood": "gaussian"} | state)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train on the rows of X, and return the regressor.

        Args:
            X: An array, or a frame of pandas, polars or Arrow, with any `task_column` in it.
            y: The numeric label of each row.
            sample_weight: The weight of each row. A row of weight two counts twice.
        """
        frame, name = self._frame(X, reset=True), self.likelihood
        target = self._target(frame, y, np.float64)
        check_choice("likelihood", name, [*AUTO, *LIKELIHOODS])
        if name not in AUTO and not likelihood_class(name).ordered:
            raise LDRError(f"For likelihood={name!r}, use LDRClassifier.")
        given = {key: getattr(self, key) for key in ("trials", "exposure", "event")}
        columns = {key: self._column(key, x, frame) for key, x in given.items() if x is not None}
        if not columns and len(np.unique(target)) <= 2:  # which `auto` would take for classes
            name = AUTO.get(name, name)
        self._fit(frame.assign(**{_LABEL: target}), sample_weight, likelihood=name, **columns)
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """The prediction for each row of X.

        Args:
            return_std: Return a pair instead: the predictions, and their standard deviations,
                which include the noise.
        """
        frame = self._frame(X, reset=False)
        answers = self.model_.predict(frame)
        mean, std = (answers[name].to_numpy(copy=True) for name in ("prediction", "std"))
        return (mean, std) if return_std else mean

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R squared of the predictions for X against y, with each row weighted by `sample_weight`.

        With `trials` the model predicts the share of successes, so y is divided by the trials.
        """
        frame = self._frame(X, reset=False)
        if trials := self.model_.schema.layout.trials:
            y = np.asarray(y) / frame[trials].clip(lower=1).to_numpy()
        return super().score(X, y, sample_weight)


for _estimator in (LDRClassifier, LDRRegressor):
    _estimator.__doc__ = inspect.cleandoc(_estimator.__doc__ or "") + documented(_estimator)
