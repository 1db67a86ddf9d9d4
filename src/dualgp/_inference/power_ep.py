"""Sparse power expectation propagation (Bui, Yan and Turner, 2017): a second rule for the sites."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from dualgp._data.row_sums import Rows
from dualgp._inference.solvers import AbstractSolver, Solution, gap, relaxed_rate
from dualgp._numerics.arrays import AnyArray
from dualgp._sparse.basis import Design, Projection, SparseModel
from dualgp._sparse.one_pass import one_pass
from dualgp._sparse.posterior import Moments, Posterior
from dualgp._sparse.sites import RowSites, Sites
from dualgp._sparse.terms import AbstractRowTerm
from dualgp._sparse.transport import Linearisation
from dualgp.likelihoods import AbstractLikelihood
from dualgp.natural_gradients.ascent import Ascent
from dualgp.variational_families.dual import HoldSites

# Damping this heavy means that no fixed point with proper cavities is within reach.
_STALLED_RATE = 0.01
_SETTLED = 0.01  # Nats: sweeps that got this close were converging, if slowly.


class Cavity(eqx.Module):
    """Each row's projection of `q(u)`, with a share `power` of that row's own site removed."""

    mean: Float[Array, " N"]
    variance: Float[Array, " N"]
    residual: Float[Array, " N"]
    power: Float[Array, " N"]
    kept: Float[Array, " N"]  # The share of q's precision that is left: positive if proper.
    correction: Float[Array, " N"]

    @staticmethod
    def of(rows: Rows, moments: Moments, power: AnyArray) -> "Cavity":
        shift, precision = rows.state.shift[:, 0], rows.state.precision[:, 0]
        mean, residual = moments.mean[0], moments.residual[0]
        variance = moments.variance[0] - residual
        # A row that counts as less than one observation has less than one site to remove.
        power = jnp.asarray(power) * jnp.where(rows.weight > 0, jnp.minimum(rows.weight, 1.0), 1.0)
        removed = jnp.where(rows.weight > 0, power * precision * variance, 0.0)
        kept, slope = 1 - removed, shift - precision * mean
        correction = -(jnp.log1p(-removed) + removed) / power + power * variance * slope**2 / kept
        shifted = mean - power * variance * slope / kept
        return Cavity(shifted, variance / kept, residual, power, kept, correction / 2)

    def log_tilted(
        self, likelihood: AbstractLikelihood, rows: Rows, mean: Array
    ) -> Float[Array, " N"]:
        variance = jnp.maximum(self.variance + self.residual, 0.0)

        def at_row(y: Array, mean: Array, variance: Array, power: Array) -> Array:
            return likelihood.log_tilted(y[None], mean[None], variance[None], power)[0]

        assert rows.y is not None
        return jax.vmap(at_row)(rows.y, mean, variance, self.power)


class Energy(AbstractRowTerm):
    """A row's term in the EP energy, arranged so that the total is these less `KL[q || p]`."""

    power: AnyArray
    uses_residual = True

    def __call__(
        self, likelihood: AbstractLikelihood, rows: Rows, moments: Moments
    ) -> Float[Array, " N"]:
        cavity = Cavity.of(rows, moments, self.power)
        return cavity.log_tilted(likelihood, rows, cavity.mean) / cavity.power + cavity.correction


def matched_sites(
    likelihood: AbstractLikelihood, rows: Rows, cavity: Cavity, is_restricted: Bool[Array, ""]
) -> RowSites:
    """Sites that give `q` the tilted mean and variance, or just the mean where `is_restricted`
    rules out a negative precision."""
    gradient = jax.grad(lambda mean: cavity.log_tilted(likelihood, rows, mean).sum())
    slope, curvature = jax.jvp(gradient, (cavity.mean,), (jnp.ones_like(cavity.mean),))
    narrowing = jnp.maximum(1 + curvature * cavity.variance, 1e-14)
    precision = -curvature / (cavity.power * narrowing)
    precision = jnp.where(is_restricted, jnp.maximum(precision, 0.0), precision)
    alpha = slope * (1 / cavity.power + precision * cavity.variance)
    return RowSites.matching(cavity.mean[None], alpha[None], precision[None])


def sweep(
    design: Design, posterior: Posterior, row_sites: RowSites, power: AnyArray, is_restricted: Array
) -> tuple[tuple[RowSites, Sites], Bool[Array, ""]]:
    """Every row's undamped new site, their tie, and whether all the cavities were proper."""

    def visit(rows: Rows, projection: Projection) -> tuple:
        cavity = Cavity.of(rows, posterior.marginals(projection), power)
        proposed = matched_sites(design.likelihood, rows, cavity, is_restricted)
        proposed = jax.tree.map(lambda part: jnp.where(rows.weight[:, None] > 0, part, 0), proposed)
        return (proposed.tie(rows, projection), jnp.sum(~(cavity.kept > 0))), proposed

    (tied, num_improper), proposed = design.sum(visit, row_sites)
    return (proposed, tied), num_improper == 0


class _Search(eqx.Module):
    """The last valid sites and those they propose, each as `(RowSites, Sites)`."""

    current: tuple
    proposed: tuple
    gap: Array
    rate: Array
    count: Array


class EPSolver(AbstractSolver):
    """Damped parallel sweeps. One that leaves `q` or a cavity improper is retried at half the rate.

    Likelihoods that are not log-concave may have no fixed point with proper cavities. If the
    sweeps stall, site precisions are kept non-negative from then on, so every cavity is proper.
    """

    power: AnyArray

    def cold_start(self, num_rows: int, sparse: SparseModel) -> tuple:
        return RowSites.flat(num_rows, 1), jnp.array(False)

    def solve(self, ascent: Ascent, start: tuple, tolerance: Array, max_steps: Array) -> Solution:
        design = ascent.design

        def attempt(outcome: tuple) -> tuple:
            row_sites, _, is_restricted, _, _ = outcome
            search = self._iterate(design, row_sites, is_restricted, tolerance, max_steps)
            remaining = jnp.sum(search.gap**2)
            is_stuck = remaining > jnp.maximum(tolerance, _SETTLED)
            retry = is_stuck & ~is_restricted & jnp.any(search.proposed[0].precision < 0)
            return *search.current, is_restricted | retry, remaining, retry

        row_sites, is_restricted = start
        start = row_sites, Sites.flat(design.basis.sparse), is_restricted, jnp.zeros(()), True
        row_sites, sites, is_restricted, remaining, _ = lax.while_loop(
            lambda o: o[-1], attempt, start
        )
        point = Linearisation.at(design.basis, sites.posterior())
        result = one_pass(design, point, Energy(self.power), HoldSites(), row_state=row_sites)
        return Solution(result.bound, result.gradient, sites, (row_sites, is_restricted), remaining)

    def _iterate(
        self, design: Design, row_sites: RowSites, is_restricted: Array, *limits: Array
    ) -> _Search:
        tolerance, max_steps = limits

        def step(search: _Search) -> _Search:
            mix = lambda old, new: old + search.rate * (new - old)  # noqa: E731
            row_sites, sites = trial = jax.tree.map(mix, search.current, search.proposed)
            posterior = sites.posterior()
            proposed, is_proper = sweep(design, posterior, row_sites, self.power, is_restricted)
            new_gap = gap(sites, proposed[1], posterior)
            rate = jnp.where(search.count == 0, 1.0, relaxed_rate(search.rate, search.gap, new_gap))
            moved = _Search(trial, proposed, new_gap, rate, search.count + 1)
            stayed = _Search(
                search.current, search.proposed, search.gap, search.rate / 2, moved.count
            )
            is_valid = is_proper & jnp.isfinite(new_gap).all()
            return jax.tree.map(lambda new, old: jnp.where(is_valid, new, old), moved, stayed)

        def keep_going(search: _Search) -> Array:
            is_open = jnp.sum(search.gap**2) > tolerance
            return is_open & (search.rate > _STALLED_RATE) & (search.count < max_steps)

        row_sites = row_sites.without_negative()
        sites = row_sites.tie_all(design)
        no_gap_yet = jnp.full((1, sites.vector.size, sites.vector.size + 1), jnp.inf)
        start = (row_sites, sites)
        search = _Search(start, start, no_gap_yet, jnp.ones(()), jnp.zeros((), int))
        return lax.while_loop(keep_going, step, search)
