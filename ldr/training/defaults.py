"""Settings that follow from the size of the data, and from nothing else about it."""

import math

import torch
from torch import nn

from ldr.data.array_input import ArrayInput
from ldr.data.batching import BatchStream
from ldr.data.corpus import Corpus
from ldr.data.schema import Schema
from ldr.errors import LDRError
from ldr.model.architecture import Architecture
from ldr.model.backbone import Backbone
from ldr.model.built_in import BUILT_IN
from ldr.model.image_shape import is_image

_SMALLEST_BATCH, _LARGEST_BATCH = 2048, 8192
_EPISODE_ROWS, _IMAGE_ROWS = 128, 256
_CLASS_ROWS, _TASK_ROWS = 4, 4096
_FEWEST_PASSES, _FEWEST_GPU_PASSES = 10, 100
_GPU_ROWS, _GPU_NUMBERS, _GPU_BACKBONE_FACTOR = 1 << 18, 1 << 28, 4


def architecture(
    corpus: Corpus,
    hidden: int | None,
    features: int | None,
    direct_inputs: int,
    sharing: str,
    backbone: nn.Module | str | None = None,
    seed: int = 0,
) -> Architecture:
    """The prior keeps a small table from overfitting, so only large ones change the widths."""
    schema, rows = corpus.schema, len(corpus.train.labels)
    inputs, array = len(schema.owners), schema.array
    shape, network = tuple(array.shape) if array else (inputs,), None
    if schema.roles.layout == "classes" and sharing != "hard":
        raise LDRError("Classes are told apart on the same features, so they need sharing=hard.")
    if backbone is None and is_image(shape) and features != 0 and sharing == "hard":
        backbone = "conv"
    if backbone not in (None, "tanh"):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if isinstance(backbone, nn.Module):
                hidden, network = 0, Backbone(backbone, shape, bool(array and array.integer))
            else:
                build = BUILT_IN[str(backbone)]
                hidden, size = hidden or build.SIZES[0], features or build.SIZES[1]
                network = Backbone(build(shape, hidden, size), shape, kind=str(backbone))
        if features not in (None, network.features):
            raise LDRError(
                f"features is {features}, but the backbone {network.name} returns "
                f"{network.features} for each row. Leave features out."
            )
        features = network.features
    if sharing == "none":
        rows //= len(corpus.train)  # each network learns from one task
    if features is None:
        features = 0 if not inputs else 8 if rows < 100_000 or inputs <= 32 else 16
    if hidden is None:
        hidden = 32 if rows < 100_000 else 64
    direct = _direct(schema, direct_inputs, network is not None)
    if direct < inputs and not features:
        raise LDRError(
            f"With no LDR the heads must see all {inputs:,} inputs, but direct_inputs is "
            f"{direct_inputs}. Raise model.direct_inputs, or leave out columns with many levels."
        )
    hidden, likelihood = hidden if features else 0, schema.label.likelihood
    return Architecture(inputs, hidden, features, direct, likelihood, sharing, network)


def _direct(schema: Schema, most: int, has_backbone: bool) -> int:
    """The heads see a feature's inputs together or not at all, and never see indices."""
    direct = 0
    for feature in schema.features:
        indices = has_backbone and isinstance(feature, ArrayInput) and feature.integer
        if direct + feature.width > most or indices:
            break
        direct += feature.width
    return direct


def batch_rows(corpus: Corpus) -> int:
    """Small batches give the most steps a second, but a long pass makes their noise add up."""
    schema = corpus.schema
    if schema.roles.layout == "classes":  # every row meets every class of its batch
        return _EPISODE_ROWS
    if schema.array and is_image(tuple(schema.array.shape)):
        return _IMAGE_ROWS
    rows = min(max(len(corpus.train.labels) // 32, _SMALLEST_BATCH), _LARGEST_BATCH)
    return max(round(rows / corpus.train.overlap**0.5), _IMAGE_ROWS)


def gpu_batch_rows(corpus: Corpus, architecture: Architecture, ranks: int) -> int:
    """A GPU takes as long over a few thousand rows as over a hundred thousand.

    So a batch has room for a rank's share of the table and its padding, as far as about a
    gigabyte of activations allows.
    """
    small, backbone = batch_rows(corpus), architecture.backbone
    # An episode's size is part of the model, and nothing says what memory a user's module needs.
    if corpus.schema.roles.layout == "classes" or (backbone and backbone.kind == "custom"):
        return small
    if backbone:
        return _GPU_BACKBONE_FACTOR * small
    numbers = 2 * architecture.inputs + 4 * architecture.hidden + 8 * architecture.latent_size
    most = min(_GPU_ROWS, _GPU_NUMBERS // numbers, 2 * len(corpus.train.labels) // ranks)
    return max(most, small)


def task_rows(corpus: Corpus) -> int:
    return _CLASS_ROWS if corpus.schema.roles.layout == "classes" else _TASK_ROWS


def chains(corpus: Corpus) -> int:
    """A table that leaves a batch mostly empty gets more chains for nearly nothing."""
    if corpus.schema.array or corpus.schema.roles.layout == "classes":
        return 1
    return min(max(_SMALLEST_BATCH // (2 * len(corpus.train.labels)), 1), 4)


def steps(
    stream: BatchStream, architecture: Architecture, ranks: int = 1, device_type: str = "cpu"
) -> int:
    """Gaussian heads need one factorisation and no quadrature, so they afford more steps."""
    usual = 2400 if architecture.likelihood == "gaussian" else 1300
    # A GPU's large batches would otherwise leave the sampler few steps on a large table.
    passes = (
        _FEWEST_GPU_PASSES
        if device_type == "cuda" and not architecture.backbone
        else _FEWEST_PASSES
    )
    return max(usual, math.ceil(passes * stream.per_pass / ranks))


def threads(rows: int, architecture: Architecture, solver: str = "auto") -> int | None:
    """One for small steps in torch, which more threads only slow down; otherwise torch's choice.

    The compiled kernels see for themselves whether a batch is worth sharing out.
    """
    compiled = solver != "torch" and architecture.sharing == "hard"
    small = rows * architecture.inputs * architecture.hidden < 5e6
    return 1 if small and not compiled and not architecture.backbone else None
