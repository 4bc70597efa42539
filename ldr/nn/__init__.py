"""`BayesianHead` as a PyTorch layer, with the classes that it takes and returns."""

from ldr.likelihoods.gaussian import Gaussian
from ldr.likelihoods.predictive import Predictive
from ldr.likelihoods.student import Student
from ldr.nn.head import BayesianHead, Posterior, Prior

__all__ = ["BayesianHead", "Gaussian", "Posterior", "Predictive", "Prior", "Student"]
