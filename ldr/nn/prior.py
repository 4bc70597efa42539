"""The prior over all the weights that tasks share."""

import torch
from jaxtyping import Float
from torch import Tensor

from ldr.likelihoods.base import Weights
from ldr.nn.blocks import Blocks, register
from ldr.nn.effects import LOG_SPREADS, SCALES
from ldr.nn.network import Network


class ModelPrior(Blocks):
    """The blocks of the encoder, the heads, the sharing and the effects, and their map to weights.

    Args:
        columns: The table column behind each input. A column's inputs share one relevance.
        hyperprior: `flat` drops the prior on the blocks of the `HeadPrior`, and on effects' scales.
        intercept: The centre of the prior on the heads' mean intercept.
        point: Whether it is for a point estimate, whose effects have variational posteriors.
    """

    precision: Float[Tensor, " p"]
    """The log prior of a position is -sum(precision * position^2) / 2."""
    optimisable: Float[Tensor, " p"]
    columns: Tensor

    def __init__(
        self,
        network: Network,
        columns: tuple[int, ...],
        tasks: int,
        covariance: str = "diagonal",
        hyperprior: str = "weak",
        intercept: float = 0.0,
        point: bool = False,
    ) -> None:
        encoder, sharing = network.encoder, network.sharing
        direct = tuple(columns[place] for place in network.direct_places)
        head = sharing.head_prior(
            network.likelihood, encoder.features, direct, covariance, intercept, network.fixed
        )
        blocks = encoder.blocks(len(set(columns)), sharing.copies(tasks))
        blocks |= head.blocks | sharing.blocks()
        super().__init__(blocks | network.effects.blocks(network.likelihood, point))
        self.network, self.head = network, head
        flat = {LOG_SPREADS, *([*head.blocks, SCALES] if hyperprior == "flat" else ())}
        register(
            self,
            precision=self.table(lambda name, _: name not in flat),
            optimisable=self.table(lambda _, block: block.optimisable),
            columns=torch.tensor(columns, dtype=torch.long),
        )

    def initial_position(self, chains: int, generator: torch.Generator) -> Float[Tensor, "c p"]:
        """On the CPU."""
        spread = self.table(lambda _, block: block.initial_spread)
        return spread * torch.randn(chains, self.size, generator=generator)

    def with_scales(
        self, position: Float[Tensor, "c p"], scales: list[float]
    ) -> Float[Tensor, "c p"]:
        """The position, with these scales for the effects, as far as their prior finds likely."""
        block, position = self.blocks[SCALES], position.clone()
        coordinates = (torch.tensor(scales).log() - block.centre) / block.spread
        self.split(position)[SCALES].copy_(coordinates.nan_to_num().clamp(-1, 2))
        return position

    def weights(self, position: Float[Tensor, "c p"]) -> Weights:
        """The weights that these positions stand for."""
        values, centres = self.values(position), self.split(self.centre.unsqueeze(0))
        weights = self.network.encoder.weights(values, centres, self.columns)
        weights |= self.head(values, len(position)) | self.network.effects.weights(values)
        return weights | self.network.sharing.weights(values, position)
