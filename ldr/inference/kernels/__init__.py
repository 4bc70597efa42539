"""Compiled versions of the torch code beside them, which stays the reference."""

USED: set[str] = set()
"""What has solved heads in place of the reference, or has handed some back to it, since this was
last cleared. A command's summary reports it."""
