"""Run the sites to their fixed point on all of the data, at fixed hyperparameters."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from dualgp._numerics.linalg import matmul, vecmat
from dualgp._sparse.basis import Basis, SparseModel
from dualgp._sparse.one_pass import Pass
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import RowSites, Sites
from dualgp._sparse.terms import elbo_sites
from dualgp.natural_gradients.ascent import Ascent
from dualgp.natural_gradients.guard import Trial, guarded_step
from dualgp.objectives.losses import Loss
from dualgp.variational_families.base import AbstractVariationalFamily
from dualgp.variational_families.dual import HoldSites


class Solution(eqx.Module):
    """At a fixed point, `gradient` is also that of the bound with the sites profiled out."""

    bound: Float[Array, ""]
    gradient: PyTree
    sites: Sites
    warm_start: PyTree
    remaining: Float[Array, ""]  # How far a further step would move q, in nats.


class AbstractSolver(eqx.Module):
    @abc.abstractmethod
    def cold_start(self, num_rows: int, sparse: SparseModel) -> PyTree: ...

    @abc.abstractmethod
    def solve(self, ascent: Ascent, start: PyTree, tolerance: Array, max_steps: Array) -> Solution:
        """Iterate until a further step would move `q` by less than `tolerance` nats."""


class ConjugateSolver(AbstractSolver):
    """Gaussian noise: the sites have a closed form."""

    def cold_start(self, num_rows: int, sparse: SparseModel) -> None:
        return None

    def solve(self, ascent: Ascent, start: None, tolerance: Array, max_steps: Array) -> Solution:
        _, sites = elbo_sites(ascent.design)
        result = ascent.at(sites, sites.posterior(), HoldSites(), optimal=sites)
        return Solution(result.bound, result.gradient, sites, None, jnp.zeros(()))


class NaturalSolver(AbstractSolver):
    """Guarded natural steps with no floor, from the last solution's sites: each row's if known."""

    has_row_sites: bool = eqx.field(static=True)

    def cold_start(self, num_rows: int, sparse: SparseModel) -> RowSites | Sites:
        return (
            RowSites.flat(num_rows, sparse.num_latents)
            if self.has_row_sites
            else Sites.flat(sparse)
        )

    def solve(self, ascent: Ascent, start: PyTree, tolerance: Array, max_steps: Array) -> Solution:
        family, basis = ascent.family, ascent.basis
        # At an unconstrained optimum all transports agree, and near one this errs the least.
        transport = HoldSites() if family.holds_any_gaussian else family.transport

        def evaluate(sites: Sites, posterior: Posterior) -> tuple[Array, Pass]:
            result = ascent.at(sites, posterior, transport)
            target = family.nearest(basis, result.target) if self.has_row_sites else result.target
            return result.bound, eqx.tree_at(lambda result: result.target, result, target)

        sites = start.without_negative().tie_all(ascent.design) if self.has_row_sites else start
        end, remaining = ascend(basis, family.nearest(basis, sites), evaluate, tolerance, max_steps)
        warm_start = end.extra.row_sites if self.has_row_sites else end.sites
        return Solution(end.bound, end.extra.gradient, end.sites, warm_start, remaining)


def solver_for(loss: Loss, family: AbstractVariationalFamily) -> AbstractSolver:
    is_elbo = loss.term is not None and loss.term.is_elbo and family.holds_any_gaussian
    if family.likelihood.is_gaussian and (is_elbo or loss.ignores_sites):
        return ConjugateSolver()
    if loss.ignores_sites:
        raise ValueError("objective does not depend on q(u), so it cannot be solved for. Use fit.")
    return NaturalSolver(has_row_sites=loss.term is not None)


def ascend(
    basis: Basis, sites: Sites, evaluate: Callable, tolerance: Array | float, max_steps: Array | int
) -> tuple[Trial, Float[Array, ""]]:
    """Guarded steps until they stop moving. `evaluate` gives a bound and an extra `.target`."""

    def gap_at(trial: Trial) -> Array:
        return gap(trial.sites, trial.extra.target, trial.posterior)

    def step(search: tuple) -> tuple:
        trial, old_gap, rate, count = search
        taken = guarded_step(basis, trial, trial.extra.target, rate, evaluate)
        new_gap = gap_at(taken.end)
        rate = jnp.where(taken.is_far, 1.0, relaxed_rate(taken.rate, old_gap, new_gap))
        return taken.end, new_gap, jnp.where(taken.rate > 0, rate, 0.0), count + 1

    def keep_going(search: tuple) -> Array:
        _, current_gap, rate, count = search
        return (jnp.sum(current_gap**2) > tolerance) & (rate > 0) & (count < max_steps)

    posterior = sites.posterior()
    start = Trial(sites, posterior, *evaluate(sites, posterior))
    end, last_gap, _, _ = lax.while_loop(keep_going, step, (start, gap_at(start), jnp.ones(()), 0))
    return end, jnp.sum(last_gap**2)


def gap(sites: Sites, target: Sites, posterior: Posterior) -> Float[Array, "L M M+1"]:
    """The step to `target`, scaled so that its squared norm is a KL divergence to second order."""
    change, factor = target - sites, posterior.factor
    slope = vecmat(change.slope_at(posterior.mean), factor)
    curvature = matmul(posterior.root, matmul(change.matrix, factor))
    return jnp.concatenate([slope[..., None] / 2**0.5, curvature / 2], axis=-1)


def relaxed_rate(rate: Array, old_gap: Array, new_gap: Array) -> Float[Array, ""]:
    """Aitken's rule: the rate that would have closed the gap, which damps an oscillation."""
    change = new_gap - old_gap
    best = -rate * jnp.vdot(old_gap, change) / jnp.vdot(change, change)
    return jnp.where(best > 0, jnp.clip(best, rate / 4, 1.0), jnp.minimum(2 * rate, 1.0))
