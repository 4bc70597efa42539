"""The default length of a run."""

from types import SimpleNamespace

import pytest
from torch import nn

import ldr
from ldr.training import defaults
from tests.support import network, table


def stream(rows, per_pass):
    return SimpleNamespace(per_pass=per_pass, tasks=SimpleNamespace(labels=range(rows)))


@pytest.mark.parametrize(
    ("rows", "per_pass", "steps"),
    [
        (240, 1, 1300),
        (10_000, 5, 2000),
        (16_000, 8, 2600),
        (16_000, 250, 2600),
        (100_000, 32, 1920),
        (200_000, 32, 1300),
        (16_000_000, 1954, 19_540),
    ],
)
def test_a_run_is_longer_where_batches_are_noisy_and_cheap(rows, per_pass, steps):
    assert defaults.steps(stream(rows, per_pass), network(20, 32, 8, 20)) == steps


@pytest.mark.parametrize(
    ("model", "steps"),
    [
        (network(20, 32, 8, sharing="soft"), 1300),
        (network(20, 32, 8, sharing="none"), 1300),
        (network(20, 0, 0, 20), 1300),
        (network(1024, 32, 8), 1300),
        (network(20, 32, 8, likelihood="student"), 2100),
    ],
    ids=["soft", "none", "linear", "many inputs", "student"],
)
def test_other_models_keep_the_likelihoods_length(model, steps):
    assert defaults.steps(stream(16_000, 8), model) == steps


@pytest.mark.parametrize(
    ("backbone", "steps"), [(None, 2600), ("mlp", 1300), (nn.Linear(5, 2), 1300)]
)
def test_a_backbone_gets_no_longer_run(backbone, steps):
    data = ldr.TaskDataModule(table(), batch_rows=15)
    model = ldr.LDRModule(backbone=backbone).architecture_for(data)
    assert defaults.steps(data.stream, model) == steps


def test_classes_get_no_longer_run():
    rows = table(40).drop(columns="label")
    data = ldr.TaskDataModule(rows, classes="task", batch_rows=16)
    assert data.stream.per_pass > 8
    assert defaults.steps(data.stream, ldr.LDRModule().architecture_for(data)) == 1300
