"""From tables and synthetic environments to ragged tasks and batches."""
