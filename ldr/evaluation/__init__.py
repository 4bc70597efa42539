"""Scores of a trained model on labelled rows."""
