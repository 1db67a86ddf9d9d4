"""Observation models p(y | f), their expectations under a Gaussian f, and their predictions."""

from dualgp.likelihoods.base import AbstractLikelihood
from dualgp.likelihoods.classes import Bernoulli, Ordinal, Softmax
from dualgp.likelihoods.continuous import Beta, Gamma, StudentT
from dualgp.likelihoods.counts import Binomial, NegativeBinomial, Poisson
from dualgp.likelihoods.gaussian import Gaussian, HeteroscedasticGaussian
from dualgp.likelihoods.predictive import Predictive

#: The likelihoods whose mean is `exp(f)`.
LOG_LINKED = Poisson, NegativeBinomial, Gamma

__all__ = [
    "AbstractLikelihood",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Gamma",
    "Gaussian",
    "HeteroscedasticGaussian",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "Predictive",
    "Softmax",
    "StudentT",
]
