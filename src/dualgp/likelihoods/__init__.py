"""Observation models p(y | f), their expectations under a Gaussian f, and their predictions."""

from dualgp.likelihoods.base import AbstractLikelihood
from dualgp.likelihoods.binary import Bernoulli
from dualgp.likelihoods.gaussian import Gaussian

__all__ = ["AbstractLikelihood", "Bernoulli", "Gaussian"]
