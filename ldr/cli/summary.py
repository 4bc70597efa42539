"""What `ldr train` says about the table that it read and the model that it made."""

import pandas as pd

from ldr import launcher
from ldr.cli.settings import Train
from ldr.cli.terminal import item
from ldr.data.array_input import ArrayInput
from ldr.data.corpus import Corpus
from ldr.data.features import Category
from ldr.data.labels import BinaryLabel
from ldr.data.schema import Feature
from ldr.errors import listing
from ldr.fitted.model import FittedModel


def data(corpus: Corpus, source: str | None) -> None:
    source = source or next(iter(corpus.splits.values())).table.source
    counts = [
        f"{len(rows.table):,} {name.replace('all', 'train')}"
        for name, rows in corpus.splits.items()
    ]
    skipped = f"; skipped {corpus.unlabelled:,} with no label" if corpus.unlabelled else ""
    item("Read", f"{source}: {', '.join(counts)} rows{skipped}")
    fewest, most = corpus.train.lengths.min(), corpus.train.lengths.max()
    sizes = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
    item("Tasks", f"{len(corpus.train):,}, with {sizes} training rows each")
    if len(corpus.holdout):
        item("", f"{corpus.holdout.tasks.nunique():,} more are held out")

    label, roles = corpus.schema.label, corpus.schema.roles
    name = f"each of {listing(roles.labels, 3)}" if roles.labels else repr(roles.label)
    if roles.layout == "classes":
        item("Label", f"each class in {roles.classes!r} is a task, against the other classes")
    elif isinstance(label, BinaryLabel):
        share = float(corpus.train.labels.mean())
        item("Label", f"{name} is Bernoulli; {label.positive!r} is positive ({share:.1%} of rows)")
    else:
        item("Label", f"{name} is Gaussian; mean {label.centre:.4g}, s.d. {label.scale:.4g}")

    kinds: dict[str, list[str]] = {}
    for feature in corpus.schema.features:
        kinds.setdefault(_kind(feature), []).append(feature.name)
    for column, reason in corpus.left_out.items():
        kinds.setdefault(f"left out as {reason}", []).append(column)
    lines = [f"{len(names):,} {kind}: {listing(names, 6)}" for kind, names in kinds.items()]
    for number, line in enumerate(lines or ["none"]):
        item("" if number else "Features", line)


def model(fitted: FittedModel, config: Train, seconds: float) -> None:
    shape = fitted.inference.architecture
    network = f"LDR {shape.inputs}-{shape.hidden}-{shape.features}" if shape.features else "no LDR"
    if backbone := shape.backbone:
        network = f"LDR {backbone.name} {'x'.join(map(str, backbone.shape))}-{shape.features}"
    heads = f"{fitted.inference.posterior} heads of {shape.head_size} weights"
    draws = f"{fitted.heads.draws} draws" if fitted.heads.draws > 1 else "one draw"
    item("Model", f"{network}, sharing {shape.sharing}, {heads}, {draws}")
    steps, device = config.trainer.max_steps, config.trainer.accelerator
    device += f" x {size}" if (size := launcher.place().size) > 1 else ""
    item("Trained", f"{steps:,} steps on {device}, in {seconds:.0f} s")


def holdout(curve: pd.DataFrame) -> None:
    ways = f", told apart {curve['ways'].iloc[0]} at a time" if "ways" in curve else ""
    item("Holdout", f"{curve['tasks'].iloc[0]:,} tasks that training never saw{ways}")
    for point in curve.to_dict("records"):
        error = f" +- {point['stderr']:.3f}" if point["tasks"] > 1 else ""
        accuracy = f", accuracy {point['accuracy']:.3f}" if ways else ""
        loss = f"log loss {point['log_loss']:.3f}{error}"
        item("", f"{point['examples']:>3} examples: {loss}{accuracy}")


def _kind(feature: Feature) -> str:
    if isinstance(feature, ArrayInput):
        return f"array of {' x '.join(map(str, feature.shape))}"
    if isinstance(feature, Category):
        return "also read as codes" if feature.coded else "categorical"
    return "dated" if feature.date_format else "numeric"
