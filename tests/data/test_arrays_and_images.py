from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import ldr
from ldr.data.io.reader import read_table
from tests.support import prepared

ARRAYS = {
    "task": np.repeat(["007", "7"], 20),
    "label": np.random.default_rng(0).integers(2, size=40),
    "x": np.random.default_rng(1).normal([5, -3, 0], [2, 0.1, 1], (40, 3)),
}


def test_every_container_of_arrays_gives_the_same_standardised_tasks():
    np.savez_compressed("all.npz", version=3, **ARRAYS)
    Path("folder").mkdir()
    for name, array in ARRAYS.items():
        np.save(f"folder/{name}.npy", array)
    fields = [("task", "S3"), ("label", ">i2"), ("x", "f8", 3)]
    np.save("one.npy", np.array(list(zip(*ARRAYS.values(), strict=True)), fields))
    tensors = ARRAYS | {"x": torch.tensor(ARRAYS["x"]), "label": ARRAYS["label"][:, None]}
    x = ARRAYS["x"]
    for source in (ARRAYS, tensors, "all.npz", "folder", "one.npy"):
        found = prepared(source)
        assert found.task_ids == ["007", "7"]
        assert found.train.labels.tolist() == ARRAYS["label"].tolist()
        np.testing.assert_allclose(found.train.inputs, (x - x.mean(0)) / x.std(0), atol=1e-6)


def test_an_array_is_scaled_on_training_rows_and_a_gap_is_average():
    x = ARRAYS["x"].copy()
    x[1::2], x[0, 0] = 1e6, np.nan
    found = prepared(ARRAYS | {"x": x, "split": np.tile(["train", "test"], 20)})
    assert found.schema.array.centre == pytest.approx(np.nanmean(x[::2], 0))
    assert found.train.inputs[0, 0] == 0 and found.held_out["test"].inputs.max() < 30
    np.testing.assert_allclose(prepared(ARRAYS, scale_arrays=False).train.inputs, ARRAYS["x"], 1e-6)


@pytest.mark.parametrize(("shape", "axes"), [((8, 6), (2, 4)), ((8, 6, 3), (2, 4))])
def test_image_arrays_shrink_by_averaging(shape, axes):
    images = np.random.default_rng(0).random((40, *shape))
    found = prepared(ARRAYS | {"x": images}, image_size=4, scale_arrays=False)
    expected = images.reshape(40, 4, 2, 3, 2, *shape[2:]).mean(axes)
    np.testing.assert_allclose(found.train.inputs, expected.reshape(40, -1), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": np.zeros(39)}, "same number of rows, but 'task' has 40, 'label' has 39"),
        ({"x": np.full((40, 2), "a")}, "'x' must hold numbers"),
        ({"x": np.array([{}] * 40)}, "Python objects, which are never loaded"),
        ({"x": np.where(np.c_[:40] == 6, np.inf, ARRAYS["x"])}, r"x\[6\] holds inf"),
        ({"label": np.zeros((40, 2))}, r"'label' has the shape \[40, 2\], and is no column"),
    ],
)
def test_bad_arrays_are_refused_by_their_cause(change, message):
    np.savez("bad.npz", **ARRAYS | change)
    with pytest.raises(ldr.LDRError, match=message):
        prepared("bad.npz")


def test_a_cut_off_file_and_another_shape_are_refused():
    np.savez("cut.npz", **ARRAYS)
    Path("cut.npz").write_bytes(Path("cut.npz").read_bytes()[:500])
    with pytest.raises(ldr.LDRError, match=r"Cannot read cut\.npz"):
        read_table("cut.npz")
    with pytest.raises(ldr.LDRError, match=r"shape \[4\], but the model was trained on \[3\]"):
        prepared(ARRAYS).schema.inputs(read_table(np.zeros((2, 4))))


def save(name, pixels):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name)


def test_a_folder_gives_splits_nested_classes_and_pixels():
    pixels = np.random.default_rng(0).integers(256, size=(3, 6, 4), dtype=np.uint8)
    names = ["test/latin/a/1.PNG", "train/007/x.pgm", "train/latin/a/2.bmp"]
    for name, image in zip(names, pixels, strict=True):
        save(f"set/{name}", image)
    Path("set/train/007/._x.png").write_text("not an image")
    Path("set/README").write_text("not an image")
    table = read_table("set")
    expected = {
        "file": names,
        "split": ["test", "train", "train"],
        "class": ["latin/a", "007", "latin/a"],
    }
    pd.testing.assert_frame_equal(table.frame.reset_index(drop=True), pd.DataFrame(expected))
    assert (table.arrays["image"] == pixels).all()
    found = prepared(table)
    assert found.task_ids == ["007", "latin/a"] and found.schema.array.shape == [6, 4]


def test_images_of_any_size_depth_and_colour_become_one_array():
    save("set/a/1.png", np.full((200, 100, 3), [255, 0, 0], np.uint8))
    save("set/a/2.png", np.full((7, 9), 257 * 80, np.uint16))
    save("set/a/3.png", np.zeros((5, 5, 4), np.uint8))
    images = read_table("set").arrays["image"]
    assert images.shape == (3, 3, 64, 32)
    assert images[:, :, 0, 0].tolist() == [[255, 0, 0], [80] * 3, [255] * 3]
    assert read_table("set", image_size=10).arrays["image"].shape == (3, 3, 10, 5)
    for shape in ((5, 4), (1, 5, 4), (3, 5, 4), (5, 4, 3)):
        assert read_table("set/a/2.png", image_size=shape).arrays["image"].shape == (1, *shape)


@pytest.mark.parametrize("kept", [0, 20, 200])
def test_a_corrupt_image_is_named(kept):
    for name in "12":
        save(
            f"set/a/{name}.png",
            np.random.default_rng(0).integers(256, size=(20, 20), dtype=np.uint8),
        )
    Path("set/a/2.png").write_bytes(Path("set/a/2.png").read_bytes()[:kept])
    with pytest.raises(ldr.LDRError, match=r"Cannot read the image set.a.2\.png"):
        read_table("set")


def test_a_stray_image_or_folder_never_turns_test_images_into_training_ones():
    for name in ("train/a/1", "train/b/1", "test/a/1", "preview"):
        save(f"set/{name}.png", np.zeros((4, 4), np.uint8))
    assert prepared("set").task_ids == ["a", "b"]
    save("set/dev/a/1.png", np.zeros((4, 4), np.uint8))
    with pytest.raises(ldr.LDRError, match="'dev' beside its splits"):
        read_table("set")
    for name in ("train/1", "car/1"):
        save(f"vehicles/{name}.png", np.zeros((4, 4), np.uint8))
    assert prepared("vehicles").task_ids == ["car", "train"]
