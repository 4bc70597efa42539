import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from ldr.data.batching import BatchStream
from ldr.ragged.buckets import sweep
from ldr.ragged.tasks import Tasks
from tests.support import ragged

LENGTHS = np.random.default_rng(0).integers(1, 200, 300)


def test_a_batch_holds_exactly_its_tasks_rows():
    owners = np.array([2, 0, 2, 2, 0, 3])
    tasks = Tasks.group(torch.arange(6.0)[:, None], 10 + torch.arange(6.0), owners, 4)
    batch, rows = tasks.batch(np.array([2, 0]))
    assert tasks.lengths.tolist() == [2, 0, 3, 1]
    assert rows.tolist() == batch.inputs.flatten().tolist() == [0, 2, 3, 1, 4]
    assert batch.labels.tolist() == [[10, 12, 13], [11, 14, 0]]
    assert (batch.inputs[batch.index][..., 0] * batch.mask).tolist() == [[0, 2, 3], [1, 4, 0]]


def test_each_pass_visits_every_task_once_in_a_new_order_with_little_padding():
    stream = BatchStream(ragged(LENGTHS), batch_rows=1024, task_rows=4096, seed=0)
    batches = [stream.batch(i) for i in range(2 * stream.per_pass)]
    first, second = torch.cat([batch.tasks for batch in batches]).view(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(300)) and first != second
    assert sum(batch.mask.numel() for batch in batches) < 1.2 * 2 * LENGTHS.sum()


def test_one_huge_task_neither_pads_the_others_nor_is_read_whole():
    stream = BatchStream(ragged([3] * 100 + [50_000]), batch_rows=512, task_rows=1000, seed=0)
    batches = [stream.batch(i) for i in range(2 * stream.per_pass)]
    assert {batch.mask.shape for batch in batches} == {(100, 3), (1, 1000)}
    one, other = (batch for batch in batches if len(batch.tasks) == 1)
    assert len(one.inputs.unique(dim=0)) == 1000 and not torch.equal(one.inputs, other.inputs)
    weighted = [float(batch.weight @ batch.mask.sum(1)) for batch in batches]
    assert np.mean(weighted) == pytest.approx(50_300)


def test_a_stream_continues_from_its_count():
    tasks = ragged(LENGTHS)
    whole, resumed = (BatchStream(tasks, 1024, 50, seed=3) for _ in range(2))
    resumed.count = 17
    for a, b in zip(list(whole)[17:], resumed, strict=False):
        assert torch.equal(a.inputs, b.inputs)


def test_a_sweep_leaves_out_empty_tasks_and_bounds_the_tasks_in_a_batch():
    groups = sweep(np.array([0] + [1] * 100), slots=64, narrowest=8)
    assert sorted(np.concatenate(groups)) == list(range(1, 101))
    assert max(map(len, groups)) <= 8 and sweep(np.array([0]), 64) == []


def test_digests_ignore_row_order_and_notice_a_changed_label():
    tasks = ragged([5, 5])
    shuffled = Tasks(
        tasks.inputs, tasks.labels, tasks.order[[4, 2, 3, 1, 0, 5, 6, 7, 8, 9]], tasks.offsets
    )
    before = tasks.digests()
    assert (shuffled.digests() == before).all()
    tasks.labels[tasks.order[0]] += 1
    assert (tasks.digests() == before).tolist() == [False, True]


def test_long_tasks_that_share_rows_draw_the_same_ones_and_each_as_often():
    rows = np.tile(np.arange(50), 3)
    tasks = Tasks.group(torch.arange(50.0)[:, None], torch.ones(150), np.arange(150) // 50, 3, rows)
    stream = BatchStream(tasks, batch_rows=10, task_rows=10, seed=0)
    drawn = torch.stack([stream.batch(i).inputs.flatten() for i in range(1000)])
    assert drawn.shape == (1000, 10)
    assert (drawn.flatten().long().bincount() - 200).abs().max() < 50


def test_a_batch_is_assembled_on_the_device_that_holds_the_rows():
    """A meta tensor has no values, so the host cannot have waited for any."""
    stream = BatchStream(
        ragged([3, 5, 90], extras=True).to(torch.device("meta")), 200, task_rows=10, seed=0
    )
    batch = stream.batch(0)
    assert all(field.is_meta for field in tree_leaves(batch)) and batch.inputs.shape == (18, 3)
