"""Prior densities for parameters: `PositiveReal(1.0, prior=LogNormal(0.0, 1.0))`.

They hold Python floats, so that they are hashable and can sit in a static field.
"""

import dataclasses
import math
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float

from dualgp._numerics.arrays import ArrayLike, as_float, require, require_finite

__all__ = ["Gamma", "HalfNormal", "LogNormal", "Normal", "Pooled"]

if TYPE_CHECKING:
    _Number = float
else:
    _Number = ArrayLike  # Any kind of single number is taken, and is stored as a float.


@dataclasses.dataclass(frozen=True)
class _AbstractPrior:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = as_float(field.name, getattr(self, field.name))
            if value.ndim:
                raise ValueError(
                    f"{field.name} must be one number, but has shape {value.shape}. "
                    "A prior applies to every entry of its parameter."
                )
            require_finite(field.name, value)
            if field.name != "loc":
                require(field.name, value, value > 0, "positive")
            object.__setattr__(self, field.name, float(value))


@dataclasses.dataclass(frozen=True)
class Normal(_AbstractPrior):
    """A Gaussian with mean `loc` and standard deviation `scale`.

    Args:
        loc: The mean.
        scale: The standard deviation.
    """

    loc: _Number = 0.0
    scale: _Number = 1.0

    def log_prob(self, value: ArrayLike) -> Float[Array, "..."]:
        """The log density at each entry of `value`."""
        return _log_normal(jnp.asarray(value) - self.loc, self.scale)


@dataclasses.dataclass(frozen=True)
class LogNormal(_AbstractPrior):
    """A positive value whose logarithm is `Normal(loc, scale)`.

    Args:
        loc: The mean of the logarithm.
        scale: The standard deviation of the logarithm.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> print(f"{gp.priors.LogNormal(0.0, 1.0).log_prob(1.0):.3f}")
        -0.919
    """

    loc: _Number = 0.0
    scale: _Number = 1.0

    def log_prob(self, value: ArrayLike) -> Float[Array, "..."]:
        """The log density at each entry of `value`."""
        value = jnp.asarray(value)
        log = jnp.log(jnp.where(value <= 0, 1.0, value))
        return jnp.where(value <= 0, -jnp.inf, _log_normal(log - self.loc, self.scale) - log)


@dataclasses.dataclass(frozen=True)
class Pooled(_AbstractPrior):
    """Positive values that are alike unless the data insist, such as a lengthscale per column.

    The mean of their logarithms is `Normal(loc, scale)`, and each one's deviation from it is
    Student-t, with 4 degrees of freedom and scale `spread`. This is an unnormalised density on the
    logarithms: on the values themselves, each extra column would drag the mode towards zero.

    Args:
        loc: The centre of the mean of the logarithms.
        scale: The standard deviation of that mean.
        spread: How far one logarithm typically lies from that mean.
    """

    loc: _Number = 0.0
    scale: _Number = 1.0
    spread: _Number = 0.5

    def log_prob(self, value: ArrayLike) -> Float[Array, ""]:
        """The joint log density of all the entries of `value`."""
        logs = jnp.log(jnp.asarray(value))
        deviations = jnp.log1p(((logs - logs.mean()) / self.spread) ** 2 / 4)
        return _log_normal(logs.mean() - self.loc, self.scale) - 2.5 * deviations.sum()


@dataclasses.dataclass(frozen=True)
class HalfNormal(_AbstractPrior):
    """The absolute value of a `Normal(0, scale)`.

    Args:
        scale: The standard deviation of the Gaussian.
    """

    scale: _Number = 1.0

    def log_prob(self, value: ArrayLike) -> Float[Array, "..."]:
        """The log density at each entry of `value`."""
        value = jnp.asarray(value)
        return jnp.where(value < 0, -jnp.inf, _log_normal(value, self.scale) + math.log(2))


@dataclasses.dataclass(frozen=True)
class Gamma(_AbstractPrior):
    """A gamma density, whose mean is `concentration / rate`.

    Args:
        concentration: The shape parameter.
        rate: The inverse of the scale.
    """

    concentration: _Number = 1.0
    rate: _Number = 1.0

    def log_prob(self, value: ArrayLike) -> Float[Array, "..."]:
        """The log density at each entry of `value`."""
        value = jnp.asarray(value)
        constant = self.concentration * math.log(self.rate) - math.lgamma(self.concentration)
        density = constant + xlogy(self.concentration - 1, value) - self.rate * value
        return jnp.where(value < 0, -jnp.inf, density)


def _log_normal(residual: Float[Array, "..."], scale: float) -> Float[Array, "..."]:
    return -0.5 * (residual / scale) ** 2 - math.log(scale * math.sqrt(2 * math.pi))
