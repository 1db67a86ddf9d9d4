"""Gaussian noise, of a fixed size or of a size that is itself a latent function."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float
from paramax import AbstractUnwrappable

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import (
    AnyArray,
    ArrayLike,
    Integer,
    as_float,
    current_numpy,
    require,
    require_count,
)
from dualgp.clues import Clues, Values
from dualgp.likelihoods import quadrature
from dualgp.likelihoods.base import LOG_LINK_RADIUS, AbstractLikelihood
from dualgp.likelihoods.predictive import Row
from dualgp.likelihoods.quadrature import Bend, Number, Scalar
from dualgp.likelihoods.quantiles import invert_cdf, normal_step
from dualgp.parameters import (
    Default,
    Learnable,
    ParameterLike,
    PositiveReal,
    learnable,
    left_out,
    parameter_shape,
)

_UNSET = Default(1.0)


def _log_normal(squared_error: Array, variance: Array) -> Array:
    return -0.5 * (jnp.log(2 * np.pi * variance) + squared_error / variance)


class AbstractGaussian(AbstractLikelihood):
    """Gaussian noise, with a level for each column of y."""

    num_outputs: int = eqx.field(static=True)
    obs_stddev: Learnable = learnable(PositiveReal, "obs_stddev")

    noise_field = "obs_stddev"
    log_concave = True
    _is_gaussian = True
    _fixed_radius = np.inf
    _columns_remedy = "Pass one column for each output, and set num_outputs to match."

    def __init__(self, obs_stddev: ParameterLike = _UNSET, num_outputs: Integer = 1):
        self.num_outputs = require_count("num_outputs", num_outputs)
        shape = (self.num_outputs,) if self.num_outputs > 1 else ()
        if isinstance(obs_stddev, Default):
            obs_stddev = left_out(PositiveReal, np.full(shape, obs_stddev), "obs_stddev")
        elif not isinstance(obs_stddev, AbstractUnwrappable):
            obs_stddev = as_float("obs_stddev", obs_stddev)
            if obs_stddev.size == 1:
                obs_stddev = obs_stddev.reshape(()) * np.ones(shape)
        found = parameter_shape(obs_stddev)
        if found not in ((), shape):
            raise ValueError(
                f"obs_stddev has shape {found}, but num_outputs is {self.num_outputs}. "
                "Pass one number, or one for each output."
            )
        self.obs_stddev = obs_stddev

    @property
    def num_target_columns(self) -> int:  # type: ignore[override]
        """One for each output."""
        return self.num_outputs

    def log_density(self, y: Row, f: Row) -> Scalar:
        return self._sum_observed(y, f, 0.0, self.obs_stddev**2)

    def conditional_sample(self, key: Array, f: Row) -> Row:
        return f + self.obs_stddev * jax.random.normal(key, f.shape)

    def propose(self, clues: Clues) -> Sequence[Values]:
        """From a third of the variance in `clues` to nearly all of it, and to nearly none."""
        stddev = clues.numpy.sqrt(clues.variances[0])
        return [{"obs_stddev": share * stddev} for share in (0.55, 0.9, 0.25, 0.08, 0.02)]

    def check_values(self, y: np.ndarray) -> None:
        if self.num_outputs == 1:
            super().check_values(y)
        require("y", y, ~np.isinf(y), "finite", "Mark a missing output with NaN.")

    def _sum_observed(self, y: Row, mean: Row, spread: Row | float, variance: Row) -> Scalar:
        if self.num_outputs == 1:
            return _log_normal((y - mean) ** 2 + spread, variance)
        missing = jnp.isnan(y)
        terms = _log_normal(jnp.where(missing, 0.0, y - mean) ** 2 + spread, variance)
        return jnp.sum(jnp.where(missing, 0.0, terms))

    def _expected_log_density(self, y: Row, mean: Row, variance: Row) -> Scalar:
        return self._sum_observed(y, mean, variance, self.obs_stddev**2)

    def _log_tilted(self, y: Row, mean: Row, variance: Row, power: Number) -> Scalar:
        noise = self.obs_stddev**2
        error = jnp.where(missing := jnp.isnan(y), 0.0, y - mean)
        misfit = power * (jnp.log(2 * np.pi * noise) + error**2 / (noise + power * variance))
        return -0.5 * jnp.sum(~missing * (misfit + jnp.log1p(power * variance / noise)))

    def _log_predictive(self, y: Row, mean: Row, variance: Row) -> Scalar:
        return self._sum_observed(y, mean, 0.0, self._variance(mean, variance))

    def _mean(self, mean: Row, variance: Row) -> Row:
        return mean

    def _variance(self, mean: Row, variance: Row) -> Row:
        return variance + self.obs_stddev**2

    def _quantile(self, mean: Row, variance: Row, probability: Scalar) -> Row:
        return mean + ndtri(probability) * jnp.sqrt(self._variance(mean, variance))

    def _observed(self, y: Float[Array, "N C"]) -> tuple[Array, Array, Array]:
        """For each row and latent function: its target or 0, whether it has one, and its noise."""
        return jnp.where(is_seen := ~jnp.isnan(y), y, 0.0), is_seen, self.obs_stddev**2


@final
class Gaussian(AbstractGaussian):
    """y = f + noise. With several outputs, each has its own f and noise, and NaN is missing.

    Args:
        obs_stddev: The standard deviation of the noise: one number, or one per output.
        num_outputs: The number of columns of y.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> latent = gp.distributions.Marginals(jax.numpy.zeros(1), jax.numpy.ones(1))
        >>> print(gp.likelihoods.Gaussian(obs_stddev=0.5)(latent).variance)
        [1.25]
    """

    if TYPE_CHECKING:  # Or the signature would be taken from the fields.

        def __init__(self, obs_stddev: ParameterLike = _UNSET, num_outputs: Integer = 1): ...

    @property
    def num_latents(self) -> int:  # type: ignore[override]
        """One for each output."""
        return self.num_outputs

    @property
    def shares_kernel(self) -> bool:  # type: ignore[override]
        """Several outputs each have their own kernel."""
        return self.num_outputs == 1


@final
class StackedGaussian(AbstractGaussian):
    """For rows that each observe one output, with NaN in the others. One function serves them all.

    Args:
        obs_stddev: As for `Gaussian`.
        num_outputs: As for `Gaussian`.
    """

    if TYPE_CHECKING:

        def __init__(self, obs_stddev: ParameterLike = _UNSET, num_outputs: Integer = 1): ...

    def latent_targets(self, rows: Dataset) -> tuple[Float[AnyArray, "N _"], ArrayLike]:
        """The one target that each of `rows` has."""
        return current_numpy().nansum(rows.y, axis=1, keepdims=True), 0.0

    def _observed(self, y: Float[Array, "N C"]) -> tuple[Array, Array, Array]:
        target, is_seen, noise = super()._observed(y)
        target, noise = (part.sum(1, keepdims=True) for part in (target, is_seen * noise))
        return target, is_seen.any(1, keepdims=True), noise


@final
class HeteroscedasticGaussian(AbstractLikelihood):
    """y ~ N(f[0], obs_stddev² exp(f[1])) (Lázaro-Gredilla and Titsias 2011).

    `obs_stddev` carries the units of y, so that the second latent function stays near zero.

    Args:
        obs_stddev: The standard deviation of the noise where f[1] is zero.
    """

    obs_stddev: Learnable = learnable(PositiveReal, "obs_stddev", default=1.0, scalar=True)

    num_latents = 2
    noise_field = "obs_stddev"
    shares_kernel = False
    log_concave = True
    _fixed_radius = (np.inf, LOG_LINK_RADIUS)

    def log_density(self, y: Row, f: Row) -> Scalar:
        return self._expected_log_density(y, f, jnp.zeros(2))

    def conditional_sample(self, key: Array, f: Row) -> Row:
        return f[0] + jnp.sqrt(self._noise(f[1])) * jax.random.normal(key)

    def _noise(self, log_factor: Scalar) -> Scalar:
        # The clip keeps far-flung quadrature nodes from giving 0 / 0.
        return self.obs_stddev**2 * jnp.exp(jnp.clip(log_factor, -300.0, 300.0))

    def _expected_log_density(self, y: Row, mean: Row, variance: Row) -> Scalar:
        squared_error = ((y - mean[0]) ** 2 + variance[0]) * jnp.exp(variance[1] / 2 - mean[1])
        return _log_normal(squared_error, self.obs_stddev**2) - mean[1] / 2

    def _log_predictive(self, y: Row, mean: Row, variance: Row) -> Scalar:
        def log_density(log_factor: Scalar) -> Scalar:
            return _log_normal((y - mean[0]) ** 2, variance[0] + self._noise(log_factor))

        return quadrature.log_expectation(log_density, mean[1], variance[1], Bend(mean[1]))

    def _mean(self, mean: Row, variance: Row) -> Row:
        return mean[0]

    def _variance(self, mean: Row, variance: Row) -> Row:
        return variance[0] + self.obs_stddev**2 * jnp.exp(mean[1] + variance[1] / 2)

    def _quantile(self, mean: Row, variance: Row, probability: Scalar) -> Row:
        def cdf(residual: Scalar) -> Scalar:
            bend = Bend(jnp.log(residual**2 / self.obs_stddev**2 + 1e-300), 2.0, 48)
            return quadrature.expectation(
                lambda g: normal_step(residual, variance[0] + self._noise(g)),
                mean[1],
                variance[1],
                bend,
            )

        guess = ndtri(probability) * jnp.sqrt(variance[0] + self._noise(mean[1]))
        return mean[0] + invert_cdf(cdf, probability, guess, 0.2 * jnp.abs(guess))
