"""Prior densities for parameters: `PositiveReal(1.0, prior=LogNormal(0.0, 1.0))`.

They hold Python floats, so that they are hashable and can sit in a static field.
"""

import dataclasses
import math
from typing import ClassVar

import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float

from dualgp._numerics.arrays import ArrayLike, as_float, require, require_finite

__all__ = ["Gamma", "HalfNormal", "LogNormal", "Normal", "Pooled"]


@dataclasses.dataclass(frozen=True)
class _AbstractPrior:
    _positive: ClassVar[tuple[str, ...]] = ("scale",)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = as_float(field.name, getattr(self, field.name))
            if value.ndim:
                raise ValueError(
                    f"{field.name} must be one number, but has shape {value.shape}. "
                    "A prior applies to every entry of its parameter."
                )
            require_finite(field.name, value)
            if field.name in self._positive:
                require(field.name, value, value > 0, "positive")
            object.__setattr__(self, field.name, float(value))


@dataclasses.dataclass(frozen=True)
class Normal(_AbstractPrior):
    """A Gaussian with mean `loc` and standard deviation `scale`."""

    loc: ArrayLike = 0.0
    scale: ArrayLike = 1.0

    def log_prob(self, value: ArrayLike) -> Float[Array, "..."]:
        return _log_normal(jnp.asarray(value) - self.loc, self.scale)


@dataclasses.dataclass(frozen=True)
class LogNormal(_AbstractPrior):
    """A positive value whose logarithm is `Normal(loc, scale)`."""

    loc: ArrayLike = 0.0
    scale: ArrayLike = 1.0

    def log_prob(self, value: ArrayLike) -> Float[Array, "..."]:
        value = jnp.asarray(value)
        log = jnp.log(jnp.where(value <= 0, 1.0, value))
        return jnp.where(value <= 0, -jnp.inf, _log_normal(log - self.loc, self.scale) - log)


@dataclasses.dataclass(frozen=True)
class Pooled(_AbstractPrior):
    """Positive values that are alike unless the data insist, such as a lengthscale per column.

    The mean of their logarithms is `Normal(loc, scale)`, and each one's deviation from it is
    Student-t, with 4 degrees of freedom and scale `spread`. This is an unnormalised density on the
    logarithms: on the values themselves, each extra column would drag the mode towards zero.
    """

    loc: ArrayLike = 0.0
    scale: ArrayLike = 1.0
    spread: ArrayLike = 0.5

    _positive = ("scale", "spread")

    def log_prob(self, value: ArrayLike) -> Float[Array, ""]:
        logs = jnp.log(jnp.asarray(value))
        deviations = jnp.log1p(((logs - logs.mean()) / self.spread) ** 2 / 4)
        return _log_normal(logs.mean() - self.loc, self.scale) - 2.5 * deviations.sum()


@dataclasses.dataclass(frozen=True)
class HalfNormal(_AbstractPrior):
    """The absolute value of a `Normal(0, scale)`."""

    scale: ArrayLike = 1.0

    def log_prob(self, value: ArrayLike) -> Float[Array, "..."]:
        value = jnp.asarray(value)
        return jnp.where(value < 0, -jnp.inf, _log_normal(value, self.scale) + math.log(2))


@dataclasses.dataclass(frozen=True)
class Gamma(_AbstractPrior):
    """A gamma density, whose mean is `concentration / rate`."""

    _positive: ClassVar[tuple[str, ...]] = ("concentration", "rate")

    concentration: ArrayLike = 1.0
    rate: ArrayLike = 1.0

    def log_prob(self, value: ArrayLike) -> Float[Array, "..."]:
        value = jnp.asarray(value)
        constant = self.concentration * math.log(self.rate) - math.lgamma(self.concentration)
        density = constant + xlogy(self.concentration - 1, value) - self.rate * value
        return jnp.where(value < 0, -jnp.inf, density)


def _log_normal(residual: Float[Array, "..."], scale: float) -> Float[Array, "..."]:
    return -0.5 * (residual / scale) ** 2 - math.log(scale * math.sqrt(2 * math.pi))
