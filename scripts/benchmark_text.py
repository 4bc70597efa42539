"""Score the defaults on a table of texts, beside tuned logistic regressions on the same embeddings.

The table is a Parquet file with the columns task, split, a label of 0 or 1, and a text. Each peer's
settings are chosen by repeated cross-validation on the training rows.
"""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.preprocessing import StandardScaler

from ldr import LDRClassifier
from ldr.data.encoding.embedder import UNIT
from ldr.data.encoding.pretrained import Pretrained

Peer = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float], np.ndarray]
"""From inputs, tasks, labels, a mask of training rows and C, to the other rows' probabilities."""

_STRENGTHS = 2.0 ** np.arange(-3, 7)
_INTERCEPT_SCALES = (0.5, 1, 2)


def pooled(
    x: np.ndarray, task: np.ndarray, y: np.ndarray, train: np.ndarray, c: float
) -> np.ndarray:
    if np.ptp(y[train]) == 0:
        return np.full((~train).sum(), (y[train].sum() + 0.5) / (train.sum() + 1))
    model = LogisticRegression(C=c, max_iter=1000).fit(x[train], y[train])
    return model.predict_proba(x[~train])[:, 1]


def separate(
    x: np.ndarray, task: np.ndarray, y: np.ndarray, train: np.ndarray, c: float
) -> np.ndarray:
    found = np.zeros((~train).sum())
    for own in (task == each for each in np.unique(task[~train])):
        found[own[~train]] = pooled(x[own], task[own], y[own], train[own], c)
    return found


def losses(y: np.ndarray, probability: np.ndarray) -> np.ndarray:
    return -np.log(np.where(y == 1, probability, 1 - probability))


def tuned(
    peer: Peer, designs: list[np.ndarray], task: np.ndarray, y: np.ndarray, train: np.ndarray
) -> np.ndarray:
    """Choose among the designs and strengths on the training rows; then refit on them all."""
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=2, random_state=0)
    tasks, labels = task[train], y[train]
    masks = [np.isin(range(len(tasks)), inner) for inner, _ in folds.split(tasks, tasks)]

    def validated(setting: tuple[np.ndarray, float]) -> float:
        x, c = setting[0][train], setting[1]
        return sum(losses(labels[~m], peer(x, tasks, labels, m, c)).sum() for m in masks)

    x, c = min(itertools.product(designs, _STRENGTHS), key=validated)
    return peer(x, task, y, train, c)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--text", default="review", help="the column of texts")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--plain-peers", action="store_true", help="leave out the one with intercepts"
    )
    arguments = parser.parse_args()

    rows = pd.read_parquet(arguments.path).query("split in ('train', 'test')")
    task, y = pd.factorize(rows["task"])[0], rows["label"].to_numpy()
    train, columns = (rows["split"] == "train").to_numpy(), rows[["task", arguments.text]]
    x = Pretrained.find(arguments.encoder).load()(rows[arguments.text].str.strip().tolist()) / UNIT
    plain = [x, StandardScaler().fit(x[train]).transform(x) / np.sqrt(x.shape[1])]
    indicators = np.eye(task.max() + 1)[task]
    marked = [np.c_[x, scale * indicators] for x in plain for scale in _INTERCEPT_SCALES]

    def ours(seed: int) -> np.ndarray:
        settings = {"text": [arguments.text], "encoder": arguments.encoder, "random_state": seed}
        model = LDRClassifier("task", **settings).fit(columns[train], y[train])
        return model.predict_proba(columns[~train])[:, 1]

    runs = {
        "ldr": [ours(seed) for seed in range(arguments.seeds)],
        "pooled": [tuned(pooled, plain, task, y, train)],
        "separate": [tuned(separate, plain, task, y, train)],
    }
    if not arguments.plain_peers:
        runs["pooled with an intercept for each task"] = [tuned(pooled, marked, task, y, train)]
    truth = y[~train]
    by_row = {name: np.mean([losses(truth, p) for p in found], 0) for name, found in runs.items()}
    print("| method | log loss | more than ldr | AUC | accuracy |\n" + "| --- " * 5 + "|")
    for name, found in runs.items():
        excess = pd.Series(by_row[name] - by_row["ldr"])
        versus = "" if name == "ldr" else f"{excess.mean():.4f} ± {excess.sem():.4f}"
        auc = np.mean([roc_auc_score(truth, p) for p in found])
        accuracy = np.mean([(p > 0.5) == truth for p in found])
        print(f"| {name} | {by_row[name].mean():.4f} | {versus} | {auc:.3f} | {accuracy:.3f} |")
    print("\nldr by seed:", *(f"{losses(truth, p).mean():.4f}" for p in runs["ldr"]))


if __name__ == "__main__":
    main()
