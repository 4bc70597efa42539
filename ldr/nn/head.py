"""The Bayesian head as a plain layer, for any features and any training loop."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ldr.errors import LDRError
from ldr.inference.arithmetic import full_precision
from ldr.inference.heads import Design, HeadInference
from ldr.likelihoods import likelihood_class
from ldr.likelihoods.base import Likelihood, Weights
from ldr.likelihoods.extras import Extras, from_tensors
from ldr.likelihoods.levels import Levels
from ldr.likelihoods.predictive import Predictive
from ldr.nn.blocks import Blocks
from ldr.nn.head_prior import HeadPrior
from ldr.nn.sharing import with_one
from ldr.ragged.buckets import sweep
from ldr.settings import ModelSettings

_UNCONVERGED = 0.1  # nats a row that the solver's last step had to gain


class Prior(NamedTuple):
    """The learned Gaussian prior over any task's weights, as `BayesianHead.prior` gives it.

    The last weight is the intercept. The tensors are in float64.
    """

    mean: Tensor
    """The mean weights: [in_features + 1], or [classes, in_features + 1] under `categorical`."""
    root: Tensor
    """The Cholesky factor of the covariance: [in_features + 1, in_features + 1]."""

    @property
    def covariance(self) -> Tensor:
        """The covariance of the weights between tasks: [in_features + 1, in_features + 1]."""
        return self.root @ self.root.mT


class Posterior(NamedTuple):
    """A Gaussian posterior over each task's weights, as `BayesianHead.condition` gives it.

    The last weight is the intercept, and all but the ids are in float64. Under `categorical`,
    `mean`, `root` and `covariance` have a second axis over the classes. To save a posterior, save
    `posterior._asdict()`, and restore it with `Posterior(**saved)`.
    """

    task: Tensor
    """The tasks' ids, which `condition` gives in increasing order: [tasks]."""
    mean: Tensor
    """The posterior mean of each task's weights: [tasks, in_features + 1]."""
    root: Tensor
    """A square root of each covariance: [tasks, in_features + 1, in_features + 1]."""
    evidence: Tensor
    """The log evidence, or the ELBO, of each task's labels: [tasks]."""
    noise: Tensor
    """Under `student`, the posterior mean and variance of each task's log precision: [tasks, 2].
    They are in units in which the prior is N(0, 1). Under other likelihoods it is [tasks, 0].
    """

    @property
    def covariance(self) -> Tensor:
        """The covariance of each task's weights: [tasks, in_features + 1, in_features + 1]."""
        return self.root @ self.root.mT


class BayesianHead(nn.Module):
    """A linear layer for each of any number of tasks, whose weights are integrated out.

    Task i has the logit theta_i . [features, 1], and its weights have the prior theta_i ~
    N(mu, Sigma). The module's parameters are mu, Sigma and any parameters of the likelihood, so it
    stores nothing for a particular task. Train it, together with your network, on `loss`. Then
    `condition` on the labelled rows of any tasks, new ones included, and `predict`.

    In every method `features` is [rows, in_features], and `task` and `labels` are [rows]. Rows may
    come in any order, and task ids may be any integers. A row whose label is NaN is left out.

    Args:
        in_features: The number of features of a row.
        likelihood: The distribution of the labels: a name such as `bernoulli`, `student` or
            `poisson`, or an instance such as `Gaussian(centre=50, scale=10)`.
        levels: The number of levels or classes, for `ordinal` and `categorical`. Their labels
            count from zero.
        covariance: The form of Sigma: `diagonal` or `full`.
        posterior: How each task's weights are inferred: `variational`, `laplace` or `map`.
        solver_steps: The Newton or natural-gradient steps that `loss` takes on each task. The
            default is 2 to 4, depending on the likelihood.
        solver: `auto` for the compiled kernels, or `torch` for the slower reference code.
    """

    def __init__(
        self,
        in_features: int,
        likelihood: str | Likelihood = "bernoulli",
        *,
        levels: int | None = None,
        covariance: str = ModelSettings.covariance,
        posterior: str = ModelSettings.posterior,
        solver_steps: int | None = ModelSettings.solver_steps,
        solver: str = ModelSettings.solver,
    ) -> None:
        super().__init__()
        if not isinstance(in_features, int | Integral) or in_features < 0:
            raise LDRError(f"in_features must be an integer of at least 0; got {in_features!r}.")
        likelihood = _likelihood(likelihood, levels)
        self.in_features = in_features
        self.inference = HeadInference(likelihood, posterior, solver_steps, solver)
        self._prior = HeadPrior(likelihood, in_features, covariance=covariance)
        self._blocks = Blocks(self._prior.blocks)
        # Standard normal coordinates of the hyper-prior, so weight decay pulls toward its median.
        self.coordinates = nn.ParameterDict(
            (name.removeprefix("head."), torch.zeros(block.shape))
            for name, block in self._prior.blocks.items()
        )

    def extra_repr(self) -> str:
        """Its size, likelihood and posterior."""
        inference = self.inference
        return f"{self.in_features}, {inference.likelihood}, posterior={inference.posterior!r}"

    @property
    def likelihood(self) -> Likelihood:
        """The distribution of the labels. Its `name` is what the argument `likelihood` takes."""
        return self.inference.likelihood

    @property
    @torch.no_grad()
    def prior(self) -> Prior:
        """The prior over each task's weights, under the current parameters."""
        weights = self._weights(torch.float64)
        return Prior(weights["head.mean"][0], weights["head.factor"][0])

    @property
    @torch.no_grad()
    def likelihood_parameters(self) -> dict[str, Tensor]:
        """The likelihood's learned parameters by name, such as `noise`, in units of its `scale`."""
        weights = self._weights(torch.float64)
        return {name: weights[name][0] for name in self.likelihood.parameters}

    def forward(self, features: Tensor, task: Tensor, labels: Tensor, **extras: Tensor) -> Tensor:
        """The same as `loss`. Wrappers such as DistributedDataParallel see only this call."""
        if torch.compiler.is_compiling():  # the solver is compiled already, and cannot be traced
            return torch.compiler.disable(self._loss)(features, task, labels, **extras)
        return self._loss(features, task, labels, **extras)

    def loss(self, features: Tensor, task: Tensor, labels: Tensor, **extras: Tensor) -> Tensor:
        """The training loss: the negative log evidence or ELBO of the labels, in nats per row.

        It is differentiable in the features and in the module's parameters. The rows of a task
        inform one another only within one call, so pass several rows of each task together.

        Args:
            extras: Tensors of the shape [rows]: `weight`, and the likelihood's `trials`,
                `exposure` or `event`. Each defaults to one.
        """
        return self(features, task, labels, **extras)

    @torch.no_grad()
    def condition(
        self, features: Tensor, task: Tensor, labels: Tensor, **extras: Tensor
    ) -> Posterior:
        """Infer the weights of each task from its labelled rows, under the current prior.

        The result carries no gradient.

        Args:
            extras: As for `loss`.
        """
        features, task, labels, given = self._labelled(features, task, labels, extras)
        weights, ids = self._weights(torch.float64), task.unique()
        posterior, factor = self._prior_of(ids, weights), weights["head.factor"]
        for numbers, index, mask in _padded(task):
            design = Design.of(with_one(features[index])[None], weights)
            weight, own = _gathered(given, index, mask.double())
            heads, evidence, _ = self.inference.fit(
                weights, design, labels[index], weight, None, own
            )
            heads, noise = self.inference.apart(heads)
            # theta = mu + L u, and u has the precision factor factor'.
            root = torch.linalg.solve_triangular(heads.factor[0], factor.mT, upper=False).mT
            shift = heads.mean[0] @ factor[0].T
            posterior.mean[numbers] += shift.view(-1, *posterior.mean.shape[1:])
            posterior.root[numbers] = root.view(-1, *posterior.root.shape[1:])
            posterior.evidence[numbers] = self.inference.by_task(evidence)[0]
            if noise:
                posterior.noise[numbers] = torch.cat([*noise.values()], -1)[0]
        if (failed := ids[~posterior.evidence.isfinite()]).numel():
            raise LDRError(
                f"The head of task {int(failed[0])} cannot be solved. "
                "Check that its features, and this module's parameters, are finite."
            )
        return posterior

    @torch.no_grad()
    def predict(
        self, posterior: Posterior, features: Tensor, task: Tensor, **extras: Tensor
    ) -> Predictive:
        """The predictive distribution of each row's label. It carries no gradient.

        Args:
            posterior: The result of `condition`. A task that it lacks is predicted by the prior.
            extras: The likelihood's `trials` or `exposure`, as a tensor of the shape [rows].
        """
        self._check(features, task=task)
        weights, task = self._weights(torch.float64), task.to(features.device, torch.long)
        if unused := sorted(extras.keys() & {"weight", "event"}):
            raise LDRError(f"predict takes no {unused[0]}. An event goes to its result's log_prob.")
        given = {**from_tensors(self.likelihood, task.double(), **extras)}
        known = Posterior(*(part.to(features.device) for part in posterior))
        heads = self._prior_of(task.unique(), weights)
        if any(x.shape[1:] != y.shape[1:] for x, y in zip(known, heads, strict=True)):
            raise LDRError(
                "This posterior is of a head with another number of features or likelihood."
            )
        seen = torch.isin(heads.task, known.task)
        ids, order = known.task.sort()  # posteriors may have been joined
        if (twice := ids[1:][ids.diff() == 0]).numel():
            raise LDRError(f"This posterior has task {int(twice[0])} more than once.")
        places = order[torch.searchsorted(ids, heads.task[seen])]
        for part, learned in zip(heads, known, strict=True):
            part[seen] = learned[places]

        outputs, size = self.likelihood.outputs, self.in_features + 1
        means, roots = heads.mean.view(-1, outputs, size), heads.root.view(-1, outputs, size, size)
        mean, variance = means.new_empty(2, len(task), outputs)
        for numbers, index, mask in _padded(task):
            rows = with_one(features[index].double())
            mean[index[mask]] = (rows @ means[numbers].mT)[mask]
            variance[index[mask]] = (rows[:, None] @ roots[numbers]).square().sum(-1).mT[mask]
        if self.likelihood.task_noise:
            noise = heads.noise[torch.searchsorted(heads.task, task)].T.unsqueeze(1)
            given |= {"noise_mean": noise[0], "noise_variance": noise[1]}
        mean, variance = (x.view(1, len(task), *heads.mean.shape[1:-1]) for x in (mean, variance))
        return replace(self.inference.predictive(weights, mean, variance, given), dtype=self._dtype)

    @property
    def _dtype(self) -> torch.dtype:
        """Half precision cannot factorise a Gram matrix."""
        return torch.promote_types(self.coordinates["mean"].dtype, torch.float32)

    def _loss(self, features: Tensor, task: Tensor, labels: Tensor, **extras: Tensor) -> Tensor:
        features, task, labels, given = self._labelled(features, task, labels, extras)
        weights = self._weights(self._dtype)
        # Even with no rows everything gets a gradient, for which other processes may be waiting.
        total = sum(0 * x.sum() for x in weights.values()) + features[:0].sum()
        residual = total.new_zeros(())
        for _, index, mask in _padded(task):
            design = Design.of(with_one(features[index])[None], weights)
            rows = labels[index].to(self._dtype), *_gathered(given, index, mask.to(self._dtype))
            evidence, solution = self.inference.evidence(weights, design, *rows)
            total = total + torch.where(solution.info.any(), torch.nan, evidence).sum()
            residual += solution.residual.sum()
        count = float(given["weight"].sum()) if "weight" in given else len(task)
        if residual > _UNCONVERGED * count:
            warnings.warn(
                "The heads are far from converged, so the loss and its gradient are rough. Bring "
                "the features nearer to unit scale, as a LayerNorm does, or raise solver_steps.",
                stacklevel=2,
            )
        return (-total / (count or 1)).to(self._dtype)

    def _weights(self, dtype: torch.dtype) -> Weights:
        position = torch.cat([block.flatten() for block in self.coordinates.values()])
        with full_precision(position.device):
            weights = self._prior(self._blocks.values(position[None]), chains=1)
        return {name: weight.to(dtype) for name, weight in weights.items()}

    def _prior_of(self, ids: Tensor, weights: Weights) -> Posterior:
        """The posterior of tasks that have no rows."""
        mean, factor = weights["head.mean"], weights["head.factor"]
        count, root = len(ids), factor[0].expand(*mean.shape[1:], -1)
        noise = mean.new_tensor([0.0, 1.0] * self.likelihood.task_noise)
        mean, root, noise = (x.repeat(count, *[1] * x.ndim) for x in (mean[0], root, noise))
        return Posterior(ids, mean, root, mean.new_zeros(count), noise)

    def _labelled(
        self, features: Tensor, task: Tensor, labels: Tensor, extras: Extras
    ) -> tuple[Tensor, Tensor, Tensor, Extras]:
        """The rows that have labels, on the features' device, with those labels encoded."""
        self._check(features, task=task, labels=labels)
        likelihood, device = self.likelihood, features.device
        task, labels = task.to(device, torch.long), labels.detach().to(device, torch.float64)
        extras = from_tensors(likelihood, labels, **extras)
        likelihood.check(labels, extras)
        present = ~labels.isnan()
        extras = {name: extra[present] for name, extra in extras.items()}
        return features[present], task[present], likelihood.standardise(labels[present]), extras

    def _check(self, features: Tensor, **by_row: Tensor) -> None:
        for name, given in {"features": features, **by_row}.items():
            if not isinstance(given, Tensor):
                raise LDRError(f"{name} must be a tensor; got {type(given).__name__}.")
        if features.ndim != 2 or features.shape[1] != self.in_features:
            raise LDRError(
                f"features must have the shape [rows, {self.in_features}]; got {[*features.shape]}."
            )
        for name, given in by_row.items():
            if given.shape != features.shape[:1]:
                raise LDRError(
                    f"{name} must have the shape [{len(features)}], with an entry for each row of "
                    f"features; got {[*given.shape]}."
                )
        if by_row["task"].is_floating_point():
            raise LDRError(f"task must hold integer ids; got {by_row['task'].dtype}.")


def _likelihood(given: str | Likelihood, levels: int | None) -> Likelihood:
    kind = type(given) if isinstance(given, Likelihood) else likelihood_class(given)
    if isinstance(given, str) and issubclass(kind, Levels):
        if levels is None:
            raise LDRError(f"likelihood={given!r} needs the number of levels, as in levels=5.")
        return kind.numbered(levels)
    if levels is not None:
        raise LDRError("levels goes with the name of the ordinal or the categorical likelihood.")
    return given if isinstance(given, Likelihood) else kind()


def _gathered(extras: Extras, index: Tensor, mask: Tensor) -> tuple[Tensor, Extras]:
    """Each slot's weight, and its extras."""
    own = {name: extra[index] for name, extra in extras.items()}
    return mask * own["weight"].to(mask.dtype) if "weight" in own else mask, own


def _padded(task: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Groups of tasks of similar length: their places among the sorted ids, an index, and a mask.

    The index [tasks, m] gives each task's rows. Padding repeats a task's first row.
    """
    ids, order = task.sort(stable=True)
    counts = ids.unique_consecutive(return_counts=True)[1]
    starts, lengths = counts.cumsum(0) - counts, counts.cpu().numpy()
    for group in sweep(lengths, slots=2 * len(task)):
        numbers = torch.from_numpy(group).to(task.device)
        within = torch.arange(int(lengths[group].max()), device=task.device)
        mask = within < counts[numbers, None]
        yield numbers, order[starts[numbers, None] + within * mask], mask
