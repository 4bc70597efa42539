"""Tasks of unequal length, kept without padding and cut into padded batches. Tensors only."""
