"""The likelihoods, a file for each. All that depends on the kind of label is in this package."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from ldr.errors import check_choice

if TYPE_CHECKING:
    from ldr.data.table import Table
    from ldr.likelihoods.base import Likelihood

# By import path, so that `--help` can list them without importing torch.
LIKELIHOODS = {
    "bernoulli": "ldr.likelihoods.bernoulli:Bernoulli",
    "gaussian": "ldr.likelihoods.gaussian:Gaussian",
    "poisson": "ldr.likelihoods.poisson:Poisson",
}


def likelihood_class(name: str) -> "type[Likelihood]":
    """The class that is registered under this name."""
    check_choice("likelihood", name, LIKELIHOODS)
    return resolve_name(LIKELIHOODS[name])


def likelihood_from_json(kind: str, **fields: Any) -> "Likelihood":
    """The inverse of `Likelihood.to_json`."""
    saved_as = {cls().to_json()["kind"]: cls for cls in map(likelihood_class, LIKELIHOODS)}
    check_choice("The model's likelihood", kind, saved_as)
    return saved_as[kind](**fields)


def fit_likelihood(name: str, table: "Table", column: str, positive: str | None) -> "Likelihood":
    """The likelihood of a column of training labels. `auto` chooses by how many values it has."""
    if name == "auto":
        binary = positive is not None or len(table.distinct(column)) <= 2
        name = "bernoulli" if binary else "gaussian"
    return likelihood_class(name).fit(table, column, positive)
