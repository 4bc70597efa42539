"""Modules that come with the package. Saved models depend on their exact layers.

Both end in features of fixed length, so that a head fitted to a few examples scores other rows by
their cosines with them.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from ldr.errors import LDRError
from ldr.nn.encoders.base import Encoder
from ldr.nn.encoders.module import ModuleEncoder
from ldr.nn.image_shape import channels_last, image_axes, is_image


class ConvNet(nn.Module):
    """Blocks that halve the image until a side is under four, then a linear layer."""

    def __init__(self, shape: tuple[int, ...], channels: int, features: int) -> None:
        super().__init__()
        if not is_image(shape):
            raise LDRError(
                "The convolutional LDR needs one array of images, with rows of shape (H, W), "
                f"(C, H, W) or (H, W, C), but the inputs' shape is {list(shape)}. "
                "Choose the array with data.features, or use model.backbone=tanh."
            )
        self.axes = depth, height, width = image_axes(shape)
        self.channels_last = channels_last(shape)
        layers: list[nn.Module] = []
        while not layers or min(height, width) >= 4:
            # The first block sees the most pixels, and has the least to tell apart.
            outputs = channels if layers else (channels + 1) // 2
            pool = min(2, height), min(2, width)
            layers += [nn.Conv2d(depth, outputs, 3, padding=1, bias=False), nn.MaxPool2d(pool)]
            layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
            depth, height, width = outputs, height // pool[0], width // pool[1]
        self.blocks = nn.Sequential(*layers)
        self.top = nn.Sequential(
            nn.Flatten(),
            nn.Linear(depth * height * width, features, bias=False),
            nn.BatchNorm1d(features, affine=False),
            nn.RMSNorm(features, eps=1e-5, elementwise_affine=False),
        )

    def forward(self, images: Tensor) -> Tensor:
        images = images.movedim(-1, 1) if self.channels_last else images.view(-1, *self.axes)
        # This layout is about twice as fast. Unlike `contiguous`, `to` sets it for one channel too.
        return self.top(self.blocks(images.to(memory_format=torch.channels_last, copy=True)))


class WideNet(nn.Sequential):
    """One wide ReLU layer. Dropping inputs keeps it from leaning on a few rare ones."""

    def __init__(self, shape: tuple[int, ...], hidden: int, features: int) -> None:
        super().__init__(
            nn.Flatten(),
            nn.Dropout(0.25),
            nn.Linear(math.prod(shape), hidden),
            nn.ReLU(),
            nn.Linear(hidden, features),
            nn.LayerNorm(features, elementwise_affine=False),
        )


class BuiltInEncoder(ModuleEncoder):
    """A module that is made from a row's shape, `hidden` and `features`."""

    custom = False
    build: ClassVar[type[nn.Module]]
    default_sizes: ClassVar[tuple[int, int]]

    @classmethod
    def sized(
        cls, shape: tuple[int, ...], hidden: int | None, features: int | None, rows: int = 0
    ) -> Encoder:
        hidden, features = hidden or cls.default_sizes[0], features or cls.default_sizes[1]
        return cls(cls.build(shape, hidden, features), shape, hidden)

    def gpu_batch_rows(self, cpu_rows: int, affordable: int) -> int:
        return 4 * cpu_rows


class ConvEncoder(BuiltInEncoder):
    """For images. Its `hidden` is the number of channels."""

    kind, build, default_sizes = "conv", ConvNet, (64, 64)


class MLPEncoder(BuiltInEncoder):
    """For many sparse inputs, such as fingerprints."""

    kind, build, default_sizes = "mlp", WideNet, (512, 128)
