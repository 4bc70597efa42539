"""The head solver as a Triton kernel, and the trial that it must pass on each GPU."""
