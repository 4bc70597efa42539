"""Settings that follow from the size of the data, and from nothing else about it."""

from ldr.data.batching import BatchStream
from ldr.data.corpus import Corpus
from ldr.model.architecture import Architecture


def architecture(
    corpus: Corpus,
    hidden: int | None,
    features: int | None,
    direct_inputs: int,
    sharing: str,
) -> Architecture:
    """Heads see whole columns, or none: an arbitrary part of a wide table would not help."""
    columns, likelihood = corpus.schema.columns, corpus.schema.label.likelihood
    inputs = len(columns)
    features = (8 if inputs else 0) if features is None else features
    hidden = 32 if hidden is None else hidden
    ends = [i for i in range(inputs + 1) if i in (0, inputs) or columns[i] != columns[i - 1]]
    direct = max(end for end in ends if end <= direct_inputs)
    return Architecture(inputs, hidden if features else 0, features, direct, likelihood, sharing)


def batch_rows(rows: int) -> int:
    return 1024


def steps(stream: BatchStream, architecture: Architecture) -> int:
    return 2500


def threads(rows: int, architecture: Architecture) -> int | None:
    """One for small steps, which more threads only slow down; otherwise torch's own choice."""
    return 1 if rows * architecture.inputs * architecture.hidden < 2e7 else None
