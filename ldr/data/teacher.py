"""Baxter's environment: one true LDR, and for each task a head drawn from a true prior."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ldr.likelihoods.bernoulli import PAPER_TO_LOGIT
from ldr.settings import TeacherSettings, check


@dataclass
class Teacher(TeacherSettings):
    """A maker of synthetic tasks. Its `deviation` is sigma_Pi in eq. 37."""

    def __post_init__(self) -> None:
        check(self, "data.")

    def sample(self, seed: int) -> tuple[pd.DataFrame, NDArray[np.float64]]:
        """A fresh environment as a table, and each row's true P(y = 1).

        This shares no code with the learner, so that it can serve as a check on it.
        """
        rng = np.random.default_rng(seed)
        length = self.rows + self.test_rows
        inputs = rng.standard_normal((self.tasks, length, self.inputs))
        features = inputs
        for fan_in, width in ((self.inputs, self.hidden), (self.hidden, self.features)):
            shared = rng.normal(0, self.gain / np.sqrt(fan_in), (1, fan_in + 1, width))
            own = shared + self.deviation * rng.standard_normal((self.tasks, fan_in + 1, width))
            features = np.tanh(_affine(features, own))
        heads = rng.normal(0, self.head_scale, (self.tasks, self.features + 1, 1))
        truth = (1 + np.tanh(PAPER_TO_LOGIT * _affine(features, heads).ravel() / 2)) / 2

        names = [f"x{i + 1}" for i in range(self.inputs)]
        table = pd.DataFrame(inputs.reshape(-1, self.inputs), columns=names)
        split = np.where(np.arange(length) < self.rows, "train", "test")
        table.insert(0, "task", np.repeat([f"t{i}" for i in range(self.tasks)], length))
        table.insert(1, "split", np.tile(split, self.tasks))
        table["label"] = (rng.random(len(truth)) < truth).astype(int)
        return table, truth


def _affine(inputs: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """The last row of each task's weights is the bias."""
    return inputs @ weights[:, :-1] + weights[:, -1:]
