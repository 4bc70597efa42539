"""What `ldr train` says about the table that it read and the model that it made."""

from ldr.cli.settings import Train
from ldr.cli.terminal import item
from ldr.data.corpus import Corpus
from ldr.data.features import Category, Feature
from ldr.data.labels import BinaryLabel
from ldr.errors import listing
from ldr.fitted.model import FittedModel


def data(corpus: Corpus, source: str | None) -> None:
    source = source or next(iter(corpus.splits.values())).source
    counts = [
        f"{len(rows):,} {name.replace('all', 'train')}" for name, rows in corpus.splits.items()
    ]
    skipped = f"; skipped {corpus.unlabelled:,} with no label" if corpus.unlabelled else ""
    item("Read", f"{source}: {', '.join(counts)} rows{skipped}")
    fewest, most = corpus.train.lengths.min(), corpus.train.lengths.max()
    sizes = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
    item("Tasks", f"{len(corpus.train):,}, with {sizes} training rows each")

    label, name = corpus.schema.label, corpus.schema.roles.label
    if isinstance(label, BinaryLabel):
        share = float(corpus.train.labels.mean())
        item(
            "Label", f"{name!r} is Bernoulli; {label.positive!r} is positive ({share:.1%} of rows)"
        )
    else:
        item("Label", f"{name!r} is Gaussian; mean {label.centre:.4g}, s.d. {label.scale:.4g}")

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
    heads = f"{fitted.inference.posterior} heads of {shape.head_size} weights"
    draws = f"{fitted.heads.draws} draws" if fitted.heads.draws > 1 else "one draw"
    item("Model", f"{network}, sharing {shape.sharing}, {heads}, {draws}")
    steps, device = config.trainer.max_steps, config.trainer.accelerator
    item("Trained", f"{steps:,} steps on {device}, in {seconds:.0f} s")


def _kind(feature: Feature) -> str:
    if isinstance(feature, Category):
        return "also read as codes" if feature.coded else "categorical"
    return "dated" if feature.date_format else "numeric"
