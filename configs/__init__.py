"""Hydra configs, installed as `ldr.configs`."""
