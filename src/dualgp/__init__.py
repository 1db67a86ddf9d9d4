"""Sparse Gaussian processes in JAX, trained through their likelihood sites."""

import importlib
from types import ModuleType

from dualgp import (
    clues,
    explanations,
    gps,
    inducing,
    io,
    kernels,
    likelihoods,
    mean_functions,
    natural_gradients,
    objectives,
    outputs,
    parameters,
    priors,
    row_posteriors,
    training,
    variational_families,
)
from dualgp._data.dataset import Dataset
from dualgp._inference.leave_one_out import leave_one_out
from dualgp._inference.online import update
from dualgp._initialise.start import initialise
from dualgp.explanations import coefficients, effect, importance
from dualgp.io.models import load, save
from dualgp.io.summaries import summary
from dualgp.parameters import freeze
from dualgp.training import (
    TrainingDiverged,
    fit,
    fit_ep,
    fit_exact,
    fit_lbfgs,
    fit_natgrads,
    fit_neighbours,
    fit_outputs,
)

__all__ = [
    "Dataset",
    "TrainingDiverged",
    "clues",
    "coefficients",
    "effect",
    "explanations",
    "fit",
    "fit_ep",
    "fit_exact",
    "fit_lbfgs",
    "fit_natgrads",
    "fit_neighbours",
    "fit_outputs",
    "freeze",
    "gps",
    "importance",
    "inducing",
    "initialise",
    "io",
    "kernels",
    "leave_one_out",
    "likelihoods",
    "load",
    "mean_functions",
    "natural_gradients",
    "objectives",
    "outputs",
    "parameters",
    "priors",
    "row_posteriors",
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
