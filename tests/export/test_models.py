"""Every kind of model either gives the answers of `predict`, or is refused with the reason."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import ldr
from ldr.data.encoding.pretrained import Pretrained
from ldr.data.encoding.text import Text
from ldr.errors import LDRError
from ldr.export import refusals, write_onnx
from ldr.nn.store import HeadStore
from tests.export.support import Exported, assert_same, trained
from tests.support import ROOT, fitted, grouped, table, trainer

RELEASED = ROOT / "tests/released/d284daf"


@pytest.mark.parametrize(
    "settings",
    [
        {"sharing": "soft"},
        {"sharing": "none"},
        {"features": 0, "hidden": None},
        {"direct_inputs": 0, "hyperposterior": "point"},
        {"backbone": "mlp"},
    ],
    ids=str,
)
def test_kinds_of_network(settings):
    model = trained(table(6, numeric=True), **settings)
    Exported(model).assert_matches(table(8, 5, numeric=True), 1e-4)


def test_one_with_no_features():
    frame = table(6)[["task", "label"]]
    Exported(trained(frame, features=None, hidden=None)).assert_matches(table(8, 2))


def test_groups_grids_and_selected_inputs():
    frame, _ = grouped(tasks=16, rows=40, items=6, schools=4)
    rng = np.random.default_rng(0)
    frame = frame.assign(noise=rng.normal(size=len(frame)), age=rng.integers(20, 60, len(frame)))
    frame["label"] += 4 * ((frame["age"] > 40) ^ (frame["x"] > 0))
    frame = frame[["noise", *frame.columns.drop("noise")]]
    model = trained(frame, {"groups": ["item", "school"]}, direct_inputs=1, grids=2)
    assert model.network.effects.grids and model.network.selected
    rows = frame[::4].copy()
    rows.loc[::12, "item"], rows.loc[::20, "task"], rows.loc[::28, "school"] = 99, 99, 99
    assert not Exported(model).assert_matches(rows)["known_level_item"].all()


def test_an_adapted_model_whose_new_task_has_its_own_units():
    new = table(1, numeric=True).assign(task="vast", label=lambda rows: 1000 * rows["label"])
    model = fitted(numeric=True).adapt(pd.concat([new, table(2, numeric=True, seed=1)]))
    assert [*model.schema.likelihood.own] == ["vast"]
    Exported(model).assert_matches(pd.concat([new, table(14, 2)]), 1e-4)


def test_a_wide_table():
    frame = table(3, numeric=True).drop(columns="task")
    frame = frame.assign(a=frame.pop("label"), b=frame["x1"].where(frame["x2"] > -1) / 100)
    assert "std_b" in Exported(trained(frame, {"labels": ["a", "b"]})).assert_matches(frame)


def test_classes_of_images():
    rng = np.random.default_rng(0)
    rows = {"kind": np.resize(["cat", "dog", "1"], 42), "x": rng.integers(0, 255, (42, 8, 8, 3))}
    rows["x"][::3, :4] = 0
    model = trained(rows, {"classes": "kind"}, draws=2)
    assert model.network.encoder.kind == "conv"
    assert len(set(Exported(model).assert_matches(rows, 1e-4)["task"])) > 1


def test_an_array_with_missing_values_beside_columns():
    frame = table(4)
    rows = {name: frame[name].to_numpy() for name in ("task", "colour", "label")}
    rows["x"] = frame[["x1", "x2"]].to_numpy(copy=True)
    rows["x"][::5, 0], rows["x"][1, 1] = np.nan, 300
    Exported(trained(rows)).assert_matches(rows)


@pytest.mark.parametrize("task", [None, 0])
def test_an_estimators_model(task):
    frame = table(4, numeric=True)
    x = np.c_[np.arange(len(frame)) % 4, frame[["x1", "x2"]]]
    model = (
        ldr.LDRRegressor(task_column=task, max_steps=6, solver="torch")
        .fit(x, frame["label"])
        .model_
    )
    rows = pd.DataFrame(x).add_prefix("x")
    assert_same(Exported(model)(rows), model.predict(x))


@pytest.mark.parametrize("name", ["classifier", "regressor"])
def test_models_of_the_first_release(name):
    model = pickle.loads((RELEASED / f"{name}.pickle").read_bytes()).model_
    Exported(model).assert_matches(pd.read_csv(RELEASED / "binary.csv"))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)

    def forward(self, tokens):
        return self.layer(self.embedding(tokens)).mean(1)


def test_a_transformer_on_token_ids():
    tokens = np.random.default_rng(0).integers(9, size=(40, 5))
    rows = {"task": np.arange(40) % 4, "tokens": tokens, "label": tokens[:, 0] > 4}
    settings = {"backbone": Tokens(), "hidden": None, "features": None, "draws": 2}
    Exported(trained(rows, {"scale_arrays": False}, **settings)).assert_matches(rows, 1e-4)


class Residual(nn.Sequential):
    def forward(self, x):
        changed = super().forward(x)
        changed += x
        return changed


def test_the_usual_layers():
    layers = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, stride=(1, 2)), nn.GroupNorm(2, 4), nn.LeakyReLU(inplace=True)),
        Residual(nn.Conv2d(4, 4, 3, padding="same"), nn.BatchNorm2d(4), nn.ELU()),
        *(nn.ZeroPad2d((1, 0, 0, 2)), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d((3, 2))),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(24, 3), nn.GELU("tanh"), nn.Hardtanh(-0.1, 0.2)),
    )
    images = np.random.default_rng(0).normal(size=(40, 1, 8, 9))
    rows = {"task": np.arange(40) % 4, "x": images, "label": images[:, 0, 0, 0] > 0}
    model = trained(rows, backbone=layers, hidden=None, features=None, draws=2)
    Exported(model).assert_matches(rows, 1e-4)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(5, 3).requires_grad_(False)

    def forward(self, x):
        return self.function(self.layer(x))


@pytest.fixture(scope="module")
def frozen():
    return trained(table(4), backbone=Applying(nn.functional.silu), hidden=None, features=None)


def test_a_frozen_backbone(frozen):
    Exported(frozen).assert_matches(table(5, 4), 1e-4)


def overwriting(x):
    x[:, 0] = x[:, 1]
    return x


def through_a_view(x):
    x[:, 0].mul_(2)
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.fft.fft(x).real, "uses the operator _fft"),
        (lambda x: x if x.sum() > 0 else -x, "reads the values"),
        (lambda x: torch.from_numpy(np.sin(x.numpy())), "reads the values"),
        (overwriting, "in place"),
        (through_a_view, "in place"),
        (lambda x: x + torch.rand(x.shape), "random numbers"),
    ],
)
def test_a_backbone_that_cannot_be_recorded_is_refused(frozen, monkeypatch, function, reason):
    monkeypatch.setattr(frozen.network.encoder.module, "function", function)
    with pytest.raises(LDRError, match=f"Applying cannot be exported.*{reason}"):
        write_onnx(frozen, "model.onnx")
    assert [*Path().iterdir()] == []


class Pair(nn.Module):
    def forward(self, left, right):
        return left * right


def test_a_backbone_of_several_tensors_is_refused():
    x = torch.randn(40, 2, 3)
    samples = [({"left": a, "right": b}, int(a[0] > 0), i % 4) for i, (a, b) in enumerate(x)]
    module = ldr.LDRModule(backbone=Pair(), solver="torch", draws=2, chains=1)
    trainer(3).fit(module, torch.utils.data.DataLoader(samples, batch_size=40))
    with pytest.raises(LDRError, match=r"Pair takes .*single tensor of a fixed shape"):
        write_onnx(module.fitted, "model.onnx")


def test_text_columns_are_refused_by_name():
    model = fitted()
    notes = Text("notes", object.__new__(Pretrained), [0], [[1]], 1.0, 0.0)
    model = replace(model, schema=replace(model.schema, features=[notes]))
    with pytest.raises(LDRError, match="'notes' through a pretrained text encoder"):
        write_onnx(model, "model.onnx")


def test_a_model_past_the_size_limit_is_refused_before_its_heads_are_read():
    model = fitted()
    vast = HeadStore(model.heads.sizes, 10**6, 1, [pytest.fail])
    with pytest.raises(
        LDRError, match=r"1,000,000 draws it needs \d.\d+ GB, and ONNX's size limit"
    ):
        write_onnx(replace(model, heads=vast), "model.onnx")


def test_the_size_of_all_that_is_not_heads_counts_too(monkeypatch):
    write_onnx(fitted(), "model.onnx")
    written = Path("model.onnx").read_bytes()
    monkeypatch.setattr(refusals, "LARGEST_FILE", len(written) - 1)
    with pytest.raises(LDRError, match="size limit"):
        write_onnx(fitted(), "model.onnx", level=0.5)
    assert Path("model.onnx").read_bytes() == written
