"""Expectation propagation for logistic regression in NumPy and SciPy, with its yardsticks."""

from dualgp.reference.ep import EPResult, Update, ep_logit
from dualgp.reference.gaussian import Gaussian
from dualgp.reference.yardsticks import GridPosterior, exact_logit, laplace_logit

__all__ = [
    "EPResult",
    "Gaussian",
    "GridPosterior",
    "Update",
    "ep_logit",
    "exact_logit",
    "laplace_logit",
]
