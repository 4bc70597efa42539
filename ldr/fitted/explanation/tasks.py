"""Each task's effect on the same rows, its rank, and what the logits' variance is made of."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ldr.fitted.explanation import estimates
from ldr.fitted.explanation.estimates import LEVELS, Estimate
from ldr.fitted.explanation.typical import TypicalTask
from ldr.likelihoods.mixture import NormalMixture
from ldr.nn.effects import SCALES
from ldr.nn.predictor import slices
from ldr.ragged.batch import Batch
from ldr.ragged.tasks import Indices

_BATCH_NUMBERS = 1 << 22
_ROWS_FOR_EACH = 128
_RANKED_NUMBERS, _FEWEST_SAMPLES, _MOST_SAMPLES = 1 << 24, 100, 4000


@torch.no_grad()
def departures(
    typical: TypicalTask, inputs: Float[Tensor, "rows d"], numbers: Indices
) -> NormalMixture:
    """[draws, tasks, classes]: how far these tasks lie above the typical one, over these rows."""
    model, parts = typical.model, []
    network, size = model.network, model.network.latent_size
    shared = typical.logits(inputs).design.mean(1, keepdim=True)
    if identical := network.sharing.identical:
        common = shared[:, None]
    else:  # each task has features of its own, so fewer rows are afforded
        inputs = inputs[:_ROWS_FOR_EACH].double()
    cost = model.heads.draws * network.likelihood.outputs * size
    for some in slices(
        len(numbers), _BATCH_NUMBERS // (cost * (size if identical else len(inputs)))
    ):
        own, stored = numbers[some], model.heads.select(numbers[some])
        if not identical:
            index = torch.arange(len(inputs)).expand(len(own), -1)
            batch = Batch.unlabelled(inputs, index, torch.from_numpy(own))
            matrix = network.design(model.predictor.weights, batch, stored).matrix
            common = typical.scale * matrix.mean(2, keepdim=True)
        heads, _ = network.inference.apart(stored)
        moments = heads.logits(common.new_zeros(()), common.expand(*heads.mean.shape[:2], 1, -1))
        parts.append([x.view(len(x), len(own), -1) for x in moments])
    mean, variance = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    mean = mean @ typical.contrasts.T - shared @ typical.heads.mean.mT
    return NormalMixture(mean, variance @ typical.contrasts.square().T)


def summary(mixture: NormalMixture) -> Estimate:
    """Flattened."""
    flat = NormalMixture(mixture.mean.flatten(1), mixture.variance.flatten(1))
    return Estimate(flat.mean.mean(0).numpy(), *flat.quantiles(LEVELS).numpy())


def task_effects(typical: TypicalTask, inputs: Tensor, seed: int) -> pd.DataFrame:
    """As `Explanation.tasks` describes them."""
    tasks, count = typical.model.tasks, len(typical.model.tasks)
    own = departures(typical, inputs, np.arange(count))
    # The average is itself uncertain, and has each task in it.
    variance = own.variance * (1 - 2 / count) + own.variance.sum(1, keepdim=True) / count**2
    effect = summary(
        NormalMixture(own.mean - own.mean.mean(1, keepdim=True), variance.clamp(min=0))
    )
    rank = _ranks(effect.value.reshape(count, -1)).ravel()
    lower, upper = _rank_intervals(own, np.random.default_rng(seed))
    columns = effect.columns("effect") | {
        "rank": rank,
        "rank_lower": np.minimum(lower, rank),
        "rank_upper": np.maximum(upper, rank),
        "rows": tasks["rows"].to_numpy().repeat(len(typical.classes)),
    }
    frame = estimates.table(typical.classes, {"task": tasks.index}, columns)
    order = np.lexsort((rank, np.arange(len(frame)) % len(typical.classes)))
    return frame.iloc[order].reset_index(drop=True)


def _ranks(effects: Float[np.ndarray, "tasks classes"]) -> np.ndarray:
    """The highest has the rank 1."""
    ranks = np.empty(effects.shape, np.int32)
    np.put_along_axis(ranks, np.argsort(-effects, 0), 1 + np.arange(len(effects))[:, None], 0)
    return ranks


def _rank_intervals(effects: NormalMixture, rng: np.random.Generator) -> np.ndarray:
    """Given a draw of the shared weights the tasks are independent, so all are sampled together."""
    means, stds = effects.mean.numpy(), effects.variance.sqrt().numpy()
    count = int(np.clip(_RANKED_NUMBERS // means[0].size, _FEWEST_SAMPLES, _MOST_SAMPLES))
    ranks = np.empty((means[0].size, count), np.int32)
    for sample, draw in enumerate(np.arange(count) % len(means)):
        ranks[:, sample] = _ranks(rng.normal(means[draw], stds[draw])).ravel()
    ranks.sort()
    # The shortest interval, since ranks pile up at the ends, where equal tails would hold too many.
    within = round((LEVELS[1] - LEVELS[0]) * count)
    first = (ranks[:, within:] - ranks[:, :-within]).argmin(1)
    return np.take_along_axis(ranks, np.c_[first, first + within], 1).T


def variances(typical: TypicalTask, inputs: Tensor) -> pd.DataFrame:
    """As `Explanation.variance` describes them."""
    logits = typical.logits(inputs)
    mean, changes = logits.map(lambda x: x.mean(1)), logits.map(lambda x: x - x.mean(1, True))
    found = [("tasks", typical.gain * mean.design.norm(dim=-1)), *group_scales(typical).items()]
    if typical.model.schema.features:
        found.append(("features", changes.mean.square().mean((1, 2)).sqrt()))
        found.append(("features by task", typical.between(changes).square().mean(1).sqrt()))
    sources, draws = zip(*found, *noise(typical).items(), strict=True)
    sizes = typical.size(torch.stack(draws, 1))
    return pd.DataFrame({"source": sources, **sizes.columns("sd"), "variance": sizes.value**2})


def group_scales(typical: TypicalTask) -> dict[str, Tensor]:
    """By further grouping, the draws of the standard deviation of its levels' effects."""
    model, unit = typical.model, typical.scale * typical.gain
    terms = enumerate(model.schema.groups, len(model.network.effects.grids))
    return {group.name: unit * model.predictor.weights[SCALES][:, i] for i, group in terms}


def noise(typical: TypicalTask) -> dict[str, Tensor]:
    """The draws of its scale, where the likelihood has one."""
    weights = typical.model.predictor.weights
    return {"noise": typical.scale * weights["noise"]} if "noise" in weights else {}
