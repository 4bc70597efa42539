"""The peer on Omniglot: a prototypical network (Snell et al., 2017) on ldr's own backbone.

python scripts/prototypical.py data/omniglot.npz --seconds 900 [--split val]
"""

import argparse
import math
import time

import numpy as np
import pandas as pd
import torch
from benchmark_few_shot import characters, n_way
from numpy.typing import NDArray
from torch import nn

from ldr.nn.encoders.built_in import ConvEncoder, ConvNet


def train(
    images: torch.Tensor, classes: NDArray, seconds: float, ways: int, queries: int, rate: float
) -> nn.Module:
    """One-shot episodes. The features have a fixed length, so the distances' scale is learned."""
    members = np.array(list(pd.Series(classes).groupby(classes).indices.values()))
    network = ConvNet((28, 28), *ConvEncoder.default_sizes)
    log_scale = nn.Parameter(torch.tensor(-2.0))
    optimiser = torch.optim.Adam([*network.parameters(), log_scale], rate, fused=True)
    rng, truth = np.random.default_rng(0), torch.arange(ways).repeat_interleave(queries)
    started, steps = time.process_time(), 0
    while (done := (time.process_time() - started) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
        rows = rng.permuted(members[rng.choice(len(members), ways, replace=False)], axis=1)
        features = network(images[rows[:, : 1 + queries].ravel()]).unflatten(0, (ways, -1))
        distances = torch.cdist(features[:, 1:].flatten(0, 1), features[:, 0]).square()
        optimiser.zero_grad()
        nn.functional.cross_entropy(-distances * log_scale.exp(), truth).backward()
        optimiser.step()
        steps += 1
    print(f"{steps:,} steps in {seconds:.0f} s")
    return network.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seconds", type=float, required=True, help="of CPU time")
    parser.add_argument("--split", default="test")
    parser.add_argument("--ways", type=int, default=64)
    parser.add_argument("--queries", type=int, default=1)
    parser.add_argument("--rate", type=float, default=0.01)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    images, classes = characters(arguments.data, "train")
    centre, scale = images[::10].mean(), images[::10].std()

    def standard(pixels: NDArray) -> torch.Tensor:
        return (torch.tensor(pixels).float() - centre) / scale

    settings = arguments.seconds, arguments.ways, arguments.queries, arguments.rate
    network = train(standard(images), classes, *settings)

    def classify(examples: NDArray, names: NDArray, queries: NDArray) -> NDArray:
        prototypes = pd.DataFrame(examples).groupby(names).mean()
        distances = ((queries[:, None] - prototypes.to_numpy()) ** 2).sum(-1)
        return prototypes.index.to_numpy()[distances.argmin(1)]

    images, classes = characters(arguments.data, arguments.split)
    with torch.no_grad():
        features = torch.cat([network(part) for part in standard(images).split(256)])
    n_way(classify, features.numpy(), classes, [5, 20])


if __name__ == "__main__":
    main()
