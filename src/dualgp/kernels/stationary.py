"""Kernels that depend only on the difference between their inputs.

Below, `r² = Σ_d (x_d - x'_d)² / lengthscale_d²`. See Rasmussen and Williams (2006), chapter 4.
"""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp.kernels.base import AbstractMatrixKernel
from dualgp.kernels.columns import require_per_column, require_scalar
from dualgp.kernels.distance import centred, squared_distance, squared_exponential
from dualgp.kernels.features import draw_waves, waves
from dualgp.parameters import Learnable, PositiveReal, learnable


def usual_lengthscale(num_columns: int) -> float:
    """A start for standardised inputs, at which two typical rows are two lengthscales apart."""
    return 0.7 * math.sqrt(num_columns)


class AbstractRadialKernel(AbstractMatrixKernel):
    """`variance` times a correlation that is a function of `r²`."""

    lengthscale: Learnable = learnable(PositiveReal, "lengthscale", default=1.0)
    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)

    @abc.abstractmethod
    def _frequency_scales(self, key: Array, count: int) -> Float[Array, " count"]:
        """Draws of `s` such that `s N(0, I)` follows the spectral density."""

    def _check(self, num_columns: int) -> None:
        require_per_column(self, "lengthscale", num_columns)
        require_scalar(self, "variance")

    def _precision(self, X: Float[Array, "N D"]) -> Float[Array, " D"]:
        return jnp.broadcast_to(self.lengthscale**-2, X.shape[1:])

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return jnp.full(len(X), self.variance)

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Any:
        normal_key, scale_key, phase_key = jax.random.split(key, 3)
        pairs = (num_features + 1) // 2
        normal = jax.random.normal(normal_key, (num_columns, pairs))
        scales = self._frequency_scales(scale_key, pairs)
        return draw_waves(phase_key, normal * scales, num_features)

    def _features(self, draws: Any, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        return waves(draws, X / self.lengthscale, self.variance)


class RBF(AbstractRadialKernel):
    """`variance · exp(-r²/2)`, for infinitely smooth functions."""

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return squared_exponential(X1, X2, self._precision(X1), self.variance)

    def _frequency_scales(self, key: Array, count: int) -> Float[Array, " count"]:
        return jnp.ones(count)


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


def _student_scales(key: Array, count: int, degrees_of_freedom: int) -> Float[Array, " count"]:
    # A sum of squares compiles far faster than the rejection loop of `jax.random.chisquare`.
    return jax.lax.rsqrt(jnp.mean(jax.random.normal(key, (degrees_of_freedom, count)) ** 2, axis=0))


class Matern12(AbstractRadialKernel):
    """`variance · exp(-r)`, for functions that are continuous but nowhere differentiable."""

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return self.variance * _matern12(squared_distance(X1, X2, self._precision(X1)))

    def _frequency_scales(self, key: Array, count: int) -> Float[Array, " count"]:
        return _student_scales(key, count, 1)


class Matern32(AbstractRadialKernel):
    """`variance · (1 + √3 r) exp(-√3 r)`, for functions with one derivative."""

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return self.variance * _matern32(squared_distance(X1, X2, 3 * self._precision(X1)))

    def _frequency_scales(self, key: Array, count: int) -> Float[Array, " count"]:
        return _student_scales(key, count, 3)


class Matern52(AbstractRadialKernel):
    """`variance · (1 + √5 r + 5r²/3) exp(-√5 r)`, for functions with two derivatives."""

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return self.variance * _matern52(squared_distance(X1, X2, 5 * self._precision(X1)))

    def _frequency_scales(self, key: Array, count: int) -> Float[Array, " count"]:
        return _student_scales(key, count, 5)


class RationalQuadratic(AbstractRadialKernel):
    """`variance · (1 + r²/(2 alpha))^-alpha`: a mixture of RBFs over lengthscales."""

    alpha: Learnable = learnable(PositiveReal, "alpha", default=1.0)

    def _check(self, num_columns: int) -> None:
        super()._check(num_columns)
        require_scalar(self, "alpha")

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        scaled = squared_distance(X1, X2, self._precision(X1) / (2 * self.alpha))
        return self.variance * jnp.exp(-self.alpha * jnp.log1p(scaled))

    def _frequency_scales(self, key: Array, count: int) -> Float[Array, " count"]:
        return jnp.sqrt(jax.random.gamma(key, self.alpha, (count,)) / self.alpha)


class Periodic(AbstractMatrixKernel):
    """`variance · exp(-½ Σ_d sin²(π (x_d - x'_d) / period_d) / lengthscale_d²)`.

    This is an RBF on inputs wrapped onto one circle per column (MacKay 1998).
    """

    lengthscale: Learnable = learnable(PositiveReal, "lengthscale", default=1.0)
    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)
    period: Learnable = learnable(PositiveReal, "period", default=1.0)

    def _on_circles(self, X: Float[Array, "N D"]) -> Float[Array, "N 2*D"]:
        # The remainder is exact, so no accuracy is lost however many periods have passed.
        angle = jnp.fmod(X, self.period) * (2 * jnp.pi / self.period)
        radius = 0.5 / self.lengthscale
        return jnp.hstack([radius * jnp.cos(angle), radius * jnp.sin(angle)])

    def _check(self, num_columns: int) -> None:
        require_per_column(self, "lengthscale", num_columns)
        require_per_column(self, "period", num_columns)
        require_scalar(self, "variance")

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        A, B = map(self._on_circles, centred(X1, X2))
        return squared_exponential(A, B, jnp.ones(A.shape[1]), self.variance)

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return jnp.full(len(X), self.variance)

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Any:
        normal_key, phase_key = jax.random.split(key)
        normal = jax.random.normal(normal_key, (2 * num_columns, (num_features + 1) // 2))
        return draw_waves(phase_key, normal, num_features)

    def _features(self, draws: Any, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        return waves(draws, self._on_circles(X), self.variance)


class White(AbstractMatrixKernel):
    """Independent noise on every evaluation: `variance · I` in `gram`, and no cross-covariance."""

    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)

    def _check(self, num_columns: int) -> None:
        require_scalar(self, "variance")

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return jnp.zeros((len(X1), len(X2)))

    def _gram(self, X: Float[Array, "N D"]) -> Float[Array, "N N"]:
        return self.variance * jnp.eye(len(X))

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return jnp.full(len(X), self.variance)

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Any:
        raise NotImplementedError(
            "The kernel White cannot be sampled as a function: its noise is new at every "
            "evaluation. Put the noise in the likelihood, or draw joint samples at fixed inputs "
            "with q(X).sample(key)."
        )
