"""Three ways to store `q(u)`, each a map to and from one whitened Gaussian."""

from dualgp.variational_families.base import AbstractVariationalFamily
from dualgp.variational_families.dual import DualVariationalGaussian
from dualgp.variational_families.moments import VariationalGaussian, WhitenedVariationalGaussian

__all__ = [
    "AbstractVariationalFamily",
    "DualVariationalGaussian",
    "VariationalGaussian",
    "WhitenedVariationalGaussian",
]
