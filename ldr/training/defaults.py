"""Settings that follow from the size of the data, and from nothing else about it."""

from ldr.data.batching import BatchStream
from ldr.data.corpus import Corpus
from ldr.errors import LDRError
from ldr.model.architecture import Architecture

_SMALLEST_BATCH, _LARGEST_BATCH = 2048, 8192
_FEWEST_PASSES = 10


def architecture(
    corpus: Corpus, hidden: int | None, features: int | None, direct_inputs: int, sharing: str
) -> Architecture:
    """The prior keeps a small table from overfitting, so only large ones change the widths."""
    columns, likelihood = corpus.schema.columns, corpus.schema.label.likelihood
    inputs, rows = len(columns), len(corpus.train.labels)
    if sharing == "none":
        rows //= len(corpus.train)  # each network learns from one task
    if features is None:
        features = 0 if not inputs else 8 if rows < 100_000 or inputs <= 32 else 16
    if hidden is None:
        hidden = 32 if rows < 100_000 else 64
    # The heads see a column's inputs together or not at all.
    ends = [i for i in range(inputs + 1) if i in (0, inputs) or columns[i] != columns[i - 1]]
    direct = max(end for end in ends if end <= direct_inputs)
    if direct < inputs and not features:
        raise LDRError(
            f"With no LDR the heads must see all {inputs:,} inputs, but direct_inputs is "
            f"{direct_inputs}. Raise model.direct_inputs, or leave out columns with many levels."
        )
    return Architecture(inputs, hidden if features else 0, features, direct, likelihood, sharing)


def batch_rows(rows: int) -> int:
    """Small batches give the most steps a second, but a long pass makes their noise add up."""
    return min(max(rows // 32, _SMALLEST_BATCH), _LARGEST_BATCH)


def chains(corpus: Corpus) -> int:
    """A table that leaves a batch mostly empty gets more chains for nearly nothing."""
    return min(max(_SMALLEST_BATCH // (2 * len(corpus.train.labels)), 1), 4)


def steps(stream: BatchStream, architecture: Architecture) -> int:
    """Gaussian heads need one factorisation and no quadrature, so they afford more steps."""
    usual = 2400 if architecture.likelihood == "gaussian" else 1300
    return max(usual, _FEWEST_PASSES * stream.per_pass)


def threads(rows: int, architecture: Architecture) -> int | None:
    """One for small steps, which more threads only slow down; otherwise torch's own choice."""
    return 1 if rows * architecture.inputs * architecture.hidden < 5e6 else None
