"""Score a recipe's run on tasks that it never saw, through `adapt` and `predict` alone.

python scripts/benchmark_few_shot.py fsmol RUN data/fsmol.npz [--split valid]
python scripts/benchmark_few_shot.py omniglot RUN data/omniglot.npz [--split val]
python scripts/benchmark_few_shot.py people RUN data/faces.npz

Every figure is a mean with its standard error.
"""

import argparse
import logging
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score

import ldr

Classifier = Callable[[NDArray, NDArray, NDArray], NDArray]
"""From examples, their classes and queries to the queries' classes."""


def report(title: str, values: object, scale: float = 1.0, digits: int = 3) -> None:
    series = scale * pd.Series(values)
    figure = f"{series.mean():.{digits}f} +- {series.sem():.{digits}f}"
    print(f"{title}: {figure} (n = {len(series)})", flush=True)


def stratified(labels: NDArray, size: int, rng: np.random.Generator) -> NDArray:
    positives = int(np.clip(round(size * labels.mean()), 1, size - 1))
    chosen = np.zeros(len(labels), bool)
    for label, count in ((1, positives), (0, size - positives)):
        chosen[rng.choice(np.flatnonzero(labels == label), count, replace=False)] = True
    return chosen


def gain(model: ldr.FittedModel, inputs: NDArray, labels: NDArray, supports: NDArray) -> float:
    """An assay's average precision less its share of actives, averaged over the support sets.

    Each set is a task of its own, so that the LDR runs once on the queries of them all.
    """
    names = np.array([f"support {number}" for number in range(len(supports))])
    sets, rows = supports.nonzero()
    adapted = model.adapt({"task": names[sets], "label": labels[rows], "x": inputs[rows]})
    predictions = adapted.predict_tasks(inputs, names.tolist()).to_numpy().T
    gains = [
        average_precision_score(labels[queries], scores[queries]) - labels[queries].mean()
        for scores, queries in zip(predictions, ~supports, strict=True)
        if 0 < labels[queries].mean() < 1
    ]
    return float(np.mean(gains)) if gains else np.nan


def fsmol(model: ldr.FittedModel, path: str, split: str, sizes: list[int], seeds: int) -> None:
    """The standard error is over assays."""
    with np.load(path) as file:
        rows = file["split"] == split
        tasks, labels, inputs = (file[name][rows] for name in ("task", "label", "x"))
    assays = pd.Series(tasks).groupby(tasks).indices.values()
    for size in sizes:
        rng, supports = np.random.default_rng(size), np.zeros((seeds, len(tasks)), bool)
        for support in supports:
            for own in assays:
                support[own] = stratified(labels[own], size, rng)
        gains = [gain(model, inputs[own], labels[own], supports[:, own]) for own in assays]
        report(f"delta-AUPRC at {size} rows", pd.Series(gains).dropna())


def episodes(
    classes: NDArray, ways: int, shots: int, count: int, queries: int
) -> Iterator[tuple[NDArray, NDArray]]:
    """The same ones for every method."""
    members = list(pd.Series(classes).groupby(classes).indices.values())
    rng = np.random.default_rng([ways, shots])
    for _ in range(count):
        chosen = rng.choice(len(members), ways, replace=False)
        rows = np.array([rng.choice(members[i], shots + queries, replace=False) for i in chosen])
        yield rows[:, :shots].ravel(), rows[:, shots:].ravel()


def n_way(
    classify: Classifier,
    inputs: NDArray,
    classes: NDArray,
    all_ways: list[int],
    count: int = 500,
    queries: int = 5,
) -> None:
    for ways in all_ways:
        for shots in (1, 5):
            accuracies = [
                np.mean(
                    classify(inputs[support], classes[support], inputs[query]) == classes[query]
                )
                for support, query in episodes(classes, ways, shots, count, queries)
            ]
            report(f"{ways}-way {shots}-shot, %", accuracies, 100, 1)


def adapting(model: ldr.FittedModel) -> Classifier:
    def classify(examples: NDArray, classes: NDArray, queries: NDArray) -> NDArray:
        adapted = model.adapt({"x": examples, str(model.schema.layout.classes): classes})
        return adapted.predict_tasks(queries, np.unique(classes).tolist()).idxmax(axis=1).to_numpy()

    return classify


def characters(path: str, split: str) -> tuple[NDArray, NDArray]:
    with np.load(path) as file:
        rows = file["vinyals_split"] == split
        return file["images"][rows], file["character"][rows].astype(str)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("fsmol", "omniglot", "people"))
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--split", default="test")
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 32, 64, 128])
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    logging.getLogger("ldr").setLevel(logging.ERROR)
    model = ldr.load(arguments.run)
    if arguments.name == "fsmol":
        fsmol(model, arguments.data, arguments.split, arguments.sizes, arguments.seeds)
    elif arguments.name == "omniglot":
        n_way(adapting(model), *characters(arguments.data, arguments.split), [5, 20])
    else:
        with np.load(arguments.data) as file:
            inputs, people = file[model.schema.features[0].name], file[model.schema.layout.classes]
        people = people.astype(str)
        unseen = ~np.isin(people, model.tasks.index)
        sizes = np.unique(people[unseen], return_counts=True)[1]
        queries = min(sizes.min() - 5, 100)
        n_way(adapting(model), inputs[unseen], people[unseen], [len(sizes)], 40, queries)


if __name__ == "__main__":
    main()
