"""Which axes of a row are an image's: its shape is (H, W), (C, H, W) or (H, W, C)."""


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether rows of this shape are taken for images."""
    return len(shape) in (2, 3)


def channels_last(shape: tuple[int, ...]) -> bool:
    """Whether the shape is (H, W, C)."""
    return len(shape) == 3 and shape[2] in (1, 3, 4) and shape[0] not in (1, 3)


def image_axes(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The channels, height and width."""
    if channels_last(shape):
        return shape[2], shape[0], shape[1]
    return shape[0] if len(shape) == 3 else 1, shape[-2], shape[-1]


def scaled_shape(shape: tuple[int, ...], longer_side: int) -> tuple[int, ...]:
    """The shape of the image once it is resized, with its proportions kept."""
    channels, *sides = image_axes(shape)
    sides = [max(1, round(side * longer_side / max(sides))) for side in sides]
    return (*sides, channels) if channels_last(shape) else (*shape[:-2], *sides)
