"""What a model has learned of its features and its tasks. docs/explain.md has the method."""

from ldr.fitted.explanation.explanation import Explanation

__all__ = ["Explanation"]
