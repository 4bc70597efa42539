"""Fine-tune a pretrained text encoder with `ldr`, and with a plain loop on the same batches.

The table is a Parquet file with the columns task, split, a label of 0 or 1, and a text. Each method
runs in a process of its own. Its time is that of training and, for `ldr`, of solving the heads.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import ldr

_RATE = 2e-5


class Encoder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name).train()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens, mask = self.model(input_ids, attention_mask)[0], attention_mask.unsqueeze(-1)
        return (tokens * mask).sum(1) / mask.sum(1)


class WithAdamW(ldr.LDRModule):
    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [
            {"params": self.backbone.parameters(), "lr": _RATE},
            {"params": self.coordinates.parameters(), "lr": 0.05},
        ]
        return torch.optim.AdamW(groups, weight_decay=0)


def loaders(given: argparse.Namespace, split: str) -> dict[str, DataLoader]:
    tokenizer = AutoTokenizer.from_pretrained(given.encoder)

    def collate(rows: list[tuple[str, int]]) -> tuple[dict[str, Tensor], Tensor]:
        texts, labels = zip(*rows, strict=True)
        tokens = tokenizer(
            list(texts), padding=True, truncation=True, max_length=given.tokens, return_tensors="pt"
        )
        return {name: tokens[name] for name in ("input_ids", "attention_mask")}, torch.tensor(
            labels
        )

    table = pd.read_parquet(given.table)
    return {
        str(task): DataLoader(
            list(zip(rows[given.text], rows["label"], strict=True)), 64, collate_fn=collate
        )
        for task, rows in table[table["split"] == split].groupby("task")
    }


def plain(encoder: Encoder, train: dict[str, DataLoader], epochs: int) -> Callable[..., Any]:
    heads = {task: nn.LazyLinear(1) for task in train}
    top = nn.ModuleList(heads.values())
    groups = [{"params": encoder.parameters(), "lr": _RATE}, {"params": top.parameters()}]
    optimiser = torch.optim.AdamW(groups, 0.01, weight_decay=0)
    for _ in range(epochs):
        for task in np.random.default_rng(0).permutation(list(train)):
            for inputs, labels in train[task]:
                optimiser.zero_grad()
                logits = heads[task](encoder(**inputs)).squeeze(1)
                nn.functional.binary_cross_entropy_with_logits(logits, labels.float()).backward()
                optimiser.step()

    @torch.no_grad()
    def predict(test: dict[str, DataLoader], folder: Path) -> Any:
        torch.save([encoder.eval().state_dict(), top.state_dict()], folder / "weights.pt")
        logits = [heads[task](encoder(**x)) for task, loader in test.items() for x, _ in loader]
        return torch.cat(logits).squeeze(1).sigmoid().numpy()

    return predict


def fit(module: ldr.LDRModule, train: dict[str, DataLoader], epochs: int) -> Callable[..., Any]:
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet["enable_model_summary"] = False
    data = ldr.TaskDataModule.from_datasets(train, batch_rows=64)
    steps = epochs * data.stream.per_pass
    Trainer(accelerator="cpu", max_steps=steps, **quiet).fit(module, data)

    def predict(test: dict[str, DataLoader], folder: Path) -> Any:
        module.fitted.save(folder)
        return module.fitted.predict(test)["prediction"].to_numpy()

    return predict


METHODS: dict[str, Callable[..., Callable[..., Any]]] = {
    "plain loop": plain,
    "ldr, AdamW": lambda encoder, *data: fit(
        WithAdamW(backbone=encoder, hyperposterior="point"), *data
    ),
    "ldr, its own Adam": lambda encoder, *data: fit(
        ldr.LDRModule(backbone=encoder, hyperposterior="point", learning_rate=0.002), *data
    ),
}


def measure(method: str, given: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    train, test, encoder = loaders(given, "train"), loaders(given, "test"), Encoder(given.encoder)
    started = time.perf_counter()
    predict = METHODS[method](encoder, train, given.epochs)
    seconds = time.perf_counter() - started
    with tempfile.TemporaryDirectory() as folder:
        found = predict(test, Path(folder))
        saved = sum(path.stat().st_size for path in Path(folder).rglob("*.*"))
    labels = np.concatenate([y for loader in test.values() for _, y in loader])
    return {
        "seconds": seconds,
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
        "saved MB": saved / 1e6,
        "encoder MB": sum(x.nbytes for x in encoder.parameters()) / 1e6,
        "test log loss": -np.log(np.where(labels == 1, found, 1 - found)).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--text", default="review")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--tokens", type=int, default=64, help="the most of a text")
    parser.add_argument("--epochs", type=int, default=3)
    given, figures = parser.parse_args(), {}
    for method in METHODS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            figures[method] = pool.apply(measure, (method, given))
    print(pd.DataFrame(figures).T.round(3).to_string())


if __name__ == "__main__":
    main()
