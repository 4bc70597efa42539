"""The tools that `ldr` is compared with. Each is tuned on training rows alone.

A peer takes training rows, test rows and a seed, and returns each test row's predicted
probability, or its predicted mean and variance.
"""

import warnings
from collections.abc import Callable

import pandas as pd

from peers.linear import mixed_model, pooled_linear, separate_linear
from peers.network import shared_network
from peers.rows import Prediction, Rows, encode
from peers.trees import CatBoost, GPBoost, LightGBM

PEERS: dict[str, Callable[[Rows, Rows, int], Prediction]] = {
    "pooled linear": pooled_linear,
    "separate linear": separate_linear,
    "GPBoost mixed": mixed_model,
    "GPBoost trees": GPBoost.tuned,
    "LightGBM": LightGBM.tuned,
    "CatBoost": CatBoost.tuned,
    "shared network": shared_network,
}


def log_loss(peer: str, table: pd.DataFrame, seed: int) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # convergence notes from thousands of tiny fits
        train, test = encode(table)
        return test.log_loss(*PEERS[peer](train, test, seed))
