"""Kernels that depend only on the difference between their inputs.

Below, `r² = Σ_d (x_d - x'_d)² / lengthscale_d²`. See Rasmussen and Williams (2006), chapter 4.
"""

from collections.abc import Sequence
from typing import ClassVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dualgp.clues import Clues, Values
from dualgp.kernels.base import AbstractMatrixKernel
from dualgp.kernels.distance import centred, squared_distance, squared_exponential
from dualgp.kernels.features import Draws, draw_waves, waves
from dualgp.kernels.guesses import FACTORS, usual_lengthscale
from dualgp.parameters import Learnable, PositiveReal, learnable

# Factors on the usual lengthscale of a few columns, by how many of them matter.
_FEW_FACTORS = {1: (1 / 3, 1 / 9, 1 / 27), 2: (1, 1 / 3, 1 / 9), 4: (1, 1 / 3), 8: (1,)}
_IDLE = 6.0  # The factor for the other columns. It is short enough to leave them a gradient.


class AbstractRadialKernel(AbstractMatrixKernel):
    """`variance` times a correlation that is a function of `r²`."""

    lengthscale: Learnable = learnable(PositiveReal, "lengthscale", default=1.0)
    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)

    _per_column = ("lengthscale",)

    def propose(self, clues: Clues) -> Sequence[Values]:
        """Scales from the spread in `clues` down, for all columns and for the most relevant few."""
        xp, width = clues.numpy, clues.X.shape[1]
        usual, (first, *variances) = usual_lengthscale(width) * clues.spread, super().propose(clues)
        lengthscales = [factor * usual for factor in FACTORS]
        ranks = xp.argsort(xp.argsort(-clues.relevance)) if width > 1 else np.zeros(1)
        for count, factors in _FEW_FACTORS.items():
            if count < width:
                own = usual_lengthscale(count) * clues.spread
                lengthscales += [xp.where(ranks < count, f * own, _IDLE * usual) for f in factors]
        return [
            {**first, "lengthscale": usual},
            *({"lengthscale": s} for s in lengthscales),
            *variances,
        ]

    def _frequency_scales(self, key: Array, count: int) -> Float[Array, " count"]:
        """Draws of `s` such that `s N(0, I)` follows the spectral density."""
        return jnp.ones(count)

    def _precision(self, X: Float[Array, "N D"]) -> Float[Array, " D"]:
        return jnp.broadcast_to(self.lengthscale**-2, X.shape[1:])

    def _place(self, X: Float[Array, "N D"], reference: Float[Array, "R D"]) -> Float[Array, "N E"]:
        return (X - reference[:1]) / self.lengthscale

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Draws:
        return draw_waves(key, num_features, num_columns, self._frequency_scales)

    def _features(self, draws: Draws, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        return waves(draws, X / jnp.atleast_2d(self.lengthscale), self.variance)


@final
class RBF(AbstractRadialKernel):
    """`variance · exp(-r²/2)`, for infinitely smooth functions.

    Args:
        lengthscale: The unit in which the distance `r` is measured: one number, or one per column.
        variance: The variance of the function at any one input.
        active_dims: The columns to read, as a list of positions or a slice. All by default.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> kernel = gp.kernels.RBF(lengthscale=[1.0, 2.0], variance=3.0)
        >>> print(kernel.gram([[0.0, 0.0], [0.0, 2.0]]).as_matrix().round(2))
        [[3.   1.82]
         [1.82 3.  ]]
    """

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return squared_exponential(X1, X2, self._precision(X1), self.variance)


# Each Matérn correlation, as a function of `s = 2ν r²`, has the next rougher one as its
# derivative. Saying so keeps autodiff away from the square root's infinite slope at zero.


@jax.custom_jvp
def _matern12(s: Array) -> Array:
    return jnp.exp(-jnp.sqrt(s))


@jax.custom_jvp
def _matern32(s: Array) -> Array:
    return (1 + jnp.sqrt(s)) * _matern12(s)


@jax.custom_jvp
def _matern52(s: Array) -> Array:
    return (1 + jnp.sqrt(s) + s / 3) * _matern12(s)


def _matern12_slope(s: Array) -> Array:
    # Points within 1e-10 lengthscales count as sitting on the kink, where zero is a subgradient.
    # Any closer and the 1/r below would magnify the rounding in the distance's derivative.
    apart = s > 1e-20
    return jnp.where(apart, -0.5 * _matern12(s) / jnp.sqrt(jnp.where(apart, s, 1.0)), 0.0)


_matern12.defjvps(lambda ds, _, s: _matern12_slope(s) * ds)
_matern32.defjvps(lambda ds, _, s: -0.5 * _matern12(s) * ds)
_matern52.defjvps(lambda ds, _, s: -1 / 6 * _matern32(s) * ds)


class AbstractMatern(AbstractRadialKernel):
    """A Matérn kernel, whose spectral density is a Student-t with `2ν` degrees of freedom."""

    _twice_nu: ClassVar[int]

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        correlation = {1: _matern12, 3: _matern32, 5: _matern52}[self._twice_nu]
        scaled = squared_distance(X1, X2, self._twice_nu * self._precision(X1))
        return self.variance * correlation(scaled)

    def _frequency_scales(self, key: Array, count: int) -> Float[Array, " count"]:
        # A sum of squares compiles far faster than the rejection loop of `jax.random.chisquare`.
        return jax.lax.rsqrt(jnp.mean(jax.random.normal(key, (self._twice_nu, count)) ** 2, axis=0))


@final
class Matern12(AbstractMatern):
    """`variance · exp(-r)`, for functions that are continuous but nowhere differentiable.

    Args:
        lengthscale: The unit in which the distance `r` is measured: one number, or one per column.
        variance: The variance of the function at any one input.
        active_dims: The columns to read, as a list of positions or a slice. All by default.
    """

    _twice_nu = 1


@final
class Matern32(AbstractMatern):
    """`variance · (1 + √3 r) exp(-√3 r)`, for functions with one derivative.

    Args:
        lengthscale: The unit in which the distance `r` is measured: one number, or one per column.
        variance: The variance of the function at any one input.
        active_dims: The columns to read, as a list of positions or a slice. All by default.
    """

    _twice_nu = 3


@final
class Matern52(AbstractMatern):
    """`variance · (1 + √5 r + 5r²/3) exp(-√5 r)`, for functions with two derivatives.

    Args:
        lengthscale: The unit in which the distance `r` is measured: one number, or one per column.
        variance: The variance of the function at any one input.
        active_dims: The columns to read, as a list of positions or a slice. All by default.
    """

    _twice_nu = 5


@final
class RationalQuadratic(AbstractRadialKernel):
    """`variance · (1 + r²/(2 alpha))^-alpha`: a mixture of RBFs over lengthscales.

    Args:
        lengthscale: The unit in which the distance `r` is measured: one number, or one per column.
        variance: The variance of the function at any one input.
        alpha: The larger it is, the more alike the mixed lengthscales are.
        active_dims: The columns to read, as a list of positions or a slice. All by default.
    """

    alpha: Learnable = learnable(PositiveReal, "alpha", default=1.0)

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        scaled = squared_distance(X1, X2, self._precision(X1) / (2 * self.alpha))
        return self.variance * jnp.exp(-self.alpha * jnp.log1p(scaled))

    def _frequency_scales(self, key: Array, count: int) -> Float[Array, " count"]:
        return jnp.sqrt(jax.random.gamma(key, self.alpha, (count,)) / self.alpha)


@final
class Periodic(AbstractMatrixKernel):
    """`variance · exp(-½ Σ_d sin²(π (x_d - x'_d) / period_d) / lengthscale_d²)`.

    This is an RBF on inputs wrapped onto one circle per column (MacKay 1998).

    Args:
        lengthscale: The smoothness within a cycle, with no units: one number, or one per column.
        variance: The variance of the function at any one input.
        period: The length of a cycle: one number, or one per column.
        active_dims: The columns to read, as a list of positions or a slice. All by default.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> print(f"{gp.kernels.Periodic(period=7.0)(0.0, 14.0):.2f}")
        1.00
    """

    lengthscale: Learnable = learnable(PositiveReal, "lengthscale", default=1.0)
    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)
    period: Learnable = learnable(PositiveReal, "period", default=1.0)

    _per_column = ("lengthscale", "period")

    def propose(self, clues: Clues) -> Sequence[Values]:
        """The peaks of a periodogram of `clues`, and multiples, since a peak may be a harmonic."""
        (best, *others), (first, *variances) = clues.periods(9), super().propose(clues)
        xp, width = clues.numpy, len(best)
        smooth = np.full(width, usual_lengthscale(width))
        # A few columns are tried one by one, and many all at once.
        columns = np.eye(width, dtype=bool) if width <= 3 else np.ones((1, width), bool)
        periods = [
            {"period": xp.where(column, period, np.nan)}
            for column in columns
            for period in (*others, 2 * best, 3 * best)
        ]
        shapes = [{"lengthscale": factor * smooth} for factor in (2.5, 0.4, 0.16)]
        return [{**first, "period": best, "lengthscale": smooth}, *periods, *shapes, *variances]

    def step_units(self, clues: Clues) -> Values:
        """A change in the period adds up over all of the cycles that `clues` span."""
        return {"period": 1 / clues.numpy.maximum(clues.span / clues.numpy.asarray(self.period), 1)}

    def _on_circles(self, X: Float[Array, "N D"]) -> Float[Array, "N 2*D"]:
        period, radius = jnp.atleast_2d(self.period, 0.5 / self.lengthscale)
        # The remainder is exact, so no accuracy is lost however many periods have passed.
        angle = jnp.fmod(X, period) * (2 * jnp.pi / period)
        return jnp.hstack([radius * jnp.cos(angle), radius * jnp.sin(angle)])

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        A, B = map(self._on_circles, centred(X1, X2))
        return squared_exponential(A, B, jnp.ones(A.shape[1]), self.variance)

    def _place(self, X: Float[Array, "N D"], reference: Float[Array, "R D"]) -> Float[Array, "N E"]:
        return self._on_circles(X - reference[:1])

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Draws:
        return draw_waves(key, num_features, 2 * num_columns, lambda _, count: jnp.ones(count))

    def _features(self, draws: Draws, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        return waves(draws, self._on_circles(X), self.variance)


@final
class White(AbstractMatrixKernel):
    """Independent noise on every evaluation: `variance · I` in `gram`, and no cross-covariance.

    Args:
        variance: The variance of the noise.
        active_dims: The columns to read, as a list of positions or a slice. All by default.
    """

    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return jnp.zeros((len(X1), len(X2)))

    def _gram(self, X: Float[Array, "N D"]) -> Float[Array, "N N"]:
        return self.variance * jnp.eye(len(X))

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Draws:
        raise NotImplementedError(
            "The kernel White cannot be sampled as a function: its noise is new at every "
            "evaluation. Put the noise in the likelihood, or draw joint samples at fixed inputs "
            "with q(X).sample(key)."
        )
