"""Settings that follow from the data: from its size, and from what screening finds in it."""

import math
from dataclasses import replace
from typing import cast

import torch
from torch import nn

from ldr.data.batching import BatchStream, EpisodeStream
from ldr.data.dataset import TaskDataset
from ldr.data.encoding.packed import PackedInput
from ldr.data.io.arrays import INPUTS
from ldr.data.io.loaders import LoadedRows
from ldr.data.schema import Schema
from ldr.errors import LDRError
from ldr.inference.heads import HeadInference
from ldr.nn.effects import Effects
from ldr.nn.encoders import ENCODERS, ConvEncoder, Encoder, ModuleEncoder, TanhEncoder
from ldr.nn.image_shape import is_image
from ldr.nn.network import Network
from ldr.nn.sharing import Sharing, sharing_named
from ldr.settings import ModuleSettings

_SMALLEST_BATCH, _LARGEST_BATCH = 2048, 8192
_EPISODE_ROWS, _IMAGE_ROWS = 128, 256
_FEWEST_PASSES, _FEWEST_GPU_PASSES = 10, 100
_MOST_GRIDS = 12
_SAMPLING_PASSES, _SAMPLING_ROWS, _FEW_INPUTS = 400, 6_000_000, 256
_GPU_ROWS, _GPU_NUMBERS = 1 << 18, 1 << 28


def network(dataset: TaskDataset, inference: HeadInference, settings: ModuleSettings) -> Network:
    """With the sizes that the settings leave open filled in."""
    sharing = sharing_named(settings.sharing, settings.deviation)
    if dataset.schema.layout.exclusive and not sharing.identical:
        raise LDRError("Classes are told apart on the same features, so they need sharing=hard.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        encoder = _encoder(dataset, sharing, settings)
    if settings.features not in (None, encoder.features):
        raise LDRError(
            f"features is {settings.features}, but the backbone returns {encoder.features} for "
            "each row. Leave features out."
        )
    places = dataset.screen.direct_inputs(settings.direct_inputs, takes_indices=not encoder.pure)
    if (direct := len(places)) < encoder.inputs and not encoder.features:
        raise LDRError(
            f"With no LDR the heads must see all {encoder.inputs:,} inputs, but direct_inputs is "
            f"{settings.direct_inputs}. Raise model.direct_inputs, or leave out columns with many "
            "levels."
        )
    if dataset.schema.groups:
        sharing.require_shared("data.groups")
    selected = () if places == tuple(range(direct)) else places
    bare = Network(encoder, direct, inference, sharing, selected=selected)
    fixed = _fixed(dataset.schema, bare)
    return replace(bare, effects=_effects(dataset, bare, settings.grids), fixed=fixed)


def _fixed(schema: Schema, network: Network) -> tuple[int, ...]:
    """The places in a head of the inputs whose features `data.slopes` leaves out."""
    if schema.slopes is None:
        return ()
    network.sharing.require_shared("data.slopes")
    if network.features:
        raise LDRError(
            "data.slopes needs model=linear, because through an LDR every feature's effect can "
            "differ between tasks."
        )
    names = (schema.features[schema.owners[place]].name for place in network.direct_places)
    return tuple(place for place, name in enumerate(names) if name not in schema.slopes)


def _encoder(dataset: TaskDataset, sharing: Sharing, settings: ModuleSettings) -> Encoder:
    array, backbone = dataset.schema.array, settings.backbone
    shape = tuple(array.shape) if array else (len(dataset.schema.owners),)
    packing = array.packing if isinstance(array, PackedInput) else None
    if isinstance(backbone, nn.Module):
        return ModuleEncoder(
            backbone, shape, integer=bool(array and array.integer), packing=packing
        )
    if packing and packing.ragged:
        rows = cast(LoadedRows, next(iter(dataset.splits.values())).table.arrays[INPUTS])
        raise LDRError(
            f"Only a backbone of your own takes inputs that vary in shape, and {rows.variation}."
        )
    convolves = is_image(shape) and settings.features != 0 and sharing.identical
    kind = ENCODERS[backbone] if backbone else ConvEncoder if convolves else TanhEncoder
    rows_a_network = len(dataset.train.labels) // (1 if sharing.shares else len(dataset.train))
    return kind.sized(shape, settings.hidden, settings.features, rows_a_network)


def _effects(dataset: TaskDataset, network: Network, most: int | None) -> Effects:
    """With at most so many grids. By default only the model for tables has any."""
    if most is None:
        usual = network.encoder.pure and network.features and network.direct
        most = _MOST_GRIDS if usual and network.sharing.shares and dataset.screen.possible else 0
    if not most:
        return Effects(levels=dataset.schema.level_counts)
    network.sharing.require_shared("model.grids")
    if not (dataset.screen.possible and network.inputs):
        raise LDRError(
            "model.grids cuts the columns of a table or of a matrix. It cannot take effect with no "
            "features, or on images, indices, loaders that are read afresh, or data.classes."
        )
    return dataset.screen.effects(most)


def batch_rows(dataset: TaskDataset) -> int:
    """Small batches give the most steps a second, but a long pass makes their noise add up."""
    schema = dataset.schema
    if schema.layout.exclusive:  # every row meets every class of its batch
        return _EPISODE_ROWS
    if schema.array and is_image(tuple(schema.array.shape)):
        return _IMAGE_ROWS
    rows = min(max(len(dataset.train.labels) // 32, _SMALLEST_BATCH), _LARGEST_BATCH)
    return max(round(rows / dataset.train.overlap**0.5), _IMAGE_ROWS)


def gpu_batch_rows(dataset: TaskDataset, network: Network, ranks: int) -> int:
    """A GPU takes as long over a few thousand rows as over a hundred thousand.

    So a batch has room for a rank's share of the table and its padding, as far as about a
    gigabyte of activations allows.
    """
    small, encoder = batch_rows(dataset), network.encoder
    if dataset.schema.layout.exclusive:  # an episode's size is part of the model
        return small
    numbers = 2 * encoder.inputs + 4 * encoder.hidden + 8 * network.latent_size
    most = min(_GPU_ROWS, _GPU_NUMBERS // numbers, 2 * len(dataset.train.labels) // ranks)
    return encoder.gpu_batch_rows(small, most)


def chains(dataset: TaskDataset) -> int:
    """A table that leaves a batch mostly empty gets more chains for nearly nothing."""
    if dataset.schema.array or dataset.schema.layout.exclusive:
        return 1
    return min(max(_SMALLEST_BATCH // (2 * len(dataset.train.labels)), 1), 4)


def steps(stream: BatchStream, network: Network, ranks: int = 1, device_type: str = "cpu") -> int:
    """More batches in a pass are noisier, so the sampler takes shorter steps and needs more.

    It gets them only where they are cheap: for a small shared tanh network, and few enough rows.
    """
    fewest = fewest_steps(stream, network, ranks, device_type)
    tanh = network.encoder.compiled and network.features and network.sharing.identical
    if not tanh or network.inputs > _FEW_INPUTS or isinstance(stream, EpisodeStream):
        return fewest
    passes = min(_SAMPLING_PASSES, _SAMPLING_ROWS // len(stream.tasks.labels))
    wanted = math.ceil(passes * stream.per_pass / ranks)
    return max(fewest, min(wanted, network.likelihood.affordable_steps))


def fewest_steps(stream: BatchStream, network: Network, ranks: int, device_type: str) -> int:
    """The likelihood's usual number, or more if that would make few passes."""
    # A GPU's large batches would otherwise leave the sampler few steps on a large table.
    passes = (
        _FEWEST_GPU_PASSES if device_type == "cuda" and network.encoder.pure else _FEWEST_PASSES
    )
    return max(network.likelihood.training_steps, math.ceil(passes * stream.per_pass / ranks))


def threads(rows: int, network: Network) -> int | None:
    """One for small steps in torch, which more threads only slow down; otherwise torch's choice.

    The compiled kernels see for themselves whether a batch is worth sharing out.
    """
    compiled = network.inference.solver != "torch" and network.sharing.identical
    small = rows * network.inputs * network.hidden < 5e6
    return 1 if small and network.encoder.pure and not compiled else None
