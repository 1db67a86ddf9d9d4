"""Lower bounds on the log marginal likelihood. Training minimises their negatives."""

from dualgp.objectives.bounds import (
    collapsed_elbo,
    dual_elbo,
    elbo,
    log_marginal_likelihood,
    row_sum,
    tight_elbo,
)

__all__ = [
    "collapsed_elbo",
    "dual_elbo",
    "elbo",
    "log_marginal_likelihood",
    "row_sum",
    "tight_elbo",
]
