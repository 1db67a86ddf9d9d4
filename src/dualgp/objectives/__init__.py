"""Lower bounds on the log marginal likelihood. Training minimises their negatives."""

from dualgp.objectives.bounds import collapsed_elbo, dual_elbo, elbo, row_sum, tight_elbo

__all__ = ["collapsed_elbo", "dual_elbo", "elbo", "row_sum", "tight_elbo"]
