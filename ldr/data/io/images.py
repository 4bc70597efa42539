"""A folder of images as a table: [SPLIT/]CLASS/IMAGE, where CLASS may be several levels deep."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ldr.data.table import SPLITS, Table
from ldr.errors import LDRError, listing
from ldr.nn.image_shape import image_axes, is_image, scaled_shape

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_LONGEST_SIDE = 64

ImageSize = int | tuple[int, ...] | None
"""The longer side in pixels, or the shape of the array that a trained model takes."""


def holds_images(path: Path) -> bool:
    """Whether it is an image, or a folder with any below it."""
    return any(_files(path))


def read_images(path: Path, size: ImageSize = None) -> Table:
    """Every image is scaled to one size. They have one channel unless any has colour."""
    files = sorted(_files(path))
    if isinstance(size, tuple):
        if not is_image(size) or image_axes(size)[0] not in (1, 3):
            raise LDRError(f"{path} holds images, but the model was not trained on images.")
        channels, height, width = image_axes(size)
    else:
        sides = _open(files[0]).size
        channels, (width, height) = 3, scaled_shape(sides, size or min(max(sides), _LONGEST_SIDE))
    pixels = np.empty((len(files), height, width, channels), np.uint8)
    for row, file in zip(pixels, files, strict=True):
        image = _open(file).convert("L" if channels == 1 else "RGB")
        row[:] = np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.LANCZOS)))
    names = [file.relative_to(path if path.is_dir() else path.parent) for file in files]
    return Table(
        _describe(names, path), str(path), arrays={"image": _arrange(pixels, size)}, images=True
    )


def _files(path: Path) -> Iterator[Path]:
    if path.is_file() and path.suffix.lower() in _SUFFIXES:
        yield path
    visited = set()
    for folder, folders, names in os.walk(path, followlinks=True):
        visited.add(Path(folder).resolve())
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__")) and Path(folder, name).resolve() not in visited
        ]
        for name in names:
            if not name.startswith(".") and Path(name).suffix.lower() in _SUFFIXES:
                yield Path(folder, name)


def _open(file: Path) -> Image.Image:
    """Upright, in eight bits, and on white where it is transparent."""
    try:
        with Image.open(file, formats=_FORMATS) as opened:
            image, kind = ImageOps.exif_transpose(opened), opened.format
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise LDRError(f"Cannot read the image {file}: {error}. Replace or remove it.") from error
    if image.mode == "F" or (image.mode == "I" and kind == "TIFF"):
        raise LDRError(
            f"{file} has 32-bit pixels, whose range is unknown. Put them in an .npz file."
        )
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _arrange(pixels: NDArray[np.uint8], size: ImageSize) -> NDArray[np.uint8]:
    if size == pixels.shape[1:]:
        return pixels
    if isinstance(size, tuple):
        return pixels.transpose(0, 3, 1, 2).reshape(-1, *size)
    grey = all((image == image[..., :1]).all() for image in pixels)
    return np.ascontiguousarray(pixels[..., 0] if grey else pixels.transpose(0, 3, 1, 2))


def _describe(names: list[Path], path: Path) -> pd.DataFrame:
    """An image outside every folder has no class. `train` is a class if it holds just images."""
    folders = [name.parent.parts for name in names]
    columns = {"file": [name.as_posix() for name in names]}
    tops = {parts[0] for parts in folders if parts}
    others = sorted(top for top in tops if top.lower() not in SPLITS)
    if others and any(parts[0] not in others for parts in folders if len(parts) > 1):
        raise LDRError(
            f"{path} has {listing(others)} beside its splits, which are train, val and test."
        )
    if tops and not others:
        columns["split"] = [parts[0] if parts else "test" for parts in folders]
        folders = [parts[1:] for parts in folders]
    columns["class"] = ["/".join(parts) for parts in folders]
    return pd.DataFrame(columns, index=pd.RangeIndex(1, len(names) + 1))
