"""Several outputs as one function, of the inputs and a last column that numbers the output."""

from typing import final

import numpy as np
from jaxtyping import Array, Float, Int

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import AnyArray, numpy_for
from dualgp.gps import JointModel, Prior
from dualgp.kernels import AbstractKernel, Coregional, Sum
from dualgp.kernels.base import summands
from dualgp.kernels.coregional import one_hot
from dualgp.likelihoods import AbstractLikelihood
from dualgp.likelihoods.gaussian import StackedGaussian
from dualgp.mean_functions import AbstractMeanFunction
from dualgp.parameters import Learnable, PositiveReal, Real, learnable, left_out

_MOST_RANK = 4
_SHARED = 0.7  # Of what the correlations suggest, so that every output starts with some of its own.
MOST_OUTPUTS = 64  # A stacked table has the square of this many targets for each row.


@final
class OutputMeans(AbstractMeanFunction):
    """A trainable level for each output."""

    constants: Learnable = learnable(Real, "constants")

    def at_row(self, x: Float[Array, " D"]) -> Float[Array, "..."]:
        return one_hot(x[-1], len(self.constants)) @ self.constants


def num_stacked(likelihood: AbstractLikelihood) -> int:
    """The number of outputs of a stacked model, and 0 for any other."""
    return likelihood.num_outputs if isinstance(likelihood, StackedGaussian) else 0


def for_every_output(X: Float[AnyArray, "N D"], count: int) -> Float[AnyArray, "_ _"]:
    """Each row `count` times in a row, numbered in a last column."""
    xp = numpy_for(X)
    return xp.column_stack([xp.repeat(X, count, axis=0), np.tile(np.arange(count), len(X))])


def require_each_output(is_seen: np.ndarray, names: tuple) -> None:
    if (count := is_seen.shape[1]) > MOST_OUTPUTS:
        raise ValueError(
            f"y has {count} columns, but at most {MOST_OUTPUTS} outputs can be correlated. Reduce "
            "them, as by PCA."
        )
    if (is_bare := is_seen.sum(0) < 2).any():
        raise ValueError(
            f"Output {names[is_bare.argmax()]!r} of y has fewer than two values. Drop it."
        )


def spread_out(
    values: Float[np.ndarray, " N"], outputs: Int[np.ndarray, " N"], count: int
) -> Float[np.ndarray, "N P"]:
    """Each value in the column of its output, as `StackedGaussian` reads them."""
    return np.where(outputs[:, None] == np.arange(count), values[:, None], np.nan)


def coregionalised(
    kernel: AbstractKernel, likelihood: StackedGaussian, data: Dataset, rank: int | None = None
) -> JointModel:
    """For stacked `data` whose outputs are standardised. It starts from their correlations."""
    count = likelihood.num_outputs
    values, axes = np.linalg.eigh(_correlations(data))
    kept = slice(-(rank or min(count - 1, _MOST_RANK)), None)
    loadings = axes[:, kept] * np.sqrt(_SHARED * values[kept].clip(0.01))
    variances = np.maximum(1 - np.sum(loadings**2, axis=1), 1 - _SHARED)
    shared = left_out(Real, loadings, "loadings"), left_out(PositiveReal, variances, "variances")
    parts = [Coregional(part, *shared) for part in summands(kernel)]
    means = OutputMeans(left_out(Real, np.zeros(count), "constants"))
    return Prior(parts[0] if len(parts) == 1 else Sum(parts), means) * likelihood


def _correlations(data: Dataset) -> Float[np.ndarray, "P P"]:
    """Over the inputs at which both outputs were seen, and shrunk where those are few."""
    X, y = np.asarray(data.X)[:, :-1], np.asarray(data.y)
    points = (X - X[0]) / np.where(np.ptp(X, axis=0) > 0, np.ptp(X, axis=0), 1.0)
    position = np.sum(points * np.cos(1.0 + np.arange(X.shape[1])), axis=1)
    places = np.unique(position, return_inverse=True)[1]
    counts, totals = (
        np.column_stack([np.bincount(places, column) for column in part.T])
        for part in (~np.isnan(y), np.nan_to_num(y))
    )
    means, is_seen = totals / np.maximum(counts, 1), 1.0 * (counts > 0)
    squares = (means**2).T @ is_seen + 4
    return np.where(np.eye(y.shape[1]), 1.0, means.T @ means / np.sqrt(squares * squares.T))
