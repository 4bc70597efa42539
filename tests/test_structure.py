"""Imports run one way, likelihoods keep to their package, and what is public is documented."""

import ast
import re

import pytest

from ldr.likelihoods import LIKELIHOODS, likelihood_class
from tests.support import ROOT

LAYERS = [
    "likelihoods",
    "ragged",
    "inference",
    "nn",
    "data",
    "export",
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


def branches_on_a_likelihood(source):
    """Where code branches on a likelihood's name or class, or looks something up by one."""
    names = {*LIKELIHOODS, *(likelihood_class(name).__name__ for name in LIKELIHOODS)}

    def tested(node):
        match node:
            case ast.Compare() | ast.MatchValue() | ast.MatchClass():
                return [node]
            case ast.Call(func=ast.Name("isinstance" | "issubclass")):
                return node.args[1:]
            case ast.Dict():
                return filter(None, node.keys)
        return []

    parts = (x for node in ast.walk(ast.parse(source)) for x in tested(node))
    return [x for x in map(ast.unparse, parts) if names & set(re.findall(r"(?<!data\.)\b\w+", x))]


@pytest.mark.parametrize(
    "source",
    ['x == "poisson"', 'x in ("a", "gaussian")', "isinstance(x, Bernoulli)", '{"poisson": 1}[x]'],
)
def test_the_check_on_likelihoods_sees_each_kind_of_branch(source):
    assert branches_on_a_likelihood(source)


def test_no_other_file_tests_a_likelihoods_name():
    found = {
        path.relative_to(ROOT).as_posix(): branches
        for path in ROOT.glob("ldr/**/*.py")
        if not {"likelihoods", "kernels"} & set(path.relative_to(ROOT).parts)
        and (branches := branches_on_a_likelihood(path.read_text(encoding="utf-8")))
    }
    assert found == {"ldr/theory/families.py": ["'gaussian'"]}  # a family of `ldr bounds`


def test_only_the_likelihoods_know_of_weibull():
    knowing = (x for x in ROOT.glob("ldr/**/*.py") if b"weibull" in x.read_bytes().lower())
    assert {path.parent.name for path in knowing} == {"likelihoods"}


def undocumented(tree, inherited):
    """A method may leave its docstring to the one that it overrides."""
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            overrides = getattr(tree, "bases", None) and node.name in inherited
            if not (ast.get_docstring(node) or overrides):
                yield node.name
            if isinstance(node, ast.ClassDef):
                yield from (f"{node.name}.{name}" for name in undocumented(node, inherited))


def test_what_is_public_has_a_docstring():
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.glob("ldr/**/*.py")}
    functions = (x for tree in trees.values() for x in ast.walk(tree))
    documented = {x.name for x in functions if type(x) is ast.FunctionDef and ast.get_docstring(x)}
    missing = [
        f"{path.name}: {name}"
        for path, tree in trees.items()
        for name in undocumented(tree, documented)
        if not name.startswith(
            ("Vector.", "Tangent.", "Symbol.")
        )  # whose methods are torch's of the same names
    ]
    assert missing == []
