"""The one-dimensional heart of EP: the site that gives cavity × site the tilted moments."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import quad
from scipy.optimize import brentq
from scipy.special import expit, roots_hermitenorm, roots_legendre

from dualgp.reference.model import Values, curvature, log_likelihood, score

_R_TOLERANCE = np.finfo(float).eps ** 0.25
_HERMITE_NODES, _HERMITE_WEIGHTS = roots_hermitenorm(20)
_LEGENDRE_NODES, _LEGENDRE_WEIGHTS = roots_legendre(16)
_DOUBLINGS = 2.0 ** np.arange(100)
# Beyond these predictors the log likelihood is a straight line.
_BEND = np.arange(-50.0, 51.0, 2.0)


class Match(NamedTuple):
    """Tilted moments, the site `exp(shift η - precision η² / 2)` that gives them, and the cost."""

    mean: float
    variance: float
    precision: float
    shift: float
    evaluations: int


@dataclass(frozen=True)
class Tilted:
    """Cavity × likelihood in one row's predictor η. The cavity may be flat."""

    cavity_precision: float
    cavity_shift: float
    successes: float
    trials: float

    @property
    def cavity_moments(self) -> tuple[float, float]:
        if self.cavity_precision == 0:
            return math.nan, math.inf
        return self.cavity_shift / self.cavity_precision, 1 / self.cavity_precision

    @property
    def least_width(self) -> float:
        """The standard deviation is at least this, because the curvature is at most trials / 4."""
        return (self.cavity_precision + self.trials / 4) ** -0.5

    @cached_property
    def mode(self) -> float:
        def slope(eta: Values) -> Any:
            cavity = self.cavity_shift - self.cavity_precision * eta
            return cavity + score(self.successes, self.trials, eta)

        reach = _first(_DOUBLINGS, (slope(-_DOUBLINGS) > 0) & (slope(_DOUBLINGS) < 0))
        return brentq(slope, -reach, reach, xtol=1e-6 * self.least_width, maxiter=500)

    def log_density(self, offset: Values) -> Any:
        """The log density at `mode + offset`, less that at the mode, so it cannot underflow."""
        cavity = self.cavity_shift - self.cavity_precision * (self.mode + offset / 2)
        likelihood = log_likelihood(self.successes, self.trials, self.mode + offset)
        return cavity * offset + likelihood - log_likelihood(self.successes, self.trials, self.mode)


def adaptive(tilted: Tilted) -> Match:
    """EP.logit's rule: three calls to QUADPACK over ±10 cavity sd, at R's default tolerances."""
    m, v = tilted.cavity_moments
    y, n = tilted.successes, tilted.trials
    if math.isinf(v):
        return Match(math.nan, math.nan, math.nan, math.nan, 0)
    # The tolerance is absolute too, so the constants decide where QUADPACK subdivides.
    constant = math.lgamma(n + 1) - math.lgamma(y + 1) - math.lgamma(n - y + 1)
    constant -= math.log(2 * math.pi * v) / 2

    def integrand(eta: float, power: int) -> float:
        # This is `log_likelihood` for one number, on which NumPy is slow.
        exponent = constant - (eta - m) ** 2 / (2 * v) + (y if eta < 0 else y - n) * eta
        return eta**power * math.exp(exponent - n * math.log1p(math.exp(-abs(eta))))

    ends = m - 10 * math.sqrt(v), m + 10 * math.sqrt(v)
    options = {"epsabs": _R_TOLERANCE, "epsrel": _R_TOLERANCE, "limit": 100, "full_output": True}
    integrals = [quad(integrand, *ends, args=(power,), **options) for power in range(3)]
    mass, first, second = np.array([integral[0] for integral in integrals])
    evaluations = sum(integral[2]["neval"] for integral in integrals)
    with np.errstate(all="ignore"):  # An underflow gives NaN, which fails the caller's check.
        mean = first / mass
        variance = second / mass - mean**2
        return Match(mean, variance, 1 / variance - 1 / v, mean / variance - m / v, evaluations)


def gauss_hermite(tilted: Tilted) -> Match:
    """Twenty nodes, placed by the tilted density's mode and its curvature there."""
    width = (tilted.cavity_precision + curvature(tilted.trials, tilted.mode)) ** -0.5
    log_weights = np.log(_HERMITE_WEIGHTS) + _HERMITE_NODES**2 / 2
    return _match_on_nodes(tilted, width * _HERMITE_NODES, log_weights)


def panels(tilted: Tilted) -> Match:
    """Gauss-Legendre panels over all the mass, made finer where the likelihood bends."""
    steps = tilted.least_width * _DOUBLINGS
    lower, upper = (_first(side, tilted.log_density(side) < -45) for side in (-steps, steps))
    edges = np.union1d(np.linspace(lower, upper, 17), np.clip(_BEND - tilted.mode, lower, upper))
    half_widths = np.diff(edges)[:, None] / 2
    offsets = edges[:-1, None] + half_widths * (1 + _LEGENDRE_NODES)
    return _match_on_nodes(tilted, offsets.ravel(), np.log(half_widths * _LEGENDRE_WEIGHTS).ravel())


RULES = {"adaptive": adaptive, "gauss-hermite": gauss_hermite, "panels": panels}


def discrepancy(match: Match, truth: Match) -> float:
    """The larger of the mean's error in sd and the site precision's relative error."""
    with np.errstate(all="ignore"):
        errors = np.divide(
            [match.mean - truth.mean, match.precision - truth.precision],
            [np.sqrt(truth.variance), max(truth.precision, np.finfo(float).tiny)],
        )
    return float(np.nan_to_num(np.abs(errors).max(), nan=np.inf, posinf=np.inf))


def _match_on_nodes(tilted: Tilted, offsets: np.ndarray, log_weights: np.ndarray) -> Match:
    """Integrating by parts shows that the site's score is the regression of the likelihood's on η.

    Unlike `1 / variance - cavity_precision`, that slope is never negative, and keeps its digits
    when the cavity dwarfs the site.
    """
    log_weights = log_weights + tilted.log_density(offsets)
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    centred = offsets - weights @ offsets
    mean, variance = tilted.mode + weights @ offsets, weights @ centred**2
    # expit(mode + offsets) - expit(mode), without the subtraction.
    high, low = tilted.mode + np.maximum(offsets, 0), tilted.mode + np.minimum(offsets, 0)
    rise = -np.sign(offsets) * expit(high) * expit(-low) * np.expm1(-np.abs(offsets))
    precision = tilted.trials * (weights @ (centred * rise)) / variance
    mean_score = weights @ score(tilted.successes, tilted.trials, tilted.mode + offsets)
    return Match(mean, variance, precision, mean_score + precision * mean, len(offsets))


def _first(values: np.ndarray, found: np.ndarray) -> float:
    if not found.any():
        raise np.linalg.LinAlgError("The tilted distribution is improper.")
    return float(values[found.argmax()])
