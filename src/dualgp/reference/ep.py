"""Expectation propagation (Minka 2001) for logistic regression, as in the R function EP.logit."""

import warnings
from dataclasses import dataclass, field
from itertools import accumulate
from numbers import Integral, Real
from operator import mul

import numpy as np
from jaxtyping import Float

from dualgp.reference.gaussian import Factor, Gaussian
from dualgp.reference.model import ArrayLike, Model, build_model, curvature, score
from dualgp.reference.tilted import RULES, Tilted, discrepancy, panels
from dualgp.reference.yardsticks import laplace, sampled_interval

# A rule's answer is used only if it is this close to that of `panels`. The first sweep merely finds
# starting sites, which the fixed point does not depend on, so there a rough answer will do.
_MAX_INTEGRATION_ERROR = 1e-7
_MAX_FIRST_SWEEP_ERROR = 0.5


@dataclass(frozen=True)
class Update:
    """One site update. Cavity, tilted density and site are in the row's predictor `x @ β`.

    Attributes:
        sweep: The pass over the rows, counting from 1.
        row: The row of the design.
        cavity_mean: The mean without this row's site; NaN if that leaves it flat.
        cavity_variance: Its variance.
        tilted_mean: The mean of the cavity times the row's likelihood.
        tilted_variance: Its variance.
        site_precision: The site's precision after the update.
        site_shift: Its precision times its mean.
        posterior: The global approximation after this update.
        quadrature: The rule whose moments were used: the requested one, or "panels" where that
            failed.
        evaluations: The requested rule's cost.
        integration_error: Its distance from "panels".
    """

    sweep: int
    row: int
    cavity_mean: float
    cavity_variance: float
    tilted_mean: float
    tilted_variance: float
    site_precision: float
    site_shift: float
    posterior: Gaussian
    quadrature: str
    evaluations: int
    integration_error: float


@dataclass(frozen=True)
class EPResult:
    """EP's Gaussian, and every step on the way to it.

    Attributes:
        posterior: The approximation.
        converged: Whether the last sweep's change was within the tolerance.
        changes: Each sweep's largest relative change; infinite if it diverged and was discarded.
        start: The approximation before the first update.
        trace: Every `Update`, in order.
        model: The data and the prior.
    """

    posterior: Gaussian
    converged: bool
    changes: Float[np.ndarray, " S"]
    start: Gaussian = field(repr=False)
    trace: tuple[Update, ...] = field(repr=False)
    model: Model = field(repr=False)

    @property
    def mean(self) -> Float[np.ndarray, " P"]:
        """The mean of `posterior`."""
        return self.posterior.mean

    @property
    def covariance(self) -> Float[np.ndarray, "P P"]:
        """The covariance of `posterior`."""
        return self.posterior.covariance

    @property
    def sweeps(self) -> int:
        """The number of passes over the rows."""
        return len(self.changes)

    def after(self, updates: int | np.integer) -> Gaussian:
        """The global approximation part of the way through.

        Args:
            updates: How many site updates are done: 0 is the start.
        """
        if not (isinstance(updates, Integral) and 0 <= int(updates) <= len(self.trace)):
            raise ValueError(f"updates must be from 0 to {len(self.trace)}, but got {updates!r}.")
        return self.trace[int(updates) - 1].posterior if updates else self.start

    def skewed_interval(self, level: float = 0.95) -> Float[np.ndarray, "P 2"]:
        """Equal-tailed intervals of the true posterior, by importance sampling around EP's.

        Args:
            level: The probability inside each.
        """
        return sampled_interval(self.model, self.posterior, level)


@np.errstate(under="ignore")
def ep_logit(
    successes: ArrayLike,
    trials: ArrayLike,
    design: ArrayLike,
    *,
    init_site_precision: float | int | np.number = 1.0,
    damping: float | int | np.number = 1.0,
    tol: float | int | np.number = 1e-6,
    max_sweeps: int | np.integer = 100,
    prior_mean: ArrayLike | None = None,
    prior_covariance: ArrayLike | None = None,
    quadrature: str = "adaptive",
) -> EPResult:
    """Approximate the posterior of β in `successes ~ Binomial(trials, expit(design @ β))`.

    Args:
        successes: The number of successes in each row.
        trials: The number of trials in each row, or one number for all.
        design: `(rows, coefficients)`, with a column of ones for an intercept.
        init_site_precision: Each row's site starts at this multiple of the identity.
        damping: The fraction of the way to its target that a site moves at each visit.
        tol: Stop once a sweep's largest relative change is below this.
        max_sweeps: Stop with a warning after this many passes over the rows.
        prior_mean: One number, or one for each column. The default is zero.
        prior_covariance: A variance, one for each column, or a matrix. The default is a flat prior.
        quadrature: "adaptive", "gauss-hermite" or "panels".

    Example:
        >>> from dualgp.reference import ep_logit
        >>> result = ep_logit([3, 5, 7], 10, [[1, -1], [1, 0], [1, 1]])
        >>> result.converged, result.mean.shape, len(result.trace) == 3 * result.sweeps
        (True, (2,), True)
    """
    positives = {"init_site_precision": init_site_precision, "damping": damping, "tol": tol}
    for name, value in positives.items():
        if not (isinstance(value, Real) and 0 < float(value) < np.inf):
            raise ValueError(f"{name} must be a positive number, but got {value!r}.")
    if damping > 1:
        raise ValueError(f"damping must be at most 1, which is undamped, but got {damping}.")
    if not isinstance(max_sweeps, Integral) or max_sweeps < 1:
        raise ValueError(f"max_sweeps must be an integer of at least 1, but got {max_sweeps!r}.")
    if quadrature not in RULES:
        raise ValueError(f"quadrature must be one of {list(RULES)}, but got {quadrature!r}.")

    model = build_model(successes, trials, design, prior_mean, prior_covariance)
    peak = laplace(model)
    # A row of `sites` is (weight on the identity, precision along x, shift along x).
    sites = np.tile([float(init_site_precision), 0.0, 0.0], (len(model.rows), 1))
    before = model.prior * _factor(model.design, sites)
    start, step = before.normalise(), float(damping)
    trace: list[Update] = []
    changes: list[float] = []
    for sweep in range(1, max_sweeps + 1):
        try:
            with np.errstate(over="raise", invalid="raise", divide="raise"):
                updates = _sweep(model, sites, sweep, step, quadrature)
                after = model.prior * _factor(model.design, sites)
                change = _relative_change(before, after)
                diverged = _is_implausible(model, after.normalise(), peak)
        except np.linalg.LinAlgError, ArithmeticError:
            diverged = True
        if diverged:
            # Begin again near the answer, and with more damping if that has failed before.
            step /= 2 if np.inf in changes else 1
            sites = _laplace_sites(model, peak)
            updates, after, change = [], model.prior * _factor(model.design, sites), np.inf
        trace += updates
        changes.append(change)
        before = after
        # Heavy damping makes every change small, however far away the fixed point is.
        converged = bool(change < tol * min(1, 2 * step))
        if converged:
            break
    if not converged:
        warnings.warn(
            f"EP has not converged after {max_sweeps} sweeps: the last change was "
            f"{changes[-1]:.2g}, and tol is {tol:g}. Raise max_sweeps, or centre the columns of "
            "design if they are nearly collinear.",
            RuntimeWarning,
            stacklevel=2,
        )
    return EPResult(before.normalise(), converged, np.array(changes), start, tuple(trace), model)


def _sweep(
    model: Model, sites: np.ndarray, sweep: int, damping: float, quadrature: str
) -> list[Update]:
    """Update each of `sites` in place, in the order of the data."""
    # A cavity is the sites already visited times those still to come. Dividing a site out of the
    # whole instead would leave only rounding error when that site dominates.
    visited = model.prior
    factors = [_factor(x, site) for x, site in zip(model.design, sites, strict=True)]
    flat = Factor(np.zeros_like(visited.root), np.zeros_like(visited.shift))
    to_come = list(accumulate(reversed(factors), mul, initial=flat))
    posterior = (visited * to_come.pop()).normalise()
    max_error = _MAX_FIRST_SWEEP_ERROR if sweep == 1 else _MAX_INTEGRATION_ERROR
    updates = []
    for row, y, n, x, site in zip(
        model.rows, model.successes, model.trials, model.design, sites, strict=True
    ):
        cavity = visited * to_come.pop()
        tilted = Tilted(*_project(cavity, x, posterior), y, n)

        match, check = RULES[quadrature](tilted), panels(tilted)
        error = discrepancy(match, check)
        rule, used = (quadrature, match) if error <= max_error else ("panels", check)

        site[:] = (1 - damping) * site + damping * np.array([0, used.precision, used.shift])
        factor = _factor(x, site)
        visited, posterior = visited * factor, (cavity * factor).normalise()
        moments = *tilted.cavity_moments, used.mean, used.variance, site[1], site[2]
        updates.append(Update(sweep, int(row), *moments, posterior, rule, match.evaluations, error))
    return updates


def _project(cavity: Factor, x: np.ndarray, posterior: Gaussian) -> tuple[float, float]:
    """The cavity's precision and shift in `x @ β`.

    If only this row informs some coefficient, the cavity is flat along `x` and has no moments.
    So lend it the posterior's precision along `x`, take moments, and subtract the loan.
    """
    loan = 1 / np.sum((x @ posterior.scale) ** 2)
    proper = (cavity * Factor(np.sqrt(loan) * x[None], np.zeros_like(x))).normalise()
    precision = 1 / np.sum((x @ proper.scale) ** 2)
    remainder = precision - loan if precision > loan * (1 + 1e-13) else 0.0
    return float(remainder), float(precision * (x @ proper.mean))


def _factor(design: np.ndarray, sites: np.ndarray) -> Factor:
    """The product of some rows' sites, or one row's site."""
    design, (identity, precision, shift) = np.atleast_2d(design), np.atleast_2d(sites).T
    start = np.sqrt(identity.sum()) * np.eye(design.shape[1])
    return Factor(np.vstack([start, np.sqrt(precision)[:, None] * design]), shift @ design)


def _relative_change(before: Factor, after: Factor) -> float:
    """EP.logit's measure, the largest change in a natural parameter over its new value, mended.

    A parameter that is zero by symmetry would never pass, so no divisor is less than a tenth of
    its natural unit. Nearly collinear columns would pass too soon, so a tenth of the change in
    whitened coordinates counts too.
    """
    unit = np.sqrt(np.diag(after.precision))
    old, new = (np.vstack([factor.precision, factor.shift]) for factor in (before, after))
    floor = np.outer([*unit, 1], unit) / 10
    entrywise = np.abs(new - old) / np.maximum(np.abs(new), floor)
    old_root = before.root @ after.normalise().scale
    whitened = np.abs(old_root.T @ old_root - np.eye(len(unit)))
    return float(max(entrywise.max(), whitened.max() / 10))


def _is_implausible(model: Model, posterior: Gaussian, peak: Gaussian) -> bool:
    """A log-concave density at its mean is within P nats of its peak. Allow 100 times that."""
    drop = model.log_density(peak.mean) - model.log_density(posterior.mean)
    return not drop < 100 * len(peak.mean)


def _laplace_sites(model: Model, peak: Gaussian) -> np.ndarray:
    predictor = model.design @ peak.mean
    precision = curvature(model.trials, predictor)
    shift = score(model.successes, model.trials, predictor) + precision * predictor
    return np.column_stack([np.zeros_like(shift), precision, shift])
