"""Check `explain` against known effects, on simulated tasks with unequal mixes of rows.

python scripts/benchmark_explain.py [CASE ...] [--tables 5]

A case is a likelihood, or a variation on the Gaussian one. Every fit has the default length.
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

import ldr
from ldr.fitted.explanation import Explanation
from ldr.settings import TrainerSettings
from ldr.training import plain

_SLOPES = {"up": 0.8, "down": -0.5, "varies": 0.4, "size": 0.3}
_IDLE = ["idle1", "idle2", "idle_kind"]
_TASK_SD, _SLOPE_SD = 0.6, 0.3
_LIKELIHOODS = (
    *("bernoulli", "gaussian", "student", "binomial", "poisson", "negative_binomial"),
    *("ordinal", "categorical", "lognormal", "weibull"),
)
_VARIATIONS: dict[str, dict[str, Any]] = {
    "groups": {},
    "linear": {"features": 0},
    "point": {"hyperposterior": "point"},
    "soft": {"sharing": "soft"},
}


def simulate(
    case: str, rng: np.random.Generator, tasks: int = 100
) -> tuple[pd.DataFrame, dict[str, Any], np.ndarray]:
    """The table, its settings, and each task's true effect on the same rows."""
    task = np.repeat(np.arange(tasks), rng.integers(10, 80, tasks))
    x = pd.DataFrame(rng.normal(size=(len(task), 6)), columns=[*"abcdef"])
    frame = pd.DataFrame(
        {
            "up": 0.6 * x["a"] + 0.8 * rng.normal(size=tasks)[task],  # tasks differ in their mix
            "down": 0.8 * x["b"] + 0.6 * rng.normal(size=tasks)[task],
            "varies": x["c"],
            "bends": x["d"],
            "size": rng.normal(size=tasks)[task],
            "idle1": x["e"],
            "idle2": 0.8 * x["f"] + 0.6 * rng.normal(size=tasks)[task],
        }
    )
    effects, slopes = _TASK_SD * rng.normal(size=tasks), _SLOPE_SD * rng.normal(size=tasks)
    z = frame[list(_SLOPES)] @ pd.Series(_SLOPES) + 0.7 * (frame["bends"].abs() - 0.8)
    z = z.to_numpy() + effects[task] + slopes[task] * frame["varies"].to_numpy()
    truth = effects + slopes * frame["varies"].mean()
    frame = frame.assign(idle_kind=rng.choice([*"pqr"], len(task)), task=task)
    settings: dict[str, Any] = {"likelihood": case if case in _LIKELIHOODS else "gaussian"}
    if case == "groups":  # regions hold the tasks, and items cross them
        frame = frame.assign(region=task % 12, item=rng.integers(30, size=len(task)))
        z = (
            z
            + 0.5 * rng.normal(size=12)[frame["region"]]
            + 0.5 * rng.normal(size=30)[frame["item"]]
        )
        settings["groups"] = ["region", "item"]
    if case == "binomial":
        frame["trials"], settings["trials"] = 5, "trials"
    if case == "categorical":  # the effects are those of "b" against "a"
        others = np.c_[np.ones(len(z)), z, _TASK_SD * rng.normal(size=tasks)[task]]
        labels = np.array([*"abc"])[rng.multinomial(1, special.softmax(others, 1)).argmax(1)]
    else:
        labels = _labels(settings["likelihood"], z, rng)
    return frame.assign(label=labels), settings, truth - truth.mean()


def _labels(likelihood: str, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if likelihood == "ordinal":
        return np.digitize(z + rng.logistic(size=len(z)), [-1.5, 0, 1.5])
    distributions = {
        "bernoulli": stats.bernoulli(special.expit(z)),
        "gaussian": stats.norm(z, 1.5),
        "student": stats.t(4, z, 1.2),
        "binomial": stats.binom(5, special.expit(z)),
        "poisson": stats.poisson(np.exp(z)),
        "negative_binomial": stats.nbinom(2, 2 / (2 + np.exp(z))),
        "lognormal": stats.lognorm(1.2, scale=np.exp(z)),
        "weibull": stats.weibull_min(0.9, scale=np.exp(z)),
    }
    return distributions[likelihood].rvs(random_state=rng)


def explained(case: str, frame: pd.DataFrame, settings: dict[str, Any], seed: int) -> Explanation:
    module = ldr.LDRModule(seed=seed, **_VARIATIONS.get(case, {}))
    data = ldr.TaskDataModule(frame, seed=seed, **settings)
    return plain.fit(module, data, TrainerSettings()).explain(frame)


def _of_b(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[frame["class"] == "b"] if "class" in frame else frame


def measure(case: str, number: int) -> dict[str, Any]:
    """The first table of a case is also fitted with a second seed."""
    frame, settings, truth = simulate(case, np.random.default_rng(number))

    def by_task(found: Explanation) -> pd.DataFrame:
        return _of_b(found.tasks).set_index("task").rename(int).sort_index()

    found = explained(case, frame, settings, 0)
    tasks, features = by_task(found), _of_b(found.features).set_index("feature")
    ranks, slopes = stats.rankdata(-truth), features.loc[list(_SLOPES)]
    wanted = pd.Series(_SLOPES) * slopes["contrast"].str.removeprefix("per ").astype(float)
    again = by_task(explained(case, frame, settings, 1))["effect"] if number == 0 else None
    return {
        "case": case,
        "idle last": set(features["importance"].nsmallest(len(_IDLE)).index) == set(_IDLE),
        "signs right": (np.sign(slopes["effect"]) == np.sign(wanted)).mean(),
        "slopes held": wanted.between(slopes["lower"], slopes["upper"]).mean(),
        "effects held": ((tasks["lower"] <= truth) & (truth <= tasks["upper"])).mean(),
        "ranks held": ((tasks["rank_lower"] <= ranks) & (ranks <= tasks["rank_upper"])).mean(),
        "between seeds": np.nan if again is None else tasks["effect"].corr(again),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*_LIKELIHOODS, *_VARIATIONS])
    parser.add_argument("--tables", type=int, default=5)
    arguments = parser.parse_args()
    for case in arguments.cases:
        results = pd.DataFrame([measure(case, number) for number in range(arguments.tables)])
        means = results.groupby("case").mean().round(4).reset_index()
        print(means.to_string(index=False, header=case == arguments.cases[0]), flush=True)


if __name__ == "__main__":
    main()
