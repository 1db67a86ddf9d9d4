"""Run the sites to their fixed point on all of the data, at fixed hyperparameters."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dualgp._numerics.linalg import matmul, vecmat
from dualgp._sparse.basis import Design
from dualgp._sparse.one_pass import Pass, one_pass
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import RowSites, Sites
from dualgp._sparse.terms import AbstractRowTerm
from dualgp._sparse.transport import Linearisation
from dualgp.natural_gradients.guard import Trial, guarded_step
from dualgp.objectives.bounds import conjugate_sites
from dualgp.variational_families.dual import HoldSites


class Solution(eqx.Module):
    """At a fixed point, `gradient` is also that of the bound with the sites profiled out."""

    bound: Float[Array, ""]
    gradient: Any
    sites: Sites
    warm_start: Any
    remaining: Float[Array, ""]  # How far a further step would move q, in nats.


class AbstractSolver(eqx.Module):
    @abc.abstractmethod
    def cold_start(self, num_rows: int, num_latents: int) -> Any: ...

    @abc.abstractmethod
    def solve(self, design: Design, warm_start: Any, tolerance: Any, max_steps: Any) -> Solution:
        """Iterate until a further step would move `q` by less than `tolerance` nats."""


class ConjugateSolver(AbstractSolver):
    """Gaussian noise: the sites have a closed form."""

    term: AbstractRowTerm

    def cold_start(self, num_rows: int, num_latents: int) -> None:
        return None

    def solve(self, design: Design, warm_start: Any, tolerance: Any, max_steps: Any) -> Solution:
        _, sites = conjugate_sites(design)
        point = Linearisation.at(design.basis, sites.posterior())
        result = one_pass(design, point, self.term, HoldSites(), optimal=sites)
        return Solution(result.bound, result.gradient, sites, None, jnp.zeros(()))


class VariationalSolver(AbstractSolver):
    """Guarded natural steps with no floor, started from each row's site in the last solution."""

    term: AbstractRowTerm

    def cold_start(self, num_rows: int, num_latents: int) -> RowSites:
        return RowSites.flat(num_rows, num_latents)

    def solve(self, design: Design, warm_start: Any, tolerance: Any, max_steps: Any) -> Solution:
        def evaluate(sites: Sites, posterior: Posterior) -> tuple[Array, Pass]:
            point = Linearisation.at(design.basis, posterior)
            result = one_pass(design, point, self.term, HoldSites())
            return result.bound, result

        sites = warm_start.without_negative().tie_all(design)
        posterior = sites.posterior()
        start = Trial(sites, posterior, *evaluate(sites, posterior))
        end, remaining = ascend(design, start, evaluate, lambda p: p.target, tolerance, max_steps)
        return Solution(end.bound, end.extra.gradient, end.sites, end.extra.row_sites, remaining)


def variational_solver(term: AbstractRowTerm, likelihood: Any) -> AbstractSolver:
    return ConjugateSolver(term) if likelihood.is_gaussian else VariationalSolver(term)


def ascend(
    design: Design, start: Trial, evaluate: Any, target_of: Any, tolerance: Any, max_steps: Any
) -> tuple[Trial, Float[Array, ""]]:
    """Guarded steps from `start`, each towards `target_of(trial.extra)`, until they stop moving."""

    def gap_at(trial: Trial) -> Array:
        return gap(trial.sites, target_of(trial.extra), trial.posterior)

    def step(search: tuple) -> tuple:
        trial, old_gap, rate, count = search
        taken = guarded_step(design.basis, trial, target_of(trial.extra), rate, evaluate)
        new_gap = gap_at(taken.end)
        rate = jnp.where(taken.is_far, 1.0, relaxed_rate(taken.rate, old_gap, new_gap))
        return taken.end, new_gap, jnp.where(taken.rate > 0, rate, 0.0), count + 1

    def keep_going(search: tuple) -> Array:
        _, current_gap, rate, count = search
        return (jnp.sum(current_gap**2) > tolerance) & (rate > 0) & (count < max_steps)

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
