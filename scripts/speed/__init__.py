"""The measurements behind `benchmark_speed.py`."""
