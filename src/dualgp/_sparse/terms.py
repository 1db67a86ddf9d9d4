"""What each row adds to a bound, and the site that it asks for."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._data.row_sums import Rows
from dualgp._sparse.basis import Design, Hyperparameters, Projection
from dualgp._sparse.posterior import Moments, Posterior


class AbstractRowTerm(eqx.Module):
    """A bound is the weighted sum of these over the rows, less the KL divergence."""

    uses_residual: eqx.AbstractClassVar[bool]

    @abc.abstractmethod
    def __call__(self, likelihood: Any, rows: Rows, moments: Moments) -> Float[Array, " N"]: ...

    def check(self, likelihood: Any) -> None:
        """Raise if this term is not defined for `likelihood`."""

    def total(self, likelihood: Any, rows: Rows, moments: Moments) -> Float[Array, ""]:
        return jnp.sum(rows.weight * self(likelihood, rows, moments))

    def bound(self, design: Design, posterior: Posterior) -> Float[Array, ""]:
        def visit(rows: Rows, projection: Projection) -> tuple:
            likelihood = design.basis.hyper.model.likelihood
            return self.total(likelihood, rows, posterior.marginals(projection)), None

        return design.sum(visit)[0] - posterior.kl()

    def derivatives(
        self, likelihood: Any, rows: Rows, moments: Moments
    ) -> tuple[Float[Array, " N"], Float[Array, "L N"], Float[Array, "L N"]]:
        """Each row's unweighted value, `α = ∂/∂mean` and `β = -2 ∂/∂variance`."""
        values, pullback = jax.vjp(lambda moments: self(likelihood, rows, moments), moments)
        (slope,) = pullback(jnp.ones_like(values))
        return values, slope.mean, -2 * slope.variance


class Variational(AbstractRowTerm):
    """The expected log likelihood, which makes the bound the ELBO."""

    uses_residual: ClassVar[bool] = False

    def __call__(self, likelihood: Any, rows: Rows, moments: Moments) -> Float[Array, " N"]:
        return likelihood.expected_log_likelihood(rows.y, moments.mean.T, moments.variance.T)


class Tight(AbstractRowTerm):
    """Titsias (2025): the same `q(u)`, with a conditional that shrinks the residual variance."""

    uses_residual: ClassVar[bool] = True

    def __call__(self, likelihood: Any, rows: Rows, moments: Moments) -> Float[Array, " N"]:
        assert rows.y is not None
        ratio = jnp.maximum(moments.residual.T, 0.0) / likelihood.obs_stddev**2
        gain = jnp.where(jnp.isnan(rows.y), 0.0, ratio - jnp.log1p(ratio)) / 2
        return Variational()(likelihood, rows, moments) + gain.sum(-1)

    def check(self, likelihood: Any) -> None:
        require_gaussian("tight_elbo", likelihood)


def require_gaussian(bound: str, likelihood: Any) -> None:
    if not likelihood.is_gaussian:
        raise TypeError(
            f"{bound} is defined for the Gaussian likelihood only, but the model has "
            f"{type(likelihood).__name__}. Use elbo."
        )


def floor_lift(
    hyper: Hyperparameters, beta: Float[Array, "L N"], beta_floor: Float[Array, ""] | None
) -> Float[Array, "L N"]:
    """What must be added to `beta` to reach `beta_floor` times the prior precision."""
    # A Gaussian's β is exact, and is zero for a missing output, which must stay without effect.
    if beta_floor is None or hyper.model.likelihood.is_gaussian:
        return jnp.zeros_like(beta)
    return jnp.maximum(beta_floor / hyper.model.prior.typical_variance(hyper.Z) - beta, 0.0)
