"""What `ldr train` says about the table that it read and the model that it made."""

import pandas as pd

from ldr import launcher
from ldr.cli.settings import Train
from ldr.cli.terminal import item
from ldr.data.dataset import TaskDataset
from ldr.data.encoding import times
from ldr.data.encoding.array import ArrayInput
from ldr.data.encoding.category import Category, Rank
from ldr.data.encoding.text import Text
from ldr.data.folds import read_times
from ldr.data.schema import Feature
from ldr.errors import listing
from ldr.fitted.convergence import Convergence
from ldr.fitted.model import FittedModel

_SHORT = 3


def data(dataset: TaskDataset, source: str | None) -> None:
    """Print how the table was understood."""
    source = source or next(iter(dataset.splits.values())).table.source
    counts = [
        f"{len(rows.table):,} {name.replace('all', 'train')}"
        for name, rows in dataset.splits.items()
    ]
    layout = dataset.schema.layout
    needs = {
        "task id": layout.missing_task == "skip",
        "weight": layout.weight,
        "trials": layout.trials,
    }
    lacking = " or no ".join(["label", *filter(needs.get, needs)])
    skipped = f"; skipped {dataset.unlabelled:,} with no {lacking}" if dataset.unlabelled else ""
    item("Read", f"{source}: {', '.join(counts)} rows{skipped}")
    if (held := dataset.schema.held_rows) and held.time and "test" in dataset.splits:
        test = dataset.splits["test"]
        first = test.rows[read_times(test, held.time).argmin()]
        cell = test.table.text(test.table.require(held.time, "")).iloc[first]
        item("", f"the test rows are the latest by {held.time!r}, from {cell!r} on")
    fewest, most = dataset.train.lengths.min(), dataset.train.lengths.max()
    sizes = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
    item("Tasks", f"{len(dataset.train):,}, with {sizes} training rows each")
    if len(dataset.holdout):
        item("", f"{dataset.holdout.tasks.nunique():,} more are held out")

    schema = dataset.schema
    item("Label", schema.layout.describe(schema.likelihood.describe(dataset.train.labels.numpy())))
    if dataset.chosen_as:
        reason = "each class is a yes-or-no task" if layout.exclusive else dataset.chosen_as
        item("", f"auto chose likelihood={schema.likelihood.name}, as {reason}")
    for role, column in layout.extra_columns.items():
        item("", f"with the {role} in {column!r}")

    for number, group in enumerate(schema.groups):
        item("" if number else "Groups", f"{group.name!r}, with {len(group.levels):,} levels")

    kinds: dict[str, list[str]] = {}
    for feature in dataset.schema.features:
        kinds.setdefault(_kind(feature), []).append(feature.name)
    for column, reason in dataset.left_out.items():
        kinds.setdefault(f"left out as {reason}", []).append(column)
    lines = [f"{len(names):,} {kind}: {listing(names, 6)}" for kind, names in kinds.items()]
    for number, line in enumerate(lines or ["none"]):
        item("" if number else "Features", line)


def model(fitted: FittedModel, config: Train, steps: int, seconds: float) -> None:
    """Print what was trained, and how long that took."""
    network = fitted.network
    heads = f"{network.inference.posterior} heads of {network.head_size} weights"
    unit = "point estimate" if config.hyperposterior.name == "point" else "draw"
    draws = f"{fitted.heads.draws} {unit}s" if fitted.heads.draws > 1 else f"one {unit}"
    item("Model", f"{network.encoder.describe()}, sharing {network.sharing.name}, {heads}, {draws}")
    features, owners = fitted.schema.features, fitted.schema.owners
    if network.selected:
        names = dict.fromkeys(features[owners[place]].name for place in network.selected)
        item("", f"the heads also see {listing(names, 6)}")
    effects, groups = network.effects, fitted.schema.groups
    places = [""] * len(effects.grids) + [f", in each {groups[i].name!r}" for i in effects.within]
    for grid, place in zip(effects.grids.grids + effects.inner.grids, places, strict=True):
        axes = (f"{features[owners[axis.inputs[0]]].name!r} ({axis.bins})" for axis in grid)
        item("", f"a grid over the bins of {' by '.join(axes)}{place}")
    for group, scale in fitted.group_scales.items():
        item("", f"the effects of {group!r} have a standard deviation of {scale:.3g}")
    device = config.trainer.accelerator
    device += f" x {size}" if (size := launcher.topology().size) > 1 else ""
    item("Trained", f"{steps:,} steps on {device}, in {seconds:.0f} s")


def convergence(check: Convergence | None, hyperposterior: str) -> None:
    """Print whether the sampler has settled."""
    if hyperposterior == "point":
        return item("Converged", "not checked for a point estimate (hyperposterior=point)")
    if not check:
        return item("Converged", "not checked, as R-hat needs at least four draws from each chain")
    answer = "yes" if check.converged else "NO, so raise trainer.max_steps"
    found = f"R-hat is {check.r_hat:.2f} between {check.compared}; the limit is {check.limit:.2f}"
    item("Converged", f"{answer}: {found}")


def short_run(fitted: FittedModel, steps: int) -> None:
    """Print that a run is far shorter than the default, since it may pass the check regardless."""
    usual = fitted.network.likelihood.training_steps
    if fitted.network.encoder.pure and _SHORT * steps < usual:
        item(
            "", f"{steps:,} steps may be too few: trainer.max_steps is by default {usual:,} or more"
        )


def stopped(config: Train, cause: str) -> None:
    """Print why training ended before its last step."""
    item("", f"{cause} ended it early, of the {config.trainer.max_steps:,} steps planned")


def holdout(curve: pd.DataFrame) -> None:
    """Print the held-out tasks' learning curve."""
    ways = f", told apart {curve['ways'].iloc[0]} at a time" if "ways" in curve else ""
    item("Holdout", f"{curve['tasks'].iloc[0]:,} tasks that training never saw{ways}")
    for point in curve.to_dict("records"):
        error = f" +- {point['stderr']:.3f}" if point["tasks"] > 1 else ""
        accuracy = f", accuracy {point['accuracy']:.3f}" if ways else ""
        loss = f"log loss {point['log_loss']:.3f}{error}"
        examples = "example: " if point["examples"] == 1 else "examples:"
        item("", f"{point['examples']:>3} {examples} {loss}{accuracy}")


def _kind(feature: Feature) -> str:
    if isinstance(feature, ArrayInput):
        return f"array of {' x '.join(map(str, feature.shape))}"
    if isinstance(feature, Category):
        return "also read as codes" if feature.coded else "categorical"
    if isinstance(feature, Rank):
        return "in order"
    if isinstance(feature, Text):
        return "embedded as text"
    if feature.date_format == times.DURATION:
        return "durations or times of day"
    return "dated" if feature.date_format else "numeric"
