"""Lower bounds on the log marginal likelihood. Training minimises their negatives."""

from dualgp.objectives.bounds import collapsed_elbo, dual_elbo, elbo, tight_elbo

__all__ = ["collapsed_elbo", "dual_elbo", "elbo", "tight_elbo"]
