"""What every encoder provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from jaxtyping import Float
from torch import Tensor, nn

from ldr.likelihoods.base import Weights
from ldr.nn.blocks import Block


class Encoder(nn.Module, ABC):
    """An LDR: a map from rows of inputs to features, under weights that it does not own.

    Its weights are named `ldr.*`, and their leading axis runs over chains or draws.
    """

    kind: ClassVar[str]
    """Its name in the setting `backbone`, and in a saved model."""
    compiled: ClassVar[bool] = False
    """Whether the CPU kernels can run it."""
    pure: ClassVar[bool] = False
    """Whether it is light, draws no random numbers, and takes any real row whatever is beside it.
    Only then are steps captured as CUDA graphs, and inputs made up for a forecast."""
    custom: ClassVar[bool] = False
    """Whether its code is the user's, and so must be handed over again to load a model."""

    def __init__(self, inputs: int, hidden: int, features: int) -> None:
        super().__init__()
        self.inputs, self.hidden, self.features = inputs, hidden, features

    @classmethod
    def sized(
        cls, shape: tuple[int, ...], hidden: int | None, features: int | None, rows: int = 0
    ) -> "Encoder":
        """For inputs of this shape. A size that is `None` follows from the training `rows`."""
        raise NotImplementedError(f"{cls.__name__} is not built from sizes.")

    @abstractmethod
    def blocks(self, columns: int, copies: tuple[int, ...]) -> dict[str, Block]:
        """Its part of the prior, for inputs from so many table columns."""

    @abstractmethod
    def weights(self, values: Weights, centres: Weights, columns: Tensor) -> Weights:
        """From the blocks' values and centres, and the table column behind each input."""

    @abstractmethod
    def forward(
        self, weights: Weights, inputs: Float[Tensor, "rows d"], training: bool = False
    ) -> Float[Tensor, "c rows k"]:
        """Outside training, a row's features do not depend on the rows beside it."""

    @abstractmethod
    def describe(self) -> str:
        """A phrase for the summary of a run."""

    def prepare(self, rows: int, batches: Iterable[Tensor]) -> None:
        """Before training on a data set of so many rows. Only a new run brings `batches`."""

    def check_frozen(self) -> None:
        """Refuse to go on if parameters have been frozen or unfrozen, and it cannot follow."""

    def as_rows(self, inputs: Any) -> Tensor:
        """A batch of inputs as a loader yields them, as rows for `forward`."""
        return inputs.reshape(len(inputs), -1)

    def exposed(self) -> nn.Module:
        """What holds its tensors, as an optimiser and its user see them."""
        return self

    def settled(self) -> tuple["Encoder", Weights]:
        """The encoder of a finished model, and any weights that this one has kept to itself."""
        return self, {}

    def remembering(self, other: "Encoder") -> "Encoder":
        """The same encoder, which need not run again on rows that its original has run on."""
        return self

    def statistics(self, weights: Weights, batches: Iterable[Tensor]) -> Weights:
        """Further weights that are measured on training inputs once the draws are known."""
        return {}

    def in_double(self, weights: Weights) -> Weights:
        """The weights as the final pass and predictions use them."""
        return {name: weight.detach().double() for name, weight in weights.items()}

    def batch_rows(self, usual: int) -> int:
        """Rows in a training batch, given those that the data suggests."""
        return usual

    def gpu_batch_rows(self, cpu_rows: int, affordable: int) -> int:
        """Rows in a GPU's batch, given those of a CPU's and the most that tanh layers afford."""
        return max(affordable, cpu_rows)

    def to_json(self) -> dict[str, Any] | None:
        """What a saved model needs to build it again, besides its sizes."""
        return {"kind": self.kind, "shape": [self.inputs]}

    def saved_state(self) -> dict[str, Tensor]:
        """Its own tensors, such as the centre of its prior, for a saved model."""
        return {}

    def user_module(self) -> nn.Module | None:
        """What must be handed over to load a model, if it is `custom`."""
        return None

    def trained(self) -> list[str]:
        """The names of those that are trained, as they stand among the weights."""
        return []

    def restore(self, state: dict[str, Tensor], trained: Iterable[str]) -> None:
        """Become the encoder that had this `saved_state`, and `trained` these weights."""
