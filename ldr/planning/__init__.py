"""What more tasks, or more rows for each, would do to the held-out loss."""
