"""The likelihoods, a file for each. All that depends on the kind of label is in this package."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from ldr.errors import check_choice

if TYPE_CHECKING:
    from ldr.likelihoods.base import Likelihood

# By import path, so that `--help` can list them without importing torch.
LIKELIHOODS = {
    "bernoulli": "ldr.likelihoods.bernoulli:Bernoulli",
    "student": "ldr.likelihoods.student:Student",
    "gaussian": "ldr.likelihoods.gaussian:Gaussian",
    "binomial": "ldr.likelihoods.binomial:Binomial",
    "poisson": "ldr.likelihoods.poisson:Poisson",
    "negative_binomial": "ldr.likelihoods.negative_binomial:NegativeBinomial",
    "ordinal": "ldr.likelihoods.ordinal:Ordinal",
    "categorical": "ldr.likelihoods.categorical:Categorical",
    "lognormal": "ldr.likelihoods.lognormal:LogNormal",
    "weibull": "ldr.likelihoods.weibull:Weibull",
}
AUTO = {"auto": "student", "auto_gaussian": "gaussian"}
"""The settings that choose from the labels, and what each gives plain numbers."""


def likelihood_class(name: str) -> "type[Likelihood]":
    """The class that is registered under this name."""
    check_choice("likelihood", name, LIKELIHOODS)
    return resolve_name(LIKELIHOODS[name])


def likelihood_from_json(kind: str, **fields: Any) -> "Likelihood":
    """The inverse of `Likelihood.to_json`."""
    saved_as = {cls().to_json()["kind"]: cls for cls in map(likelihood_class, LIKELIHOODS)}
    check_choice("The model's likelihood", kind, saved_as)
    return saved_as[kind](**fields)
