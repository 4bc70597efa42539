"""Whether the sampler has settled: split R-hat, on predictions.

Weights differ between draws by symmetries of the network, so only logits can be compared.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from scipy import stats
from torch import Tensor

from ldr.fitted.state import ModelState
from ldr.ragged.tasks import Tasks

_ROWS, _ROWS_OF_A_BACKBONE = 512, 64
_USUAL_LIMIT, _FALSE_ALARMS = 1.1, 0.01


class Convergence(NamedTuple):
    """How far the predictions differ between the chains, and between the halves of each."""

    r_hat: float
    """Split R-hat. It is near 1 if the halves differ no more than the draws within one do."""
    limit: float
    """The highest `r_hat` that passes: 1.1, or more if so few draws would often exceed that."""
    chains: int

    @property
    def converged(self) -> bool:
        """Whether the check is passed."""
        return self.r_hat <= self.limit

    @property
    def compared(self) -> str:
        """What was set against what."""
        return "the halves of " + (f"{self.chains} chains" if self.chains > 1 else "the run")

    @property
    def warning(self) -> str | None:
        """The warning's text if the check failed, and otherwise `None`."""
        if self.converged:
            return None
        return (
            f"Training has not converged: predictions differ between {self.compared} (R-hat is "
            f"{self.r_hat:.2f}, above {self.limit:.2f}). They may be less accurate than they could "
            "be, and their intervals too narrow. Train again with a higher trainer.max_steps."
        )

    def to_json(self) -> dict[str, Any]:
        """Its entry in metrics.json."""
        return {"converged": self.converged, **self._asdict()}


def convergence(model: ModelState, tasks: Tasks) -> Convergence | None:
    """On a sample of these rows of the model's tasks. It takes four draws from each chain."""
    if not _can_be_checked(model):
        return None
    count = _ROWS if model.network.encoder.pure else _ROWS_OF_A_BACKBONE
    places = np.random.default_rng(0).choice(len(tasks.order), min(count, len(tasks.order)), False)
    examples, owners = tasks.order[places], np.searchsorted(tasks.offsets, places, "right") - 1
    extras = {name: extra[examples] for name, extra in tasks.extras.items()}
    inputs = tasks.inputs_of(tasks.rows_of(examples))
    logits = model.predictor(inputs, torch.from_numpy(owners), extras).logits.mean
    if model.network.likelihood.outputs > 1:  # what all classes have alike changes nothing
        logits = logits - logits.mean(-1, keepdim=True)
    return split_r_hat(logits.flatten(1).unflatten(0, (-1, model.settings["chains"])))


def _can_be_checked(model: ModelState) -> bool:
    sampled = model.settings["hyperposterior"] == "sampled"
    return sampled and model.heads.draws >= 4 * model.settings["chains"]


def split_r_hat(values: Float[Tensor, "draws chains rows"]) -> Convergence | None:
    """Gelman and Rubin's, with the variances averaged over the rows. `None` if nothing varies."""
    length, chains = len(values) // 2, values.shape[1]
    halves = torch.cat([values[:length], values[-length:]], 1)
    between, within = halves.mean(0).var(0).mean(), halves.var(0).mean()
    if not within > 0:
        return None
    # Rows move together, so the test has as many dimensions as they have between them.
    deviations = (halves - halves.mean(0)).flatten(0, 1)
    gram = deviations @ deviations.T
    dimensions = float(gram.trace().square() / gram.square().sum())
    freedom = dimensions * (2 * chains - 1), dimensions * 2 * chains * (length - 1)

    def r_hat(ratio: float) -> float:
        return math.sqrt((length - 1) / length + ratio)

    by_chance = r_hat(stats.f.isf(_FALSE_ALARMS, *freedom) / length)
    return Convergence(r_hat(float(between / within)), max(_USUAL_LIMIT, by_chance), chains)
