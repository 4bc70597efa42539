"""The backbones that a saved model may ask for by name. It depends on their exact layers.

Both end in features of fixed length, so that a head fitted to a few examples scores other rows by
their cosines with them.
"""

import math

import torch
from torch import Tensor, nn

from ldr.errors import LDRError
from ldr.model.image_shape import channels_last, image_axes, is_image


class ConvNet(nn.Module):
    """Blocks that halve the image until a side is under four, then a linear layer."""

    SIZES = 64, 64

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

    SIZES = 512, 128

    def __init__(self, shape: tuple[int, ...], hidden: int, features: int) -> None:
        super().__init__(
            nn.Flatten(),
            nn.Dropout(0.25),
            nn.Linear(math.prod(shape), hidden),
            nn.ReLU(),
            nn.Linear(hidden, features),
            nn.LayerNorm(features, elementwise_affine=False),
        )


BUILT_IN: dict[str, type[ConvNet] | type[WideNet]] = {"conv": ConvNet, "mlp": WideNet}
"""Each is made from a row's shape, `hidden` and `features`, whose defaults are its `SIZES`."""
