"""Sparse Gaussian processes in JAX, trained through their likelihood sites."""

import importlib
from types import ModuleType

from dualgp import (
    gps,
    inducing,
    io,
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
from dualgp._data.dataset import Dataset
from dualgp._inference.online import update
from dualgp.io.models import load, save
from dualgp.io.summaries import summary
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
    "io",
    "kernels",
    "likelihoods",
    "load",
    "mean_functions",
    "natural_gradients",
    "objectives",
    "parameters",
    "priors",
    "save",
    "summary",
    "training",
    "update",
    "variational_families",
]


def __getattr__(name: str) -> ModuleType:
    # These are slow to import, and the first two need optional extras.
    if name in ("estimators", "plots", "reference"):
        return importlib.import_module(f"dualgp.{name}")
    raise AttributeError(f"module 'dualgp' has no attribute {name!r}")
