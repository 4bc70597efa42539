"""A stock Trainer, fed by the user's own Datasets and DataLoaders."""

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import ldr
from ldr.data.io.loaders import read_samples
from tests.support import table, trainer

FRAME = table(tasks=5)


def datasets(split):
    return {
        task: TensorDataset(
            torch.tensor(rows[["x1", "x2"]].values).float(), torch.tensor(rows["label"].values)
        )
        for task, rows in FRAME[FRAME["split"] == split].groupby("task")
    }


TRAIN, TEST = datasets("train"), datasets("test")


def network():
    return nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Tanh())


def module(**settings):
    return ldr.LDRModule(draws=2, chains=1, **settings)


def predict(subject, data=TEST, **options):
    return pd.concat(trainer(1).predict(subject, data, **options))


def test_a_loader_stands_for_its_whole_sample_however_it_batches():
    class Theirs(lightning.LightningDataModule):
        def train_dataloader(self):
            return {k: DataLoader(x, 4, shuffle=True, drop_last=True) for k, x in TRAIN.items()}

    answers = []
    for data in (TRAIN, Theirs(), ldr.TaskDataModule.from_datasets(TRAIN)):
        trainer(5).fit(subject := module(), data)
        assert subject.fitted.tasks["rows"].tolist() == [15] * 5
        answers.append(predict(subject))
    assert answers[0].equals(answers[1]) and answers[0].equals(answers[2])
    subset = DataLoader(TRAIN["t0"], 2, sampler=SubsetRandomSampler([5, 1, 3]), drop_last=True)
    assert (read_samples({"train": subset}).arrays["x"] == TRAIN["t0"][[1, 3, 5]][0].numpy()).all()


def test_fit_validate_test_and_predict_agree_also_from_lightnings_own_checkpoint():
    subject, fitter = (
        module(backbone=network()),
        trainer(8, enable_checkpointing=True, val_check_interval=4),
    )
    fitter.fit(subject, TRAIN, {task: DataLoader(rows) for task, rows in TEST.items()})
    assert fitter.callback_metrics["val/log_loss"] > 0
    path = fitter.checkpoint_callback.best_model_path
    loaded = ldr.LDRModule.load_from_checkpoint(path, backbone=network(), weights_only=True)
    answers, labels = predict(subject), FRAME.query("split == 'test'")["label"].to_numpy()
    assert answers.equals(predict(loaded)) and answers.index.tolist() == list(range(25))
    assert answers.equals(predict(module(backbone=network()), ckpt_path=path))
    assert answers.equals(
        predict(loaded, {k: TensorDataset(x.tensors[0]) for k, x in TEST.items()})
    )
    expected = -np.log(np.where(labels, answers["prediction"], 1 - answers["prediction"])).mean()
    for stage, name in ((trainer(1).validate, "val"), (trainer(1).test, "test")):
        assert stage(loaded, TEST, verbose=False)[0][f"{name}/log_loss"] == pytest.approx(expected)
    with pytest.raises(ldr.LDRError, match="custom module"):
        ldr.LDRModule.load_from_checkpoint(path)


def test_a_backbone_resumes_exactly_and_an_early_checkpoint_gets_heads_from_the_data():
    keeper = ModelCheckpoint("saved", "{step}", every_n_train_steps=6, save_top_k=-1)
    whole, resumed = module(backbone=network()), module(backbone=network())
    trainer(10, callbacks=[keeper], enable_checkpointing=True).fit(whole, TRAIN)
    trainer(10).fit(resumed, TRAIN, ckpt_path="saved/step=6.ckpt")
    assert predict(whole).equals(predict(resumed))
    early = ldr.LDRModule.load_from_checkpoint("saved/step=6.ckpt", backbone=network())
    with pytest.raises(ldr.LDRError, match="no heads yet"):
        predict(early)
    assert predict(early, ldr.TaskDataModule.from_datasets(TRAIN))["known_task"].all()


def test_a_built_in_backbone_needs_no_help_and_a_table_can_be_predicted():
    subject, fitter, data = (
        module(backbone="mlp", hidden=4, features=3),
        trainer(3),
        ldr.TaskDataModule(FRAME),
    )
    fitter.fit(subject, data)
    fitter.save_checkpoint("last.ckpt")
    loaded = ldr.LDRModule.load_from_checkpoint("last.ckpt")
    assert loaded.hparams["backbone"] == "mlp"
    for given in (data, FRAME.drop(columns="label")):
        assert predict(loaded, given).equals(subject.fitted.predict(FRAME))


def test_token_ids_reach_an_embedding_as_integers():
    tokens = torch.randint(2, 50, (60, 3))
    tokens[:, 0] = labels = torch.arange(60) % 2
    subject = module(backbone=nn.Sequential(nn.Embedding(50, 2), nn.Flatten()))
    trainer(20).fit(subject, data := [TensorDataset(tokens, labels.bool())])
    assert ((predict(subject, data)["prediction"] > 0.5) == labels.numpy()).all()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": TRAIN["t0"], "b": TensorDataset(torch.ones(2, 3), torch.ones(2))}, r"'b' has \[3\]"),
        ({"a": TensorDataset(*torch.ones(3, 2, 2))}, r"must yield \(inputs, label\)"),
        ({"a": TensorDataset(*torch.ones(2, 2, 2))}, "one label a row"),
        ({"a": DataLoader([(torch.ones(n), 1) for n in (1, 2)], 2)}, "vary in shape"),
        ({"a": [(None, 1)]}, "cannot be put into batches"),
        ({"a": [({"text": "words"}, 1)]}, "'text' is a list.*collate_fn"),
        ({"a": [({"x": 1.0}, 1)], "b": [({"y": 1.0}, 0)]}, "one form.*'x'.*'y'"),
        ({"a": [{"x": 1.0, "task": "b", "label": 1}]}, "a 'task' besides its own"),
        (DataLoader([(1.0, 2.0, "a", 1)]), r"must yield \(inputs, task, label\)"),
        ({"a": [({"x": torch.nan}, n % 2) for n in range(4)]}, "'x' holds nan"),
        ({"a": 3}, "must be a Dataset or a DataLoader"),
        (None, "Give Trainer.fit"),
    ],
)
def test_bad_data_is_explained(data, message):
    with pytest.raises(ldr.LDRError, match=message):
        trainer(1).fit(module(), data)
