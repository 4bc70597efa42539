"""A shared network under a head for each task, shrunk toward a common head."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer, StandardScaler
from torch import Tensor, nn
from torch.nn import functional

from peers.rows import FOLDS, Prediction, Rows
from peers.search import Ladder, Setting, climb

_LADDERS = {
    "ranks": Ladder((False, True), False),
    "decay": Ladder((0.1, 0.3, 1, 3, 10, 30, 100), 10),
    # The prior s.d. of a task's own intercept, weights on the features, and slopes on the inputs
    "intercept": Ladder((0.03, 0.1, 0.25, 0.5, 1, 2), 0.5),
    "head": Ladder((0, 0.1, 0.25, 0.5, 1, 2, 4), 0.25),
    "slopes": Ladder((0, 0.03, 0.1, 0.25, 0.5, 1), 0.03),
    "skip": Ladder((False, True), True),
    "activation": Ladder((torch.tanh, torch.relu), torch.tanh),
    "width": Ladder((8, 16, 32, 64, 128), 32),
}
_TRIALS = 30
_FEATURES = 8
_BATCH = 512
_STEPS, _PATIENCE = 2000, 100
_BLENDED = 10


class _Networks(nn.Module):
    """A network for each fold, along the first axis, so that one step trains them all."""

    def __init__(self, folds: int, inputs: int, tasks: int, setting: Setting) -> None:
        super().__init__()
        self.activation, self.skip = setting["activation"], setting["skip"]
        sizes = (inputs, setting["width"]), (setting["width"], _FEATURES)
        self.weights = nn.ParameterList(torch.randn(folds, m, n) / (2 * m) ** 0.5 for m, n in sizes)
        self.biases = nn.ParameterList(torch.randn(folds, 1, n) / 3 for _, n in sizes)
        self.common = nn.Parameter(torch.randn(folds, _FEATURES, 1) / 3)
        self.direct = nn.Parameter(torch.zeros(folds, inputs, 1))
        self.offset = nn.Parameter(torch.zeros(folds, 1))
        # A task's own weights are in units of their prior s.d., so one learning rate suits any.
        self.spreads = setting["intercept"], setting["head"], setting["slopes"]
        self.own = nn.ParameterList(torch.zeros(tasks, folds, n) for n in (1, _FEATURES, inputs))

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        inputs = x.expand(len(self.offset), -1, -1)
        hidden = self.activation(torch.baddbmm(self.biases[0], inputs, self.weights[0]))
        features = torch.baddbmm(self.biases[1], hidden, self.weights[1]).tanh()
        output = (features @ self.common).squeeze(2) + self.offset
        if self.skip:
            output = output + self.direct.squeeze(2) @ x.T
        bases = 1, features.transpose(0, 1), x[:, None]
        for spread, own, basis in zip(self.spreads, self.own, bases, strict=True):
            if spread:
                output = output + spread * (own.index_select(0, task) * basis).sum(2).T
        return output

    def optimiser(self, decay: float) -> torch.optim.Adam:
        """Adam's weight decay is the gradient of a Gaussian prior, the misfit being a sum."""
        groups = [
            {"params": [*self.weights, self.direct], "weight_decay": decay},
            {"params": [self.common], "weight_decay": 0.1},
            {"params": [*self.biases, self.offset]},
            {"params": self.own, "weight_decay": 1, "lr": 0.05},
        ]
        return torch.optim.Adam(groups, 0.02, fused=True)


@dataclass
class _Fit:
    """Logits, or standardised means."""

    held: Tensor  # for each repeat of the folds, of each training row while it was held out
    test: Tensor  # of each test row, averaged over the folds


def _misfit(output: Tensor, rows: Rows, chosen: Tensor | slice = slice(None)) -> Tensor:
    labels = torch.from_numpy(rows.y)[chosen].float().expand_as(output)
    loss = functional.binary_cross_entropy_with_logits if rows.binary else functional.mse_loss
    return loss(output, labels, reduction="none")


def _inputs(train: Rows, test: Rows, ranks: bool) -> tuple[Tensor, Tensor]:
    """Ranks tame skewed numbers, such as incomes."""
    xs = train.x.copy(), test.x.copy()
    graded = [len(np.unique(column)) > 2 for column in train.x.T]
    if ranks and any(graded):
        coder = make_pipeline(QuantileTransformer(subsample=None), StandardScaler())
        coder.fit(train.x[:, graded])
        for x in xs:
            x[:, graded] = coder.transform(x[:, graded])
    return torch.tensor(xs[0]).float(), torch.tensor(xs[1]).float()


def _fit(train: Rows, test: Rows, folds: Tensor, setting: Setting, seed: int) -> _Fit:
    """Train every fold's network, and keep the step at which the held-out rows were fitted best."""
    torch.manual_seed(seed)
    (x, test_x), task = _inputs(train, test, setting["ranks"]), torch.tensor(train.task)
    tasks = max(train.task.max(), test.task.max()) + 1
    networks = _Networks(len(folds), x.shape[1], tasks, setting)
    optimiser = networks.optimiser(setting["decay"])
    # A running average of the weights removes the batches' noise, and needs no schedule.
    average = _Networks(len(folds), x.shape[1], tasks, setting).requires_grad_(False)
    pairs = list(zip(average.parameters(), networks.parameters(), strict=True))
    parts = math.ceil(len(x) / _BATCH)
    batches = (b for _ in range(_STEPS) for b in torch.randperm(len(x)).tensor_split(parts))
    loss, lowest, improved = 1.0, math.inf, 0
    for step, batch in zip(range(1, _STEPS + 1), batches, strict=False):
        misfit = _misfit(networks(x[batch], task[batch]), train, batch) * ~folds[:, batch]
        # The held-out squared error stands for the noise variance.
        (misfit.sum() * parts / (1 if train.binary else 2 * loss)).backward()
        optimiser.step()
        optimiser.zero_grad()
        for mean, weight in pairs:
            mean.lerp_(weight.detach(), 4 / (step + 3))
        if step % max(10, 2 * parts):
            continue
        held = (average(x, task) * folds).view(-1, FOLDS, len(x)).sum(1)
        loss = _misfit(held, train).mean().item()
        if loss < lowest * (1 - 2e-4):
            improved = step
        if loss < lowest:
            lowest, best_held, best_weights = loss, held, copy.deepcopy(average.state_dict())
        if step - improved >= _PATIENCE:
            break
    average.load_state_dict(best_weights)
    return _Fit(best_held, average(test_x, torch.tensor(test.task)).mean(0))


def _blend(fits: list[_Fit], train: Rows) -> _Fit:
    """The mean of fits picked one at a time, with replacement, for the mean's held-out loss."""
    picked: list[_Fit] = []
    for size in range(1, _BLENDED + 1):
        total = sum(fit.held for fit in picked)
        losses = [_misfit((total + fit.held) / size, train).mean() for fit in fits]
        picked.append(fits[np.argmin(losses)])
    return _Fit(sum(f.held for f in picked) / _BLENDED, sum(f.test for f in picked) / _BLENDED)


def shared_network(train: Rows, test: Rows, seed: int) -> Prediction:
    centre, scale = (0.0, 1.0) if train.binary else (train.y.mean(), train.y.std())
    train = replace(train, y=(train.y - centre) / scale)
    # One pass over a small table is too noisy to choose by.
    folds = torch.tensor(train.folds(seed, repeats=min(4, math.ceil(2000 / len(train.y)))))
    fits = []

    def loss(setting: Setting) -> float:
        fits.append(_fit(train, test, folds, setting, seed))
        return _misfit(fits[-1].held, train).mean().item()

    climb(loss, _LADDERS, _TRIALS)
    blend = _blend(fits, train)
    output = blend.test.double().numpy()
    if train.binary:
        return expit(output), 1.0
    return centre + scale * output, scale**2 * _misfit(blend.held, train).mean().item()
