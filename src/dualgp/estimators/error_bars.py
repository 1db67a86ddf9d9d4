"""Error bars for Gaussian noise that follow how hard the rows nearby were to predict.

Each training row is predicted from those before it in a random order. Its error is then compared
with the errors of its nearest earlier rows, which never saw it, so the comparison is honest.
"""

import functools
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy import optimize, special, stats

from dualgp._initialise.slots import unwrapped
from dualgp._local.neighbours import coordinates, groups_of, reference_rows
from dualgp._local.search import Space
from dualgp._numerics.arrays import ArrayLike, as_float, require
from dualgp.gps import Prior

Vector = Float[np.ndarray, " N"]

_NEAREST, _MOST_SCORED = 32, 4096
_LOG_RANKS = np.log(np.arange(1.0, _NEAREST + 1))
_LEAST_DEGREES = 2.5  # So that there is a variance.
# The log scale and the log of the spare degrees of freedom; then, for a local scale, its power,
# the decay of a neighbour's say with its rank, and the log of its floor.
_START = np.array([0.0, 2.0, 0.5, 0.5, -2.0])
_BOUNDS = [(-3.0, 3.0), (-4.0, 6.0), (0.0, 1.5), (0.0, 3.0), (-5.0, 2.0)]


@dataclass(frozen=True)
class Student:
    """New observations, as `Predictive` describes them. With infinite `degrees` they are normal."""

    mean: Vector
    variance: Vector
    degrees: Vector | float = np.inf

    @property
    def _scale(self) -> Vector:
        return np.sqrt(self.variance * (1 - 2 / self.degrees))

    def interval(self, level: ArrayLike) -> tuple[Vector, Vector]:
        if (level := as_float("level", level)).ndim:
            raise ValueError(f"level must be one number, but has shape {level.shape}.")
        require("level", level, (level > 0) & (level < 1), "between 0 and 1", "For 95%, pass 0.95.")
        reach = self._scale * stats.t.isf((1 - level) / 2, self.degrees)
        return self.mean - reach, self.mean + reach

    def log_prob(self, y: np.ndarray) -> Vector:
        return stats.t.logpdf(y.ravel(), self.degrees, self.mean, self._scale)

    def sample(self, key: Array, count: int) -> Float[np.ndarray, "S N"]:
        return self.at_normal(np.asarray(jax.random.normal(key, (count, len(self.mean)))))

    def at_normal(self, z: Float[np.ndarray, "S N"]) -> Float[np.ndarray, "S N"]:
        """The values that are as far into each row's tails as `z` are into a standard normal's."""
        return self.mean + self._scale * np.sign(z) * stats.t.isf(
            special.ndtr(-abs(z)), self.degrees
        )


@dataclass(frozen=True)
class ErrorBars:
    """How the model's own predictive variances are corrected.

    Attributes:
        kind: `"model"` for not at all; `"heavy-tailed"` for one factor and a Student-t; or
            `"local"` for a factor that follows the nearest training rows' errors too.
        gain: Over the model's own, in left-out nats a row.
        parameters: As `_START`.
        usual_variance: Of a left-out row. A new row's excess over it is doubt about somewhere that
            the training rows say nothing of, and is left as it is.
        sizes: Each training row's absolute error, in standard deviations.
        points: Each training row, in the kernel's metric.
        reference: The rows that fix that metric's origin, which later rows must not move.
    """

    kind: Literal["model", "heavy-tailed", "local"] = "model"
    gain: float = 0.0
    parameters: tuple[float, ...] = ()
    usual_variance: float = 0.0
    sizes: np.ndarray | None = None
    points: np.ndarray | None = None
    reference: np.ndarray | None = None

    def __repr__(self) -> str:
        return f"ErrorBars(kind={self.kind!r}, gain={self.gain:.3f}, degrees={self.degrees:.3g})"

    @staticmethod
    def chosen(
        sizes: Vector, variances: Vector, prior: Prior, X: Float[np.ndarray, "N D"]
    ) -> "ErrorBars":
        """Whichever has the best left-out density, after Schwarz's charge for each parameter.

        The rows come in the order in which they were predicted, with these `variances`.
        """
        count = len(X)
        # Late rows have nearly as many before them as a new row will.
        scored = np.arange(max(count // 3, count - _MOST_SCORED, _NEAREST), count)
        if len(scored) < _NEAREST:
            return ErrorBars()
        points = _placed(prior, reference := np.asarray(reference_rows(X)), X)
        near = sizes[Space(points).earlier(scored, _NEAREST)]
        own, usual = sizes[scored], float(np.quantile(variances[scored], 0.95))
        baseline = np.mean(stats.norm.logpdf(own))
        best, best_score = ErrorBars(), 0.0
        for kind, size in (("heavy-tailed", 2), ("local", 5)):
            result = optimize.minimize(_loss, _START[:size], (own, near), bounds=_BOUNDS[:size])
            gain = float(-result.fun - baseline)
            if (score := gain - size * np.log(len(own)) / (2 * len(own))) > best_score:
                rows = (sizes, points, reference) if kind == "local" else ()
                best = ErrorBars(kind, gain, tuple(result.x.tolist()), usual, *rows)  # type: ignore[arg-type]
                best_score = score
        return best

    @property
    def degrees(self) -> float:
        """Of freedom, of the predictive Student-t."""
        return _degrees(np.array(self.parameters)) if self.parameters else np.inf

    def corrected(
        self, normal: Student, prior: Prior, X: Float[np.ndarray, "N D"], are_own: bool = False
    ) -> Student:
        """The model's `normal` predictions at `X`. Rows that `are_own` skip their own errors."""
        if not self.parameters or not len(X):
            return normal
        near = None
        if self.sizes is not None and self.reference is not None:
            index = self._space.nearest(_placed(prior, self.reference, X), _NEAREST + are_own)
            near = self.sizes[index[:, int(are_own) :]]
        factor = np.exp(2 * _log_scale(np.array(self.parameters), near)) / (1 - 2 / self.degrees)
        variance = normal.variance + (factor - 1) * np.minimum(normal.variance, self.usual_variance)
        return Student(normal.mean, variance, self.degrees)

    @functools.cached_property
    def _space(self) -> Space:
        assert self.points is not None
        return Space(self.points)


@dataclass(frozen=True)
class EachOutput:
    """The `ErrorBars` of correlated outputs, which are chosen one by one.

    Attributes:
        bars: Those of each output.
        gain: Theirs, on average over the training values.
    """

    bars: tuple[ErrorBars, ...]
    gain: float

    @staticmethod
    def chosen(
        sizes: Vector, variances: Vector, prior: Prior, X: Float[np.ndarray, "N D"]
    ) -> "EachOutput":
        owns = [X[:, -1] == output for output in np.unique(X[:, -1])]
        bars = tuple(ErrorBars.chosen(sizes[own], variances[own], prior, X[own]) for own in owns)
        return EachOutput(bars, float(np.mean(owns, axis=1) @ [each.gain for each in bars]))

    @property
    def kind(self) -> str:
        return ", ".join(each.kind for each in self.bars)

    def corrected(
        self, normal: Student, prior: Prior, X: Float[np.ndarray, "N D"], are_own: bool = False
    ) -> Student:
        variance, degrees = np.empty((2, len(X)))
        for output, each in enumerate(self.bars):
            own = X[:, -1] == output
            part = Student(normal.mean[own], normal.variance[own])
            part = each.corrected(part, prior, X[own], are_own)
            variance[own], degrees[own] = part.variance, part.degrees
        return Student(normal.mean, variance, degrees)


def _placed(prior: Prior, reference: np.ndarray, X: np.ndarray) -> Float[np.ndarray, "N E"]:
    points = np.asarray(coordinates(prior := unwrapped(prior), reference, X))
    return points[:, : points.shape[1] - len(groups_of(prior.kernels, X.shape[1]))]


def _degrees(parameters: np.ndarray) -> float:
    return float(_LEAST_DEGREES + np.exp(parameters[1]))


def _log_scale(parameters: np.ndarray, near: Float[np.ndarray, "N K"] | None) -> np.ndarray:
    if len(parameters) == 2 or near is None:
        return parameters[:1]
    level, _, power, decay, floor = parameters
    return level + power * np.log(np.exp(floor) + near @ special.softmax(-decay * _LOG_RANKS))


def _loss(parameters: np.ndarray, sizes: Vector, near: Float[np.ndarray, "N K"]) -> float:
    log_scale, degrees = _log_scale(parameters, near), _degrees(parameters)
    standard: Vector = sizes * np.exp(-log_scale)
    tails = (degrees + 1) / 2 * np.log1p(standard**2 / degrees)
    return float(
        np.mean(tails + log_scale) + special.betaln(degrees / 2, 0.5) + np.log(degrees) / 2
    )
