"""Real data that needs no download: the UCI handwritten digits that come with scikit-learn."""

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits


def digits() -> dict[str, NDArray]:
    """8 x 8 images and their digits. The last fifth are test rows."""
    data = load_digits()
    split = np.where(np.arange(len(data.target)) < 0.8 * len(data.target), "train", "test")
    return {"image": data.images, "digit": data.target, "split": split}
