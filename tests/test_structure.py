"""Imports run one way, likelihoods keep to their package, and what is public is documented."""

import ast

import pytest

from ldr.likelihoods import LIKELIHOODS, likelihood_class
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


def mentions_of_likelihoods(source):
    """The lines of code that have a likelihood's name as a string, or import its file."""
    kinds = [likelihood_class(name) for name in LIKELIHOODS]
    names = {*LIKELIHOODS, *(kind.__name__ for kind in kinds)}
    modules = {kind.__module__ for kind in kinds}
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if (isinstance(node, ast.Constant) and node.value in names)
        or (isinstance(node, ast.Import | ast.ImportFrom) and modules & set(imports(node)))
    ]


def test_no_other_file_tests_a_likelihoods_name():
    assert mentions_of_likelihoods('x = 1\nif kind == "poisson": pass') == [2]
    found = {
        path.relative_to(ROOT / "ldr").as_posix(): len(lines)
        for path in (ROOT / "ldr").rglob("*.py")
        if not {"likelihoods", "kernels"} & set(path.relative_to(ROOT).parts)
        and (lines := mentions_of_likelihoods(path.read_text(encoding="utf-8")))
    }
    # These choose a likelihood, and do not ask which they were given.
    assert found == {}
