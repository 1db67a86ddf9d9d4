"""Covariance functions. Combine them with `+` and `*`, or subclass `AbstractKernel`."""

from dualgp.kernels.base import AbstractKernel, Constant, GramMatrix, Product, Sum
from dualgp.kernels.categorical import Categorical
from dualgp.kernels.coregional import Coregional
from dualgp.kernels.features import RandomFeatures
from dualgp.kernels.nonstationary import Linear, Polynomial
from dualgp.kernels.stationary import (
    RBF,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RationalQuadratic,
    White,
)
from dualgp.kernels.warped import Deep, OnSphere

__all__ = [
    "RBF",
    "AbstractKernel",
    "Categorical",
    "Constant",
    "Coregional",
    "Deep",
    "GramMatrix",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "OnSphere",
    "Periodic",
    "Polynomial",
    "Product",
    "RandomFeatures",
    "RationalQuadratic",
    "Sum",
    "White",
]
