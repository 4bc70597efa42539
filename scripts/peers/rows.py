"""A table as the peers see it, with its splits and its score."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

Prediction = tuple[np.ndarray, np.ndarray | float]
FOLDS = 5


@dataclass
class Rows:
    x: np.ndarray
    columns: pd.DataFrame  # the features with their gaps kept, and text as numbered categories
    task: np.ndarray
    y: np.ndarray
    binary: bool

    def __getitem__(self, chosen: np.ndarray) -> "Rows":
        columns = self.columns[chosen]
        return Rows(self.x[chosen], columns, self.task[chosen], self.y[chosen], self.binary)

    def log_loss(self, mean: np.ndarray, variance: np.ndarray | float) -> float:
        if self.binary:
            return float(-np.log(np.where(self.y == 1, mean, 1 - mean).clip(1e-9)).mean())
        return float(np.mean((self.y - mean) ** 2 / variance + np.log(2 * np.pi * variance)) / 2)

    def holdout(self, seed: int) -> tuple["Rows", "Rows"]:
        held = np.random.default_rng(seed).random(len(self.y)) < 0.2
        return self[~held], self[held]

    def folds(self, seed: int, repeats: int = 1) -> np.ndarray:
        """A mask of held-out rows for each fold. Every task is dealt evenly among the folds."""
        rng, masks = np.random.default_rng(seed), []
        for _ in range(repeats):
            place = np.lexsort((rng.random(len(self.y)), self.task)).argsort()
            masks += [place % FOLDS == fold for fold in range(FOLDS)]
        return np.array(masks)


def encode(table: pd.DataFrame) -> tuple[Rows, Rows]:
    """`x` has standardised numbers with flags for missing ones, and one-hot text."""
    features, train = table.drop(columns=["task", "split", "label"]), table["split"] == "train"
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    text = OneHotEncoder(drop="if_binary", handle_unknown="ignore", sparse_output=False)
    coder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=text
    )
    x = coder.fit(features[train]).transform(features)
    columns = features.rename(columns=lambda name: f"x{features.columns.get_loc(name)}")
    for name in columns.select_dtypes(exclude="number"):
        columns[name] = pd.Categorical(pd.factorize(columns[name], use_na_sentinel=False)[0])
    binary = table["label"].nunique() == 2
    y = table["label"] == table["label"].max() if binary else table["label"]
    rows = Rows(x, columns, pd.factorize(table["task"])[0], y.to_numpy(float), binary)
    return rows[train.to_numpy()], rows[(table["split"] == "test").to_numpy()]
