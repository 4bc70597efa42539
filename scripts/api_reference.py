"""Write docs/api.md from the signatures and docstrings of the public API.

A class shows each documented member that this package defines, except those that are `INTERNAL`
and those that override a hook of Lightning or torch.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Container, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import ldr
from ldr.fitted.convergence import Convergence
from ldr.fitted.explanation.coefficients import MixedModel
from ldr.fitted.explanation.explanation import Explanation
from ldr.likelihoods.base import Likelihood
from ldr.training.cross_validation import Validation

PAGE = Path(__file__).resolve().parent.parent / "docs" / "api.md"
RESULTS = (Validation, Explanation, MixedModel, Convergence)
"""The classes that public calls return, and that no `__all__` names."""
ESTIMATORS = (ldr.LDRClassifier, ldr.LDRRegressor)
NEVER_CONSTRUCTED = (*RESULTS, ldr.FittedModel, ldr.nn.Predictive, ldr.nn.Prior, ldr.LDRError)
INTERNAL = {
    "Convergence": "compared to_json",
    "Explanation": "inputs one_row",
    "FittedModel": "example_numbers examples heads input_norm_quantile laplace_prior marks "
    "negatives predict_table prepared reporter versions weights",
    "LDRModule": "steady",
    "Predictive": "dtype log_density",
    "Student": "between own step",
    "TaskDataModule": "embed_with follow intercept size_batches",
}
"""The members and arguments that serve only the package itself."""
DOCUMENTED_OVERRIDES = ("forward", "from_datasets", "score")

INTRODUCTION = """\
# API reference

<!-- Written by scripts/api_reference.py from the docstrings. Edit those, and run it again. -->

This page lists the supported Python interface. Anything that neither this page nor the rest of the
manual names is internal, and may change. For worked examples, start with
[Use as a library](library.md). [Theory](theory.md#your-own-family) describes `ldr.theory`, and
`ldr COMMAND --help` lists the keys of each command.

The settings of `LDRModule` and `TaskDataModule` are those of the command line, and `[a,b]` stands
for a list. [The method](method.md) explains the former, and [Your own data](data.md) the latter.
Every `progress` is an optional function that is called with the work done so far and the total."""
_WIDTH = 100


def page() -> str:
    """The whole reference, as Markdown."""
    sections = {
        "The package": exported(ldr),
        "Results": {result.__name__: result for result in RESULTS},
        "The head as a layer": exported(ldr.nn),
    }
    contents = (bullet(f"{title}: {', '.join(map(link, x))}") for title, x in sections.items())
    blocks = [INTRODUCTION, "\n".join(contents)]
    for title, entries in sections.items():
        blocks.append(f"## {title}")
        for name, value in entries.items():
            blocks.extend(entry(name, value))
    return "\n\n".join(filter(None, blocks)) + "\n"


def exported(module: Any) -> dict[str, Any]:
    """The classes and functions in a module's `__all__`, by their full names."""
    found = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def link(name: str) -> str:
    """To an entry's heading, by the anchor that GitHub gives it."""
    return f"[`{name}`](#{name.replace('.', '').lower()})"


def entry(name: str, value: Any) -> Iterator[str]:
    """The blocks of Markdown for one class or function."""
    yield f"### `{name}`"
    if value not in NEVER_CONSTRUCTED:
        yield signature(name, value)
    if value in ESTIMATORS:
        yield markdown(value.__doc__, omit=inspect.signature(ldr.LDRModule).parameters)
        yield f"The other arguments are those of {link('ldr.LDRModule')}."
    else:
        yield markdown(value.__doc__)
    if not inspect.isclass(value):
        return
    if value not in NEVER_CONSTRUCTED:
        yield markdown(getattr(vars(value).get("__init__"), "__doc__", None) or "")
    if issubclass(value, Likelihood):  # whose methods are for the solvers
        return
    attributes, methods = [], []
    for member, kind, docstring in members(value):
        if callable(method := getattr(value, member, None)):
            title = f"{value.__name__}.{member}"
            methods += [f"#### `{title}`", signature(member, method), markdown(docstring)]
        else:
            attributes.append(bullet(f"`{member}` (`{kind}`): {docstring}"))
    if attributes:
        yield "Attributes:\n\n" + "\n".join(attributes)
    yield from methods


def members(cls: type) -> Iterator[tuple[str, str, str]]:
    """The name, the annotation and the docstring of each supported member."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("ldr.")]
    foreign = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    hidden = foreign.difference(DOCUMENTED_OVERRIDES) | internal(cls)
    for base in ours:
        for name, kind, docstring in definitions(base):
            if docstring and not name.startswith("_") and name not in hidden:
                yield name, kind, docstring
            hidden.add(name)


def definitions(cls: type) -> Iterator[tuple[str, str, str | None]]:
    """Those in a class's own body. Only the source has the docstrings of its fields."""
    for node, following in pairwise([*source(cls).body, None]):
        match node, following:
            case ast.FunctionDef(name=name), _:
                yield name, annotation(node.returns), ast.get_docstring(node)
            case ast.AnnAssign(ast.Name(name), kind), ast.Expr(ast.Constant(str(docstring))):
                yield name, annotation(kind), inspect.cleandoc(docstring)


def signature(name: str, value: Any) -> str:
    """A call with its defaults. Arguments show no types, whose spelling varies with Python."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name not in {"self", *internal(value)}
    ]
    call = f"{name}{inspect.Signature(parameters)}"
    if not inspect.isclass(value):
        call += f" -> {annotation(source(value).returns)}"
    return f"```text\n{wrapped(call, '    ')}\n```"


def markdown(docstring: str, omit: Container[str] = ()) -> str:
    """The docstring, with its `Args:` section as a list."""
    prose, _, arguments = inspect.cleandoc(docstring).partition("\n\nArgs:\n")
    items = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE)
    lines = [bullet(f"`{name}`: {text}") for name, text in items if name not in omit]
    return f"{prose}\n\nArguments:\n\n" + "\n".join(lines) if lines else prose


def bullet(text: str) -> str:
    return wrapped("- " + " ".join(text.split()), "  ")


def wrapped(text: str, indent: str) -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def internal(value: Any) -> set[str]:
    return set(INTERNAL.get(value.__name__, "").split())


def source(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def annotation(node: Any) -> str:
    """As the source spells it, without the quotes of a forward reference."""
    return ast.unparse(node).strip("'")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
