"""From the draws that training kept to a model that can predict, adapt and be trained further."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ldr.fitted.final_pass import solve_heads
from ldr.fitted.model import FittedModel
from ldr.inference.heads import HeadInference
from ldr.inference.memory import Memory, Recalled, information, remember
from ldr.model.batch import Batch
from ldr.model.prior import Prior
from ldr.progress import Progress
from ldr.training import continuation
from ldr.training.datamodule import TaskDataModule

_BATCHES = 16


@torch.no_grad()
def finish(
    data: TaskDataModule,
    prior: Prior,
    inference: HeadInference,
    draws: list[Tensor],
    settings: dict[str, Any],
    progress: Progress | None,
) -> FittedModel:
    last = draws[-1]

    def batches() -> Iterator[Batch]:
        return (data.stream.batch(i).to(last.device, last.dtype) for i in range(_BATCHES))

    weights = prior.weights(torch.cat(draws))
    if backbone := inference.architecture.backbone:
        weights |= backbone.statistics(weights, (batch.inputs for batch in batches()))
    memory = _memory(data, prior, inference, draws, batches())
    ranks = data.stream.ranks
    contents = solve_heads(data.corpus, inference, weights, settings, memory, progress, ranks)
    return FittedModel(**vars(contents))


def _memory(
    data: TaskDataModule,
    prior: Prior,
    inference: HeadInference,
    draws: list[Tensor],
    batches: Iterator[Batch],
) -> Memory:
    if inference.architecture.sharing == "none":  # there is no shared prior to go on with
        return {}
    position = draws[-1]
    # At a mode, and on average over a posterior, the evidence and the prior pull equally hard.
    slope = prior.precision * torch.stack(draws).mean(0)
    learned = information(prior, inference, position, batches)
    rows = float(len(data.corpus.train.labels))
    if data.init is not None:
        earlier = continuation.recalled(data.init, data.corpus, prior, position)
        assert earlier is not None
        learned += earlier.information
        rows += continuation.remembered_rows(data.init, data.corpus)
    memory = remember(prior, Recalled(position, slope, learned), rows)
    return memory | {"task_rows": torch.from_numpy(data.corpus.train.lengths)}
