"""What each row adds to a bound, and the site that it asks for."""

import abc
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._data.row_sums import Rows
from dualgp._numerics.programs import Program
from dualgp._sparse.basis import Design, Projection
from dualgp._sparse.posterior import Moments, Posterior
from dualgp._sparse.sites import Sites
from dualgp.likelihoods import AbstractLikelihood
from dualgp.likelihoods.gaussian import AbstractGaussian


class AbstractRowTerm(eqx.Module):
    """A bound is the weighted sum of these over the rows, less the KL divergence.

    `is_elbo` says that a term asks for the ELBO's sites, so that what is known of those applies.
    """

    uses_residual: ClassVar[bool] = False
    is_elbo: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, likelihood: AbstractLikelihood, rows: Rows, moments: Moments) -> Array: ...

    def total(self, design: Design, posterior: Posterior) -> Float[Array, ""]:
        def visit(rows: Rows, projection: Projection) -> tuple:
            values = self(design.likelihood, rows, posterior.marginals(projection))
            return jnp.sum(rows.weight * values), None

        return design.sum(visit)[0]

    def bound(self, design: Design, posterior: Posterior) -> Float[Array, ""]:
        return self.total(design, posterior) - posterior.kl()


class Variational(AbstractRowTerm):
    """The expected log likelihood, which makes the bound the ELBO."""

    is_elbo = True

    def __call__(self, likelihood: AbstractLikelihood, rows: Rows, moments: Moments) -> Array:
        assert rows.y is not None
        return likelihood.expected_log_likelihood(rows.y, moments.mean.T, moments.variance.T)


def elbo_slope(
    likelihood: AbstractLikelihood, rows: Rows, weight: Array, moments: Moments
) -> Moments:
    """The gradient of the rows' weighted expected log likelihood in their `moments`."""
    return jax.grad(lambda at: weight @ Variational()(likelihood, rows, at))(moments)


class Collapsed(Variational):
    """Titsias (2009): the ELBO at the best `q(u)` for Gaussian noise, whatever `q(u)` is given."""

    def bound(self, design: Design, posterior: Posterior | None) -> Float[Array, ""]:
        value, sites = elbo_sites(design)
        return value + sites.log_normaliser()


class Tight(Variational):
    """Titsias (2025): the same `q(u)`, with a conditional that shrinks the residual variance."""

    uses_residual = True

    def __call__(self, likelihood: AbstractLikelihood, rows: Rows, moments: Moments) -> Array:
        assert rows.y is not None and isinstance(likelihood, AbstractGaussian)
        ratio = jnp.maximum(moments.residual.T, 0.0) / jnp.reshape(
            likelihood.obs_stddev**2, (1, -1)
        )
        gain = jnp.where(jnp.isnan(rows.y), 0.0, ratio - jnp.log1p(ratio)) / 2
        return super().__call__(likelihood, rows, moments) + gain.sum(-1)


class OwnTerm(AbstractRowTerm):
    """A user's function of `(likelihood, y, mean, variance)`, traced on a single row."""

    program: Program

    def __call__(self, likelihood: AbstractLikelihood, rows: Rows, moments: Moments) -> Array:
        at_row = jax.vmap(lambda *row: self.program(likelihood, *row))
        return at_row(rows.y, moments.mean.T, moments.variance.T)


class Tap(eqx.Module):
    """Stands in for a family's stored vector while a loss is read.

    A row sum, or with no term the KL, is then `answer(q, data, term)` and is not computed.
    """

    vector: Array
    answer: Callable = eqx.field(static=True)


def elbo_sites(design: Design, posterior: Posterior | None = None) -> tuple[Array, Sites]:
    """The expected log likelihood of the rows, and the sites that they ask for.

    With no `posterior`, both are given `v = 0`. For Gaussian noise the sites are the same anywhere.
    """

    def visit(rows: Rows, projection: Projection) -> tuple:
        residual = jnp.broadcast_to(projection.residual, projection.mean.shape)
        given_v = Moments(projection.mean, residual, projection.residual)
        value, slope = jax.value_and_grad(
            lambda moments: jnp.sum(rows.weight * Variational()(design.likelihood, rows, moments))
        )(given_v if posterior is None else posterior.marginals(projection))
        return (value, Sites.tie(projection, slope.mean, -2 * slope.variance)), None

    value, sites = design.sum(visit)[0]
    return value, sites if posterior is None else sites.recentred(posterior.mean)
