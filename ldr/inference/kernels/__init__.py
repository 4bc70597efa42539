"""Compiled versions of the torch code beside them, which stays the reference."""
