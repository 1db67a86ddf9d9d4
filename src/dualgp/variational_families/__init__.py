"""Three ways to store `q(u)`, each a map to and from one whitened Gaussian, and their parts."""

from dualgp._sparse.basis import Basis
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import Sites
from dualgp.variational_families.base import AbstractVariationalFamily
from dualgp.variational_families.dual import DualVariationalGaussian, HoldSites
from dualgp.variational_families.moments import (
    AbstractMomentFamily,
    HoldMoments,
    HoldWhitened,
    VariationalGaussian,
    WhitenedVariationalGaussian,
)

__all__ = [
    "AbstractMomentFamily",
    "AbstractVariationalFamily",
    "Basis",
    "DualVariationalGaussian",
    "HoldMoments",
    "HoldSites",
    "HoldWhitened",
    "Posterior",
    "Sites",
    "VariationalGaussian",
    "WhitenedVariationalGaussian",
]
