"""Thompson sampling for new tasks of the synthetic teacher, under learned and unlearned priors.

In each round, every new task is offered some rows and chooses one, whose label is its reward. The
regret is how much lower the chosen row's true probability is than that of the best row.
"""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

import ldr
from ldr.data.teacher import Teacher
from ldr.training import defaults, runner

_EARLIER_TASKS, _NEW_TASKS, _ROUNDS, _ARMS = 500, 200, 40, 8
_PRIOR_SCALES = 0.1, 0.3, 1.0, 3.0


def regrets(model: ldr.FittedModel, offers: pd.DataFrame, seed: int) -> pd.Series:
    """Each task's total. An offer is a row with a `task`, a `round` and a `true_probability`."""
    lost = []
    for number, rows in offers.groupby("round"):
        draw = model.sample(rows, draws=1, seed=seed * len(offers) + number)[0]
        chosen = rows.loc[draw.groupby(rows["task"]).idxmax()]
        model = model.adapt(chosen, mode="append")
        best = rows.groupby("task")["true_probability"].max()
        lost.append(best - chosen.set_index("task")["true_probability"])
    return sum(lost)


def unlearned(model: ldr.FittedModel, scale: float) -> ldr.FittedModel:
    """The same LDR and the same kind of head, under the prior N(0, scale^2 I)."""
    mean, factor = model.weights["head.mean"], model.weights["head.factor"]
    prior = {"head.mean": 0 * mean, "head.factor": scale * torch.eye(mean.shape[1]) + 0 * factor}
    return replace(model, weights=model.weights | prior)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=101)
    seed = parser.parse_args().seed
    teacher = Teacher(tasks=_EARLIER_TASKS + _NEW_TASKS, test_rows=_ROUNDS * _ARMS)
    rows, truth = teacher.sample(seed)
    is_new = rows["task"].isin(rows["task"].unique()[_EARLIER_TASKS:])
    module, data = ldr.LDRModule(), ldr.TaskDataModule(rows[~is_new & (rows["split"] == "train")])
    steps = defaults.steps(data.stream, module.architecture_for(data))
    runner.fit(module, data, None, accelerator="cpu", max_steps=steps, logger=False)

    offers = rows.assign(true_probability=truth)[is_new & (rows["split"] == "test")]
    offers = offers.drop(columns="split").assign(round=offers.groupby("task").cumcount() // _ARMS)
    chances = offers.groupby(["task", "round"])["true_probability"]
    found = {
        "the learned prior": regrets(module.fitted, offers, seed),
        "choosing at random": (chances.max() - chances.mean()).groupby("task").sum(),
    }
    for scale in _PRIOR_SCALES:
        found[f"N(0, {scale}^2 I)"] = regrets(unlearned(module.fitted, scale), offers, seed)
    print(f"Regret of a task in {_ROUNDS} rounds, and its excess over the learned prior's")
    for name, own in found.items():
        excess = own - found["the learned prior"]
        print(f"{name:20} {np.mean(own):5.2f}  {excess.mean():+.2f} +- {excess.sem():.2f}")


if __name__ == "__main__":
    main()
