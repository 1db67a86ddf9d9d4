"""A kernel on columns whose numbers are only the names of levels."""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dualgp.clues import Clues, Values
from dualgp.kernels.base import AbstractMatrixKernel
from dualgp.kernels.columns import Role, active_columns
from dualgp.kernels.features import Draws, draw_signs, waves
from dualgp.parameters import (
    Learnable,
    ParameterLike,
    PositiveReal,
    Real,
    is_wrapper,
    learnable,
    parameter_shape,
)

_SAME = 1e-6  # An inducing input's level survives the rounding of an optimiser's change of units.
_TURNS = 4096  # Of a random wave from one whole number to the next, so that fractions differ too.


def _as_loadings(loadings: ParameterLike | None) -> PyTree:
    if loadings is None:
        return None
    loadings = loadings if is_wrapper(loadings) else Real(loadings, name="loadings")  # type: ignore[arg-type]
    if len(shape := parameter_shape(loadings)) != 2:
        raise ValueError(f"loadings must have a row for each level, but has shape {shape}.")
    return loadings


@final
class Categorical(AbstractMatrixKernel):
    """`variance · exp(-Σ_d [x_d ≠ x'_d] / lengthscale_d²)`, on columns of levels.

    Any two levels of a column are equally alike, so the cost does not depend on their number, and a
    new level gets what they share. In a sum it is a random effect. In a product, each level has its
    own version of the other factor's function.

    Args:
        lengthscale: The longer, the more alike the levels: one number, or one per column.
        variance: The variance of the function at any one input.
        loadings: `(levels, rank)`, for one column with the levels 0, 1, and so on. Their products
            `W Wᵀ` are added, so the covariance between levels is learned. They must not start at 0.
        active_dims: The columns to read, as a list of positions or a slice. All by default.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> print(gp.kernels.Categorical(1.0, 2.0).cross_covariance([7], [7, 8, 500]).round(2))
        [[2.   0.74 0.74]]
    """

    lengthscale: Learnable = learnable(PositiveReal, "lengthscale", default=1.0)
    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)
    loadings: PyTree = eqx.field(default=None, converter=_as_loadings)

    _per_column = ("lengthscale",)

    def propose(self, clues: Clues) -> Sequence[Values]:
        """From levels that are nearly alike to unrelated ones, whatever `clues` name them."""
        usual, (first, *variances) = np.full(clues.X.shape[1], 1.0), super().propose(clues)
        usual *= 1.5 * len(usual) ** 0.5
        others = [{"lengthscale": factor * usual} for factor in (0.4, 3.0)]
        return [{**first, "lengthscale": usual}, *others, *variances]

    def _check(self, num_columns: int) -> None:
        super()._check(num_columns)
        if self.loadings is not None and num_columns != 1:
            raise ValueError(
                f"loadings of Categorical are for one column, but it reads {num_columns}. Set "
                "active_dims, and multiply or add a kernel for each column."
            )

    def _roles(self, num_columns: int) -> dict[int, Role]:
        return dict.fromkeys(active_columns(self, num_columns), "level")

    def _rates(self, X: Float[Array, "N D"]) -> Float[Array, " D"]:
        return jnp.broadcast_to(self.lengthscale**-2, X.shape[1:])

    def _loaded(self, X: Float[Array, "N D"]) -> Float[Array, "N R"]:
        """Zero for a level that has no row of loadings."""
        if self.loadings is None:
            return X[:, :0]
        index = jnp.clip(jnp.round(X[:, 0]), 0, len(self.loadings) - 1)
        return self.loadings[index.astype(int)] * (jnp.abs(X - index[:, None]) < _SAME)

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        cross = self.variance * jnp.exp(-_differences(X1, X2, self._rates(X1)))
        return cross if self.loadings is None else cross + self._loaded(X1) @ self._loaded(X2).T

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return self.variance + jnp.sum(self._loaded(X) ** 2, axis=1)

    def _place(self, X: Float[Array, "N D"], reference: Float[Array, "R D"]) -> Float[Array, "N E"]:
        """Each level is a random point, and the columns' points are added: few axes serve many."""
        width = min(4 + 2 * X.shape[1], 24)
        angles = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, X.shape[1], width))
        radii = jnp.sqrt(-2 * jnp.expm1(-self._rates(X)) / width)
        points = radii @ jnp.cos(_TURNS * angles[0] * X[:, :, None] + angles[1])
        return jnp.hstack([points, self._loaded(X) / jnp.sqrt(self._diagonal(reference).mean())])

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Draws:
        key, sign_key = jax.random.split(key)
        rank = 0 if self.loadings is None else self.loadings.shape[1]
        shape = 3, num_columns, num_features
        return jax.random.uniform(key, shape), draw_signs(sign_key, rank, num_features)

    def _features(self, draws: Draws, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        # A column is ignored as often as its levels correlate, and otherwise scrambles the phase.
        (chances, turns, phases), signs = draws
        counts = chances > jnp.exp(-self._rates(X))[:, None]
        wave = 2 * np.pi * _TURNS * turns * counts, 2 * np.pi * phases[:1]
        return waves(wave, X, self.variance) + self._loaded(X) @ signs


def _differences(
    X1: Float[Array, "M D"], X2: Float[Array, "N D"], rates: Float[Array, " D"]
) -> Float[Array, "M N"]:
    """A column at a time, in both directions of autodiff, so that no `M x N x D` array is held."""

    @jax.checkpoint
    def add(total: Array, column: tuple) -> tuple[Array, None]:
        a, b, rate = column
        return total + jnp.where(jnp.abs(a[:, None] - b[None]) < _SAME, 0.0, rate), None

    return jax.lax.scan(add, jnp.zeros((len(X1), len(X2))), (X1.T, X2.T, rates))[0]
