"""Baxter's (n, m)-sample, with any m for each task, stored without padding."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ldr.likelihoods.extras import NO_EXTRAS, RULES, Extras, group_keys
from ldr.ragged.batch import Batch, send

Indices = NDArray[np.int64]

_MOST_NEGATIVES, _FEWEST_NEGATIVES = 1 << 19, 128
_HASHED_NUMBERS = 1 << 22


@dataclass(frozen=True)
class Tasks:
    """Task i owns the examples `order[offsets[i]:offsets[i + 1]]`, each of which has a label."""

    inputs: Tensor
    labels: Tensor
    order: Indices
    offsets: Indices
    rows: Indices | None = None
    """Each example's row of `inputs`, where tasks share rows. Otherwise example j has row j."""
    extras: Extras = field(default_factory=dict)
    """Each has an entry for each of the `labels`."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """The first release pickled no extras."""
        vars(self).update({"extras": {}} | fields)

    @classmethod
    def group(
        cls,
        inputs: Tensor,
        labels: Tensor,
        task: Indices,
        count: int,
        rows: Indices | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> "Tasks":
        """Group examples by their task's number. Tasks may be left without any."""
        offsets = np.concatenate([[0], np.bincount(task, minlength=count).cumsum()])
        return cls(inputs, labels, np.argsort(task, kind="stable"), offsets, rows, extras)

    @classmethod
    def unlabelled(
        cls,
        inputs: Tensor,
        task: Indices,
        count: int,
        rows: Indices | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> "Tasks":
        """`group` for examples that are to be predicted."""
        labels = torch.from_numpy(np.zeros(len(task)))  # which takes no memory
        return cls.group(inputs, labels, task, count, rows, extras)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Indices:
        """Each task's number of examples."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def owners(self) -> Indices:
        """The task of each example in `order`."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def overlap(self) -> float:
        """How many examples share a row, on average."""
        return max(len(self.order) / max(len(self.inputs), 1), 1.0)

    @property
    def most_negatives(self) -> int:
        """The most rows that `against_rest` sets a class against."""
        return max(
            _MOST_NEGATIVES // max(int(np.count_nonzero(self.lengths)), 1), _FEWEST_NEGATIVES
        )

    def rows_of(self, examples: Indices) -> Indices:
        """Their rows of `inputs`."""
        return examples if self.rows is None else self.rows[examples]

    def to(self, device: torch.device) -> "Tasks":
        """With the tensors on that device."""
        inputs, labels = self.inputs.to(device), self.labels.to(device)
        extras = {name: extra.to(device) for name, extra in self.extras.items()}
        return replace(self, inputs=inputs, labels=labels, extras=extras)

    def visited(self, *visit: int) -> "Tasks":
        """As they are on this visit, if their inputs are read afresh."""
        return self

    def batch_rows(self, usual: int) -> int:
        """Fewer than the `usual` rows in a batch, if inputs that are read afresh are large."""
        return usual

    def inputs_of(self, rows: Indices) -> Tensor:
        """Those rows."""
        return self.inputs[rows]

    def first(self, counts: Indices) -> "Tasks":
        """Only the first so many examples of each task."""
        owners = self.owners
        kept = np.arange(len(owners)) - self.offsets[owners] < counts[owners]
        offsets = np.concatenate([[0], np.minimum(self.lengths, counts).cumsum()])
        return replace(self, order=self.order[kept], offsets=offsets)

    def only(self, chosen: NDArray[np.bool_]) -> "Tasks":
        """With no examples for the tasks that are not chosen."""
        return self if chosen.all() else self.first(self.lengths * chosen)

    def against_rest(self) -> "Tasks":
        """From the rows of each class, a binary task for each: its own rows against the others.

        Where that would be too many examples, the others are one sample that all classes share.
        """
        rows, owners = self.rows_of(self.order), self.owners
        classes = np.flatnonzero(self.lengths)
        pool = np.sort(np.random.default_rng(0).permutation(len(rows))[: self.most_negatives])
        task, other = np.nonzero(classes[:, None] != owners[pool])
        labels = (torch.arange(len(rows) + len(other)) < len(rows)).to(self.labels)
        tasks, sources = np.r_[owners, classes[task]], np.r_[rows, rows[pool[other]]]
        grouped = Tasks.group(self.inputs, labels, tasks, len(self), sources)
        return replace(self, **vars(grouped))

    def chunk(self, task: int, number: int, count: int) -> "Tasks":
        """As one task, every `count`-th example of this one: a fair sample, in any order."""
        order = self.order[self.offsets[task] + number : self.offsets[task + 1] : count]
        return replace(self, order=order.copy(), offsets=np.array([0, len(order)]))

    def batch(
        self,
        tasks: Indices,
        width: int | None = None,
        weight: float = 1.0,
        rng: np.random.Generator | None = None,
    ) -> tuple[Batch, Tensor]:
        """The batch of these tasks, and its examples' numbers, task after task.

        A task with more than `width` rows gives a fresh random subset, and weighs more to match.
        The host works by the task, and leaves what is by the row to the device that holds them.
        """
        starts = self.offsets[tasks]
        lengths = self.offsets[tasks + 1] - starts
        width = width or max(int(lengths.max()), 1)
        kept = np.minimum(lengths, width)
        # Only the host can count a batch's distinct rows without waiting for the device.
        on_host = self.inputs.is_cpu or self.rows is not None
        examples, index, mask = (self._on_host if on_host else self._on_device)(starts, kept, width)
        if (long := lengths > width).any():
            assert rng is not None, "subsampling needs a generator"
            chosen = self._subsample(starts[long], lengths[long], width, rng)
            update = np.stack([(kept.cumsum() - kept)[long, None] + np.arange(width), chosen])
            examples.put_(*send(torch.from_numpy(update), examples.device))
        rows, labelled = examples, _rows(examples, index)
        if self.rows is not None:
            distinct = np.unique(self.rows[examples.numpy()], return_inverse=True)
            rows, places = map(torch.from_numpy, distinct)
            index = _rows(places, index)

        device, dtype = self.inputs.device, self.labels.dtype
        real, labelled = send(mask, device).to(dtype), send(labelled, device)
        weights = torch.from_numpy(weight * np.maximum(lengths / width, 1)).to(dtype)
        batch = Batch(
            inputs=_rows(self.inputs, send(rows, device)),
            index=send(index, device),
            labels=_rows(self.labels, labelled) * real,
            mask=real,
            weight=send(weights, device),
            tasks=send(torch.from_numpy(tasks), device),
            extras={name: _rows(extra, labelled) for name, extra in self.extras.items()},
        )
        return batch, examples

    def _on_host(self, starts: Indices, counts: Indices, width: int) -> tuple[Tensor, ...]:
        """The tasks' first examples; each slot's place among those; and which slots are filled."""
        firsts, within = counts.cumsum() - counts, np.arange(width)
        mask = within < counts[:, None]
        examples = self.order[(starts[:, None] + within)[mask]]
        index = np.minimum(firsts[:, None] + within, len(examples) - 1)
        return tuple(map(torch.from_numpy, (examples, index, mask)))

    def _on_device(self, starts: Indices, counts: Indices, width: int) -> tuple[Tensor, ...]:
        """As `_on_host`, with no wait for the device."""
        device, firsts, total = self.inputs.device, counts.cumsum() - counts, int(counts.sum())
        by_task = torch.from_numpy(np.stack([counts, firsts, starts - firsts]))
        count, first, skipped = send(by_task, device)
        places = skipped.repeat_interleave(count, output_size=total)
        examples = self._order.take(places.add_(torch.arange(total, device=device)))
        within = torch.arange(width, device=device)
        return examples, (first[:, None] + within).clamp_(max=total - 1), within < count[:, None]

    @cached_property
    def _order(self) -> Tensor:
        return torch.from_numpy(self.order).to(self.inputs.device)

    def _subsample(
        self, starts: Indices, lengths: Indices, width: int, rng: np.random.Generator
    ) -> Indices:
        """[tasks, width] examples, at a cost that does not grow with the lengths."""
        if self.rows is None:
            within = np.stack([rng.choice(length, width, replace=False) for length in lengths])
            return self.order[starts[:, None] + within]
        # The same stretch of one ranking of the rows, so that tasks choose mostly the same ones.
        within = (rng.random() * lengths[:, None]).astype(np.int64) + np.arange(width)
        return self._ranked[starts[:, None] + within % lengths[:, None]]

    @cached_property
    def _ranked(self) -> Indices:
        """`order`, with each task's examples in a random order of the rows that all share."""
        ranks = _scramble(self.rows_of(self.order).astype(np.uint64))
        return self.order[np.lexsort((ranks, self.owners))]

    def input_hashes(self) -> NDArray[np.uint64]:
        """Of each row."""
        return row_hashes(self.inputs)

    def input_norms(self) -> NDArray[np.float32]:
        """Each row's length as a vector."""
        return self.inputs.norm(dim=1).numpy()

    def digests(self) -> Indices:
        """A 64-bit fingerprint of each task's examples. Digests add when examples are pooled."""
        return self.sums(self.example_digests())

    def sums(self, numbers: Indices) -> Indices:
        """For each task, of a number for each example in `order`."""
        totals = np.concatenate([np.zeros(1, np.int64), numbers.cumsum()])
        return totals[self.offsets[1:]] - totals[self.offsets[:-1]]

    def example_digests(self) -> Indices:
        """Of each example in `order`."""
        rows, hashes = self.input_hashes(), _scramble(_bits(self.labels)[self.order] + np.uint64(1))
        for name in [*filter(self.extras.__contains__, RULES), *group_keys(self.extras)]:
            hashes = _scramble(hashes + _bits(self.extras[name])[self.order])
        return _scramble(hashes + _scramble(rows[self.rows_of(self.order)])).view(np.int64)


def row_hashes(inputs: Tensor) -> NDArray[np.uint64]:
    """64 bits for each row. Zeros at its end make no difference."""
    width = inputs.shape[1]
    chunks = inputs.split(max(_HASHED_NUMBERS // max(width, 1), 1))
    return np.concatenate([_bits(chunk) @ _multipliers(width) for chunk in chunks])


@lru_cache(maxsize=8)
def _multipliers(width: int) -> NDArray[np.uint64]:
    return _scramble(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)


def _rows(values: Tensor, index: Tensor) -> Tensor:
    """values[index]. On a small batch NumPy takes a third of torch's time."""
    if values.is_cpu and values.is_contiguous():  # or `take` would copy them all
        return torch.from_numpy(values.numpy().take(index.numpy(), axis=0))
    return values.index_select(0, index.flatten()).unflatten(0, index.shape)


def _bits(values: Tensor) -> NDArray[np.uint64]:
    return (values.cpu().float() + 0.0).numpy().view(np.uint32).astype(np.uint64)  # -0.0 is 0.0


def _scramble(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser. Saved digests depend on it, so it cannot come from a library."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
