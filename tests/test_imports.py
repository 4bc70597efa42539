"""Imports run one way, and each framework stays in its layer."""

import ast

import pytest

from tests.support import ROOT

LAYERS = [
    "model",
    "inference",
    "data",
    "fitted",
    "evaluation",
    "planning",
    "theory",
    "training",
    "cli",
]
LOWEST_USER = {"pandas": "data", "lightning": "training", "hydra": "cli", "omegaconf": "cli"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_nothing_from_above(layer):
    above = LAYERS[LAYERS.index(layer) + 1 :]
    forbidden = [f"ldr.{name}" for name in above]
    forbidden += [library for library, user in LOWEST_USER.items() if user in above]
    for path in (ROOT / "ldr" / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", None) or node.names[0].name
                assert not name.startswith(tuple(forbidden)), f"{path.name} imports {name}"
