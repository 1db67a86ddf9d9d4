"""Kernels that depend on where their inputs are, and not only on how far apart."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._numerics.arrays import Integer, require_count
from dualgp.clues import Clues, Values
from dualgp.kernels.base import AbstractMatrixKernel
from dualgp.kernels.features import Draws, draw_signs
from dualgp.parameters import Learnable, PositiveReal, learnable


class AbstractDotProductKernel(AbstractMatrixKernel):
    """`(shift + Σ_d variance_d x_d x'_d)^degree`."""

    if TYPE_CHECKING:  # Fields here would change the order of the subclasses' arguments.
        degree, shift, variance = 1, Learnable(), Learnable()

    _per_column = ("variance",)

    def propose(self, clues: Clues) -> Sequence[Values]:
        """Slopes at which the columns of `clues` explain equal parts, from 0 or their mean."""
        has_shift, width = isinstance(self, Polynomial), clues.X.shape[1]
        proposals: list[Values] = []
        for size in (clues.spread**2 + clues.centre**2, clues.spread**2):
            for variance in clues.variances:
                root = variance ** (1 / self.degree) / (1 + has_shift)  # type: ignore[operator]
                proposals.append(
                    {"variance": root / (width * size)} | ({"shift": root} if has_shift else {})
                )
        return proposals

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return (self.shift + (X1 * jnp.atleast_2d(self.variance)) @ X2.T) ** self.degree

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return (self.shift + jnp.sum(jnp.atleast_2d(self.variance) * X**2, axis=1)) ** self.degree

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Draws:
        return draw_signs(key, self.degree, num_columns, num_features)

    def _features(self, draws: Draws, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        # A product of independent random projections (Kar and Karnick 2012).
        projections = (X * jnp.sqrt(jnp.atleast_2d(self.variance))) @ draws
        return jnp.prod(jnp.sqrt(self.shift) + projections, axis=0)


@final
class Linear(AbstractDotProductKernel):
    """`Σ_d variance_d x_d x'_d`: linear functions through the origin.

    Args:
        variance: The variance of the slope: one number, or one per column.
        active_dims: The columns to read, as a list of positions or a slice. All by default.
    """

    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)

    degree, shift = 1, 0.0  # type: ignore[assignment]


def _as_degree(degree: Integer) -> int:
    return require_count("degree", degree)


@final
class Polynomial(AbstractDotProductKernel):
    """`(shift + Σ_d variance_d x_d x'_d)^degree`.

    Args:
        degree: A positive integer, which is not trained.
        shift: The weight of the lower powers.
        variance: The weight of the inner product: one number, or one per column.
        active_dims: The columns to read, as a list of positions or a slice. All by default.
    """

    degree: int = eqx.field(static=True, default=2, converter=_as_degree)
    shift: Learnable = learnable(PositiveReal, "shift", default=1.0)
    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)
