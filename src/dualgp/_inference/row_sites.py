"""Run sites that stay on their rows to the variational optimum, from their cavities.

A sweep gives each row the site that is best for its own cavity, by natural steps. Those alone
cannot overshoot as a step on all the rows at once can, so the sweeps need only damping.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from dualgp._data.row_sums import Rows, sum_rows
from dualgp._inference.solvers import AbstractSolver, Solution, relaxed_rate
from dualgp._local import conditional, dense
from dualgp._local.observations import Observations, Settled
from dualgp._numerics.modules import Module
from dualgp._sparse.basis import SparseModel
from dualgp._sparse.posterior import Moments
from dualgp._sparse.sites import LEAST_PRECISION, RowSites, Sites, towards
from dualgp._sparse.terms import Variational
from dualgp.gps import JointModel
from dualgp.likelihoods import AbstractLikelihood
from dualgp.likelihoods.gaussian import AbstractGaussian
from dualgp.natural_gradients.ascent import Ascent

_MOST_STEPS, _CHUNK = 40, 1024


def unsettled(num_rows: int, likelihood: AbstractLikelihood) -> Settled | None:
    """Where the sweeps start. Gaussian rows are their own sites, and need none."""
    if likelihood.is_gaussian:
        return None
    zeros = jnp.zeros((num_rows, likelihood.num_latents))
    return Settled(RowSites(zeros, zeros), zeros, zeros)


def _with_cavity(sites: RowSites, mean: Array, variance: Array) -> Settled:
    variance = variance / (1 + sites.precision * variance)
    return Settled(sites, mean + variance * (sites.shift - sites.precision * mean), variance)


def _gap(now: Settled, target: RowSites) -> Float[Array, "N _"]:
    """As `solvers.gap`: the squared norm is a KL divergence, to second order."""
    shift, precision = target.shift - now.sites.shift, target.precision - now.sites.precision
    slope = (shift - precision * now.mean) * jnp.sqrt(now.variance / 2)
    return jnp.hstack([slope, precision * now.variance / 2])


def _best_sites(model: JointModel, rows: Rows, unit: Array, tolerance: Array) -> RowSites:
    """For rows whose state is their sites and their cavities."""
    sites, *cavity = rows.state
    radius = model.likelihood.trust_radius(jnp.sqrt(unit))

    def value(moments: Moments) -> Array:
        return rows.weight @ Variational()(model.likelihood, rows, moments)

    def step(search: tuple) -> tuple:
        sites, old_gap, rate, count = search
        now = _with_cavity(sites, *cavity)
        slope = jax.grad(value)(
            Moments(rows.with_offset(now.mean).T, now.variance.T, now.variance.T)
        )
        beta = jnp.maximum(-2 * slope.variance, LEAST_PRECISION / unit[:, None])
        target = RowSites.matching(now.mean.T, slope.mean, beta)
        gap = _gap(now, target)
        rate = jnp.where(count == 0, 1.0, jax.vmap(relaxed_rate)(rate, old_gap, gap))
        # The rate at which the mean would move by the whole trust radius, if there is one.
        pull = jnp.abs(slope.mean.T - sites.shift + sites.precision * now.mean)
        excess = now.variance * (pull / radius - (target.precision - sites.precision))
        rate = jnp.minimum(rate, 1 / jnp.maximum(excess.max(1), 1.0))
        return towards(sites, target, rate[:, None]), gap, rate, count + 1

    def keep_going(search: tuple) -> Array:
        return (jnp.mean(search[1] ** 2) > tolerance) & (search[3] < _MOST_STEPS)

    no_gap_yet = jnp.full((len(rows.weight), 2 * len(unit)), jnp.inf)
    return lax.while_loop(keep_going, step, (sites, no_gap_yet, jnp.ones(len(rows.weight)), 0))[0]


def settle(
    model: JointModel, rows: Rows, cavities: Callable, tolerance: Array, max_sweeps: Array
) -> tuple[Settled, Array]:
    """From the sites in `rows.state`, until a sweep would move them by under `tolerance` nats.

    `cavities(observations)` gives each row's mean and variance without its own site.
    """
    unit = model.prior.typical_variance(rows.X)[:, 0]
    unit = jnp.broadcast_to(unit, model.likelihood.num_latents)

    def sweep(search: tuple) -> tuple:
        now, target, old_gap, rate, count = search
        sites = towards(now.sites, target, rate)
        cavity = cavities(Observations.of(sites))
        per_row = 0.01 * tolerance / len(rows.weight)
        target = sum_rows(
            lambda rows: (None, _best_sites(model, rows, unit, per_row)),
            rows.with_state((sites, *cavity)),
            _CHUNK,
        )[1]
        now = _with_cavity(sites, *cavity)
        gap = _gap(now, target)
        rate = jnp.where(count == 0, 1.0, relaxed_rate(rate, old_gap, gap))
        return now, target, gap, jnp.maximum(rate, 0.02), count + 1

    def keep_going(search: tuple) -> Array:
        return (jnp.sum(search[2] ** 2) > tolerance) & (search[4] < max_sweeps)

    old = rows.state.sites
    start = RowSites(old.shift, jnp.maximum(old.precision, LEAST_PRECISION / unit))
    no_gap_yet = jnp.full((len(rows.weight), 2 * len(unit)), jnp.inf)
    search = rows.state, start, no_gap_yet, jnp.ones(()), 0
    settled, _, gap, _, _ = lax.while_loop(keep_going, sweep, search)
    return settled, jnp.sum(gap**2)


def settle_dense(model: JointModel, rows: Rows, tolerance: Array, max_sweeps: Array) -> tuple:
    if rows.state is None:
        return None, jnp.zeros(())
    return settle(
        model, rows, lambda seen: dense.cavities(model.prior, rows.X, seen), tolerance, max_sweeps
    )


class DenseSolver(AbstractSolver):
    """The exact model, with its sites converged at every trial."""

    def cold_start(self, num_rows: int, sparse: SparseModel) -> Settled | None:
        return unsettled(num_rows, sparse.likelihood)

    def solve(self, ascent: Ascent, start: PyTree, tolerance: Array, max_steps: Array) -> Solution:
        sparse, rows = ascent.basis.sparse, Rows.of(ascent.data)
        settled, remaining = settle_dense(
            sparse.model, rows.with_state(start), tolerance, max_steps
        )
        value, gradient = eqx.filter_value_and_grad(
            lambda sparse: dense.evidence(sparse.model, rows.with_state(settled))
        )(sparse)
        return Solution(value, gradient, Sites.flat(sparse), settled, remaining)


class Round(Module):
    """What a neighbour fit holds fixed for some trials: a sample of blocks, `Z`, and any sites.

    Attributes:
        outliers: The ranks of rows that every sample must include, or -1.
        mean: Of the whitened inducing values, at the last trial.
        record: The lowest loss of any earlier round.
        stalls: How many rounds in a row have not lowered it.
        audits: How many times the sample has been compared with all of the rows.
        previous: Where the last round ended, in the optimiser's coordinates, if there are sites.
    """

    index: Array
    weight: Array
    Z: Array
    settled: Settled | None
    outliers: Array
    mean: Array
    record: Array
    stalls: Array
    audits: Array
    previous: Array | None


class RoundSolver(AbstractSolver):
    """The neighbour model's evidence within a `Round`."""

    first: Round

    def cold_start(self, num_rows: int, sparse: SparseModel) -> Round:
        return self.first

    def solve(self, ascent: Ascent, start: Round, tolerance: Array, max_steps: Array) -> Solution:
        sparse, rows = ascent.basis.sparse, Rows.of(ascent.data).with_state(start.settled)
        value, gradient, mean = conditional.evidence_and_gradient(
            SparseModel(sparse.model, start.Z), rows, start.index, start.weight
        )
        caution, slope = eqx.filter_value_and_grad(_caution)(sparse.model, start.weight)
        gradient = SparseModel(
            jax.tree.map(jnp.add, gradient.model, slope), jnp.zeros_like(sparse.Z)
        )
        return Solution(
            value + caution, gradient, Sites.flat(sparse), start._replace(mean=mean), jnp.zeros(())
        )


def _caution(model: JointModel, weight: Array) -> Float[Array, ""]:
    """Keeps the noise from vanishing unless the sample clearly shows that it does.

    This is the prior of Chung et al. (2013), at the strength of a sampled row. A new row has more
    neighbours than a training row, so its interval depends on noise that the loss can hardly see.
    """
    if not isinstance(model.likelihood, AbstractGaussian):
        return jnp.zeros(())
    return (weight.mean() - 1) * jnp.log(model.likelihood.obs_stddev**2).sum()
