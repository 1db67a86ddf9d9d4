"""Models that keep a site on each training row: what `fit_exact` and `fit_neighbours` return."""

from dualgp.row_posteriors.models import ExactPosterior, NeighbourPosterior

__all__ = ["ExactPosterior", "NeighbourPosterior"]
