"""Lightning wrappers around the training step."""
