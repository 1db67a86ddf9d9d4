"""One pass over the rows gives the bound, its hyperparameter gradient and the site targets.

It takes three batch-sized matrix products, and differentiates through no factorisation. Autodiff
sees only the kernel, the mean function and the likelihood.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from dualgp._data.row_sums import Rows
from dualgp._numerics.arrays import AnyArray
from dualgp._numerics.linalg import matmul, outer, sum_to, symmetric_matmul, upper_matmul
from dualgp._sparse.basis import Design, Projection, SparseModel
from dualgp._sparse.posterior import Moments, non_negative
from dualgp._sparse.sites import RowSites, Sites
from dualgp._sparse.terms import AbstractRowTerm
from dualgp._sparse.transport import AbstractTransport, InducingAdjoints, Linearisation

# A lift this small, relative to the prior precision, is not worth a fourth product to undo.
_NEGLIGIBLE_LIFT = 2e-8


class RowSums(eqx.Module):
    """What a pass adds up. `slope` ties `α` and the floored `β`; `lift` is the floor's share."""

    value: Float[Array, ""]
    slope: Sites
    lift: Float[Array, "L M M"] | None
    num_floored: Array
    gradient: PyTree
    residual_adjoint: Float[Array, "K M M"] | None


class Pass(eqx.Module):
    """The bound, the sites that a natural step moves towards, and the hyperparameters' gradient."""

    bound: Float[Array, ""]
    target: Sites
    lift: Float[Array, "L M M"] | None
    num_floored: Array
    gradient: PyTree
    row_sites: RowSites | None


def one_pass(
    design: Design,
    point: Linearisation,
    term: AbstractRowTerm,
    transport: AbstractTransport,
    beta_floor: AnyArray | None = None,
    row_state: RowSites | None = None,
    optimal: Sites | None = None,
) -> Pass:
    """Under `jit`, whatever of the result goes unused is never computed.

    `row_state` reaches `term` as `rows.state`. Sites that are known to be their own target can be
    given as `optimal`, which saves the product that ties it.
    """
    visit = functools.partial(_sum_chunk, point, term, beta_floor)
    sums, row_sites = design.sum(visit, row_state)
    slope = sums.slope if optimal is None else Sites(point.posterior.mean, optimal.matrix)
    unfloored = slope if sums.lift is None else Sites(slope.vector, slope.matrix - sums.lift)
    adjoints = transport.adjoints(point, unfloored)
    if sums.residual_adjoint is not None:
        adjoints = eqx.tree_at(lambda a: a.gram, adjoints, adjoints.gram + sums.residual_adjoint)
    gradient = _inducing_gradient(point.basis.sparse, adjoints)
    return Pass(
        bound=sums.value - point.posterior.kl(),
        target=slope.recentred(point.posterior.mean),
        lift=sums.lift,
        num_floored=sums.num_floored,
        gradient=jax.tree.map(jnp.add, gradient, sums.gradient),
        row_sites=row_sites,
    )


def _sum_chunk(
    point: Linearisation,
    term: AbstractRowTerm,
    beta_floor: AnyArray | None,
    rows: Rows,
    projection: Projection,
) -> tuple[RowSums, RowSites]:
    sparse, count = point.basis.sparse, len(projection.cross)
    # One product gives both the marginal variances and their derivative in Kzx.
    explained = matmul(point.gain, projection.whitened)
    variance = projection.variance - jnp.sum(explained * projection.cross, axis=-2)
    variance = point.basis.if_delicate(
        lambda: point.posterior.marginals(projection).variance, lambda: non_negative(variance)
    )
    moments = Moments(point.posterior.mean_at(projection), variance, projection.residual)
    values, pull_terms = eqx.filter_vjp(
        lambda sparse, moments: term(sparse.likelihood, rows, moments), sparse, moments
    )
    likelihood_gradient, slope = pull_terms(rows.weight)
    alpha, beta = slope.mean, -2 * slope.variance

    weights = point.unwhiten(point.posterior.mean)
    cross_adjoint = sum_to(outer(weights, alpha) + beta[:, None] * explained, count)
    variance_adjoint, residual_adjoint = sum_to(slope.variance, count), None
    if term.uses_residual:
        interpolation = upper_matmul(point.basis.factor.inverse_upper, projection.whitened)
        weighted = slope.residual[:, None] * interpolation
        cross_adjoint -= 2 * weighted
        variance_adjoint += slope.residual
        residual_adjoint = symmetric_matmul(weighted, interpolation)
    _, pull_prior = eqx.filter_vjp(lambda sparse: sparse.prior_at(rows), sparse)
    (prior_gradient,) = pull_prior((cross_adjoint, alpha, variance_adjoint))

    weight, lift, tied_lift = rows.weight[None], jnp.zeros_like(beta), None
    unit = sparse.prior.typical_variance(sparse.Z)
    if beta_floor is not None:
        # A missing Gaussian output has no curvature, and must stay without effect.
        is_counted = (weight > 0) & ((beta != 0) | (not sparse.likelihood.is_gaussian))
        lift = jnp.where(is_counted, jnp.maximum(weight * beta_floor / unit - beta, 0.0), 0.0)
    matters = lift * unit > _NEGLIGIBLE_LIFT * weight
    tied = Sites.tie(projection, alpha, beta + lift)
    if beta_floor is not None:
        tied_lift = lax.cond(
            matters.any(),
            lambda: Sites.tie(projection, alpha, lift).matrix,
            lambda: jnp.zeros_like(tied.matrix),
        )
    sums = RowSums(
        value=jnp.sum(rows.weight * values),
        slope=tied,
        lift=tied_lift,
        num_floored=matters.sum(),
        gradient=jax.tree.map(jnp.add, likelihood_gradient, prior_gradient),
        residual_adjoint=residual_adjoint,
    )
    weight = jnp.where(weight > 0, weight, 1.0)
    return sums, RowSites.matching(moments.mean, alpha / weight, beta / weight)


def _inducing_gradient(sparse: SparseModel, adjoints: InducingAdjoints) -> SparseModel:
    def linearised(moving: SparseModel) -> Float[Array, ""]:
        total = jnp.sum(adjoints.gram * moving.gram())
        if adjoints.mean is not None:
            total += jnp.sum(adjoints.mean * moving.mean(moving.Z))
        if adjoints.moved is not None:
            total += jnp.sum(adjoints.moved * sparse.prior.cross(moving.Z, sparse.Z))
        return total

    return eqx.filter_grad(linearised)(sparse)
