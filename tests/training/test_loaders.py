"""Loaders that are read afresh, streams, and inputs of several tensors or of varying shape."""

import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    get_worker_info,
)

import ldr
from tests.processes import Child
from tests.support import trainer

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(4, 12, 3, generator=GENERATOR)
Y = (X[..., 0] + 0.3 * torch.randn(4, 12, generator=GENERATOR) > 0).long()
TENSORS = {task: TensorDataset(x, y) for task, x, y in zip("abcd", X, Y, strict=True)}
ROWS = [(x, task, y) for task, rows in TENSORS.items() for x, y in rows]


class Items(Dataset):
    def __init__(self, items, transform=lambda *item: item):
        self.items, self.transform, self.reads = items, transform, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.reads += 1
        return self.transform(*self.items[index])


class Stream(IterableDataset):
    def __init__(self, make):
        self.make, self.passes = make, 0

    def __iter__(self):
        self.passes += 1
        return iter(self.make())


class Batches(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen.append(batch)


def each(make):
    return {task: make(rows) for task, rows in TENSORS.items()}


def fit(data, steps=6, callbacks=(), val=None, **settings):
    module = ldr.LDRModule(**{"draws": 2, "chains": 1} | settings)
    trainer(steps, callbacks=[*callbacks], val_check_interval=3).fit(module, data, val)
    return module


def predictions(module, data=TENSORS):
    return pd.concat(trainer(1).predict(module, data))["prediction"].to_numpy()


def noisy(x, y):
    return x + torch.rand(()) + np.random.rand() + random.random(), y  # noqa: NPY002


@pytest.fixture(scope="module")
def from_tensors():
    return fit(TENSORS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: each(Items),
        lambda: each(lambda rows: DataLoader(Items(rows), 5, shuffle=True, drop_last=True)),
        lambda: each(lambda rows: Stream(lambda: (rows[i] for i in range(12)))),
        lambda: each(lambda rows: Stream(lambda drained=iter([*rows]): drained)),  # noqa: B008
        lambda: each(lambda rows: DataLoader(Items(rows), batch_sampler=[range(5), range(5, 12)])),
        lambda: each(
            lambda x: DataLoader(x, batch_sampler=BatchSampler(RandomSampler(x), 5, True))
        ),
        lambda: DataLoader(ROWS, 7),
        lambda: DataLoader(Items(ROWS), 7, shuffle=True),
        lambda: Stream(lambda: ROWS),
    ],
    ids=[
        "datasets",
        "loaders",
        "streams",
        "drained",
        "batches",
        "dropping",
        "list",
        "lone",
        "lone stream",
    ],
)
def test_every_kind_of_source_gives_the_model_of_plain_tensors(make, from_tensors):
    module = fit(make(), val=make())
    assert module.fitted.tasks["digest"].equals(from_tensors.fitted.tasks["digest"])
    assert np.array_equal(predictions(module, make()), predictions(from_tensors))
    assert np.array_equal(module.fitted.predict(make())["prediction"], predictions(from_tensors))


def test_augmentation_is_drawn_at_every_visit_and_from_the_seed_alone():
    def run():
        fit(each(lambda rows: Items(rows, noisy)), callbacks=[batches := Batches()])
        return [float(batch.inputs.sum()) for batch in batches.seen]

    state = random.getstate(), torch.get_rng_state()
    first = run()
    assert state[0] == random.getstate() and state[1].equal(torch.get_rng_state())
    random.seed(5), np.random.seed(5), torch.manual_seed(5)  # noqa: NPY002
    assert len(set(first)) == 6 and run() == first


def test_plain_tensors_and_read_once_are_not_read_again():
    once = each(Items)
    fit(ldr.TaskDataModule.from_datasets(once, read_once=True))
    assert once["a"].reads == 12
    plain = ldr.TaskDataModule.from_datasets(each(lambda rows: DataLoader(rows, 4)))
    assert plain.dataset.train.inputs.equal(X.flatten(0, 1))
    with pytest.raises(ldr.LDRError, match="from_datasets"):
        ldr.TaskDataModule(TENSORS)


def stamped(items):
    x, y = torch.utils.data.default_collate(items)
    return torch.full_like(x, get_worker_info().id), y


def test_a_loaders_workers_and_collation_make_every_batch(caplog):
    loader = DataLoader(Items(TENSORS["a"]), 6, num_workers=2, collate_fn=stamped)
    fit({"a": loader}, steps=2, callbacks=[batches := Batches()])
    assert [batch.inputs[:, 0].tolist() for batch in batches.seen] == [[0] * 6 + [1] * 6] * 2
    assert "persistent_workers" in caplog.text


def flipped(x, y):
    return (-x, 1 - y) if random.random() < 0.5 else (x, y)


def sorting(items):
    return torch.utils.data.default_collate(sorted(items, key=lambda item: float(item[0][1])))


EXACT = [(x, task, int(x[0] > 0)) for x, task, _ in ROWS]


@pytest.mark.parametrize(
    "data",
    [
        {"a": Items([(x, y) for x, _, y in EXACT], flipped)},
        Stream(lambda: random.sample(EXACT, len(EXACT))),
        DataLoader(EXACT, 10, collate_fn=sorting),
    ],
    ids=["changed labels", "shuffled stream", "sorting collation"],
)
def test_a_row_keeps_its_own_label_and_task(data):
    fit(data, callbacks=[batches := Batches()])
    for batch in batches.seen:
        inputs = batch.inputs[batch.index]
        assert (inputs[..., 0] > 0).float().equal(batch.labels)
        own = {frozenset(x[:, 0].abs().tolist()) for x in inputs}
        assert len(own) == 1 or own == {frozenset(x[:, 0].abs().tolist()) for x in X}


def test_reloading_the_loaders_is_refused():
    with pytest.raises(ldr.LDRError, match="cannot be reloaded"):
        trainer(1, reload_dataloaders_every_n_epochs=1).fit(ldr.LDRModule(), TENSORS)


def test_a_stream_is_read_in_every_pass_and_must_keep_its_length():
    stream = Stream(lambda: ROWS)
    fit(stream)
    assert stream.passes >= 6
    shrinking = Stream(lambda: ROWS[shrinking.passes :])
    with pytest.raises(ldr.LDRError, match=r"other rows than when.*read_once=True"):
        fit(shrinking)


@pytest.mark.parametrize("kind", [Items, lambda rows, f: Stream(lambda: (f(*x) for x in rows))])
def test_augmented_data_resumes_exactly(kind):
    data = each(lambda rows: kind([*rows], noisy))
    keeper = ModelCheckpoint("saved", "{step}", every_n_train_steps=4, save_top_k=-1)
    whole, resumed = (ldr.LDRModule(draws=2, chains=1) for _ in range(2))
    trainer(7, callbacks=[keeper], enable_checkpointing=True).fit(whole, data)
    trainer(7).fit(resumed, data, ckpt_path="saved/step=4.ckpt")
    assert np.array_equal(predictions(whole), predictions(resumed))


def test_streamed_classes_and_held_out_tasks_match_those_in_memory():
    labelled = [(x, int(x.argmax())) for x, _, _ in ROWS]
    found = []
    for read_once in (True, False):
        data = ldr.TaskDataModule.from_datasets(
            Items(labelled), Items(labelled[:9]), classes="label", read_once=read_once
        )
        model = fit(data).fitted
        tasks = ldr.TaskDataModule.from_datasets(each(Items), holdout_tasks=1, read_once=read_once)
        curve = tasks.holdout_curve(fit(tasks).fitted)["log_loss"]
        found.append([*model.predict(Items(labelled))["prediction"], *curve])
    assert found[0] == found[1]


class Words(nn.Module):
    """The mean embedding of the tokens that are no padding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 3)

    def forward(self, ids, mask=None):
        assert ids.dtype == torch.long and (mask is None or mask.dtype == torch.bool)
        mask = (ids > 0 if mask is None else mask).unsqueeze(-1)
        return (self.embedding(ids) * mask).sum(1) / mask.sum(1)


class WholeDict(Words):
    def forward(self, batch):
        return super().forward(batch["ids"], batch["mask"])


def sentences(rows, longest):
    """The label says whether the tokens are high."""
    lengths = torch.randint(1, longest + 1, (rows,)).tolist()
    return [(torch.randint(1, 10, (n,)) + 10 * (i % 2), i % 2) for i, n in enumerate(lengths)]


def padding(form):
    def collate(items):
        ids, labels = zip(*items, strict=True)
        return form(pad_sequence(list(ids), batch_first=True), torch.tensor(labels))

    return lambda items: DataLoader(items, 8, collate_fn=collate)


@pytest.mark.parametrize("hyperposterior", ["sampled", "point"])
@pytest.mark.parametrize(
    ("backbone", "loader"),
    [
        (Words, padding(lambda ids, y: ({"ids": ids, "mask": ids > 0}, y))),
        (WholeDict, padding(lambda ids, y: {"ids": ids, "mask": ids > 0, "labels": y})),
        (Words, padding(lambda ids, y: ((ids, ids > 0), y))),
        (Words, padding(lambda ids, y: (ids, y))),
        (Words, Items),
        (Words, lambda items: padding(lambda *pair: pair)(Stream(lambda: items))),
    ],
    ids=["dict", "whole dict", "tuple", "tensor", "unpadded", "stream"],
)
def test_padded_inputs_learn_and_predict_longer_rows(backbone, loader, hyperposterior):
    train = {task: loader(sentences(16, 3)) for task in "ab"}
    settings = {"hyperposterior": hyperposterior} | {"draws": 24}
    module = fit(train, 30, val=train, backbone=backbone(), **settings)
    module.fitted.save("run")
    model, longer = ldr.load("run", backbone()), sentences(20, 9)
    found = model.predict({"a": loader(longer)})["prediction"]
    assert ((found > 0.5) == [label for _, label in longer]).mean() >= 0.9
    alone = [model.predict({"a": loader([row])})["prediction"].item() for row in longer[:3]]
    np.testing.assert_allclose(alone, found[:3], atol=1e-6)
    np.testing.assert_allclose(predictions(module, {"a": loader(longer)}), found, atol=1e-6)
    assert model.adapt({"new": loader(longer)}).tasks["rows"].tolist() == [16, 16, 20]


def test_the_backbone_gets_each_batch_as_it_was_padded():
    shapes, backbone = set(), Words()
    backbone.register_forward_pre_hook(lambda module, given: shapes.add(tuple(given[0].shape)))
    items = [(torch.ones(n, dtype=torch.long), n % 2) for n in [1, 2] * 4 + [7, 4]]
    batches = Batches()
    module = fit({"a": padding(lambda ids, y: (ids, y))(items)}, 6, [batches], backbone=backbone)
    assert shapes == {(3, 2), (8, 2), (2, 7)}  # the first is a trial
    assert module(torch.ones(5, 11, dtype=torch.long)).shape == (5, 3)
    assert module(batches.seen[0]).shape == (10, 3)
    with pytest.raises(ldr.LDRError, match="a whole training batch"):
        module(batches.seen[0].inputs)


def test_a_dict_of_fixed_shapes_is_its_tensors_side_by_side(from_tensors):
    def split(x, y):
        return {"first": x[0], "others": x[1:]}, y

    data = each(lambda rows: Items(rows, split))
    module = fit(data)
    assert np.array_equal(predictions(module, data), predictions(from_tensors))
    with pytest.raises(ldr.LDRError, match=r"\[3\], but the model takes a dict of 'first'"):
        predictions(module, TENSORS)
    with pytest.raises(ldr.LDRError, match="trained on one tensor"):
        predictions(from_tensors, data)


SEEN = Counter()


class Frozen(nn.Module):
    """Unit-length embeddings, times a scale."""

    def __init__(self, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 16), nn.Dropout(), nn.BatchNorm1d(16))
        self.scale = scale
        self.requires_grad_(False)

    def forward(self, x):
        SEEN.update(x[:, 0].tolist())
        return self.scale * nn.functional.normalize(self.layers(x) + 1)


@pytest.mark.parametrize("hyperposterior", ["sampled", "point"])
@pytest.mark.parametrize("source", [lambda rows: rows, Items])
def test_a_frozen_encoder_runs_once_on_a_row(source, hyperposterior):
    SEEN.clear()
    data = each(source)
    fit(data, 20, val=data, backbone=Frozen(), hyperposterior=hyperposterior, chains=2, draws=24)
    assert {SEEN[x] for x in X[..., 0].flatten().tolist()} == {1}


def test_a_frozen_encoders_scale_makes_no_difference_and_is_saved():
    modules = [fit(TENSORS, 60, backbone=Frozen(x), direct_inputs=0) for x in (1e-3, 1.0, 20.0)]
    small, unit, large = map(predictions, modules)
    np.testing.assert_allclose(small, unit, atol=2e-3)
    np.testing.assert_allclose(large, unit, atol=2e-3)
    assert -np.log(np.where(Y.flatten(), unit, 1 - unit)).mean() < 0.5
    modules[2].fitted.save("run")
    assert np.array_equal(ldr.load("run", Frozen(20.0)).predict(TENSORS)["prediction"], large)


def test_a_frozen_encoder_sees_each_augmented_row_and_cannot_be_unfrozen():
    SEEN.clear()
    fit(each(lambda rows: Items(rows, noisy)), backbone=Frozen())
    assert len(SEEN) >= 6 * 47

    class Unfreeze(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.backbone.requires_grad_(True)

    with pytest.raises(ldr.LDRError, match="cannot be frozen or unfrozen"):
        fit(TENSORS, callbacks=[Unfreeze()], backbone=Frozen(), hyperposterior="point")


CAP, WIDTH, TASKS = 200 << 20, 1 << 14, 300


class Large(IterableDataset):
    def __init__(self, tasks):
        self.tasks = tasks

    def __iter__(self):
        for task in self.tasks:
            for row in np.random.default_rng(task).random((32, WIDTH), np.float32):
                item = row, task, int(row[0] > 0.5)
                yield item if len(self.tasks) > 1 else item[::2]


class First(nn.Linear):
    def forward(self, x):
        return super().forward(x[:, :2] - 0.5)


def under_a_cap(lone):
    import resource

    def run(tasks):
        data = DataLoader(Large(range(tasks)), 32) if lone else [Large([x]) for x in range(tasks)]
        module = fit(data, 50, backbone=First(2, 2), hyperposterior="point", draws=24)
        return module, trainer(1).test(module, data, verbose=False)[0]

    run(2)  # which loads the libraries
    with Path("/proc/self/status").open() as status:
        used = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (used + CAP, used + CAP))
    module, scores = run(TASKS)
    assert module.fitted.tasks["rows"].sum() * WIDTH * 4 == 3 * CAP and scores["test/auc"] > 0.95


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
@pytest.mark.parametrize("lone", [False, True])
def test_data_of_three_times_a_memory_cap_trains_under_it(lone):
    status, printed = Child(under_a_cap, lone).ended()
    assert status == 0, printed
