"""What Baxter (1997) and Opper and Haussler prove, as things to measure. Units are nats.

The estimators work on any `Family`. The three experiments return their tables by name.
"""

from ldr.theory.bounds import local_dimension, lower_bound, upper_bound
from ldr.theory.distances import fisher_information, hellinger, kl
from ldr.theory.estimate import Estimate
from ldr.theory.families import Coin, Gaussian, Logistic, Perceptron, TanhNetwork, Threshold
from ldr.theory.family import Family
from ldr.theory.family_survey import survey
from ldr.theory.information import entropic_error, j_curve, mutual_information
from ldr.theory.network_risk import ldr_network
from ldr.theory.seen_tasks import task_prior
from ldr.theory.shared_mean import gaussian_mean

__all__ = [
    "Coin",
    "Estimate",
    "Family",
    "Gaussian",
    "Logistic",
    "Perceptron",
    "TanhNetwork",
    "Threshold",
    "entropic_error",
    "fisher_information",
    "gaussian_mean",
    "hellinger",
    "j_curve",
    "kl",
    "ldr_network",
    "local_dimension",
    "lower_bound",
    "mutual_information",
    "survey",
    "task_prior",
    "upper_bound",
]
