"""Imports run one way, each framework stays in its layer, and likelihoods keep to their package."""

import ast

import pytest

from tests.support import ROOT

LAYERS = [
    "likelihoods",
    "ragged",
    "inference",
    "nn",
    "data",
    "fitted",
    "evaluation",
    "planning",
    "theory",
    "training",
    "cli",
]
LOWEST_USER = {"pandas": "data", "lightning": "training", "hydra": "cli", "omegaconf": "cli"}


def imports(node):
    """The modules that are imported when the code runs, and not only for a type checker."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield getattr(node, "module", None) or node.names[0].name
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_every_package_is_a_layer():
    assert {path.parent.name for path in (ROOT / "ldr").glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_nothing_from_above(layer):
    above = LAYERS[LAYERS.index(layer) + 1 :]
    forbidden = [f"ldr.{name}" for name in above]
    forbidden += [library for library, user in LOWEST_USER.items() if user in above]
    for path in (ROOT / "ldr" / layer).rglob("*.py"):
        for name in imports(ast.parse(path.read_text(encoding="utf-8"))):
            assert not name.startswith(tuple(forbidden)), f"{path.name} imports {name}"
