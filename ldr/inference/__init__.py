"""Posteriors over heads and shared weights, as functions over explicit state."""
