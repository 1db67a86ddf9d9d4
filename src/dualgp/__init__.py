"""Sparse Gaussian processes in JAX, trained through their likelihood sites."""

from dualgp import (
    gps,
    inducing,
    kernels,
    likelihoods,
    mean_functions,
    natural_gradients,
    objectives,
    parameters,
    priors,
    training,
    variational_families,
)
from dualgp.dataset import Dataset
from dualgp.online import update
from dualgp.parameters import freeze
from dualgp.training import TrainingDiverged, fit, fit_ep, fit_lbfgs, fit_natgrads

__all__ = [
    "Dataset",
    "TrainingDiverged",
    "fit",
    "fit_ep",
    "fit_lbfgs",
    "fit_natgrads",
    "freeze",
    "gps",
    "inducing",
    "kernels",
    "likelihoods",
    "mean_functions",
    "natural_gradients",
    "objectives",
    "parameters",
    "priors",
    "training",
    "update",
    "variational_families",
]
