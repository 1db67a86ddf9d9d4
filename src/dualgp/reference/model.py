"""Binomial logistic regression, checked to have a proper posterior."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from jaxtyping import Float, Int
from scipy.optimize import linprog
from scipy.special import expit

from dualgp.reference.gaussian import Factor

#: An array, a number, a (nested) list, or a numeric data frame or series.
type ArrayLike = npt.ArrayLike | list | tuple | float | int
type Values = np.ndarray | float


def log_likelihood(successes: Values, trials: Values, predictor: Values) -> Any:
    """The binomial log probability without its constant, elementwise."""
    failures = trials - successes
    linear = successes * np.minimum(predictor, 0) - failures * np.maximum(predictor, 0)
    return linear - trials * np.log1p(np.exp(-np.abs(predictor)))


def score(successes: Values, trials: Values, predictor: Values) -> Any:
    """The derivative of `log_likelihood` in the predictor."""
    return successes * expit(-predictor) - (trials - successes) * expit(predictor)


def curvature(trials: Values, predictor: Values) -> Any:
    """Minus the derivative of `score`."""
    return trials * expit(predictor) * expit(-predictor)


@dataclass(frozen=True)
class Model:
    """The prior, and the rows whose likelihood depends on the coefficients."""

    rows: Int[np.ndarray, " N"]
    successes: Float[np.ndarray, " N"]
    trials: Float[np.ndarray, " N"]
    design: Float[np.ndarray, "N P"]
    prior_mean: Float[np.ndarray, " P"]
    #: A square root of the prior's precision; zero for a flat prior.
    prior_root: Float[np.ndarray, "P P"]

    @property
    def prior(self) -> Factor:
        """The prior as one more site, which is never updated."""
        return Factor(self.prior_root, self.prior_root @ self.prior_mean @ self.prior_root)

    def log_density(self, points: Float[np.ndarray, "*batch P"]) -> Float[np.ndarray, "*batch"]:
        """The log posterior, up to a constant."""
        flat = points.reshape(-1, points.shape[-1])
        total = -(((flat - self.prior_mean) @ self.prior_root.T) ** 2).sum(axis=1) / 2
        step = max(1, 2**15 // max(1, len(self.rows)))
        for first in range(0, len(flat), step):
            predictor = flat[first : first + step] @ self.design.T
            rowwise = log_likelihood(self.successes, self.trials, predictor)
            total[first : first + step] += rowwise.sum(axis=1)
        return total.reshape(points.shape[:-1])


def build_model(
    successes: ArrayLike,
    trials: ArrayLike,
    design: ArrayLike,
    prior_mean: ArrayLike | None,
    prior_covariance: ArrayLike | None,
) -> Model:
    design = _as_finite("design", design)
    design = design[:, None] if design.ndim == 1 else design
    if design.ndim != 2 or design.shape[1] == 0:
        raise ValueError(f"design must have shape (rows, coefficients), but has {design.shape}.")
    successes = _as_counts("successes", successes, len(design))
    trials = _as_counts("trials", trials, len(design))
    if np.any(successes > trials):
        row = np.argmax(successes > trials)
        raise ValueError(
            f"successes must not exceed trials, but row {row} has {successes[row]:.0f} of "
            f"{trials[row]:.0f}. Pass successes first, then successes plus failures."
        )
    rows = np.flatnonzero((trials > 0) & design.any(axis=1))
    prior = _build_prior(prior_mean, prior_covariance, design.shape[1])
    model = Model(rows, successes[rows], trials[rows], design[rows], *prior)
    if prior_covariance is None:
        _require_proper_likelihood(model)
    return model


def _as_finite(name: str, value: ArrayLike) -> np.ndarray:
    try:
        if np.asarray(value).dtype.kind in "cmMSU":
            raise TypeError(f"its dtype is {np.asarray(value).dtype}")
        array = np.array(np.ma.asarray(value, dtype=np.float64).filled(np.nan))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of real numbers, but {error}.") from error
    if not np.isfinite(array).all():
        where = np.argwhere(~np.isfinite(array))[0]
        raise ValueError(
            f"{name} must be finite, but found {array[tuple(where)]} at index {where.tolist()}."
        )
    return array


def _as_vector(name: str, value: ArrayLike, length: int, per: str) -> np.ndarray:
    array = _as_finite(name, value)
    if array.shape not in [(), (length,), (length, 1)]:
        raise ValueError(
            f"{name} must be one number, or one per {per} of design ({length}), but has shape "
            f"{array.shape}."
        )
    return np.broadcast_to(array.ravel(), length)


def _as_counts(name: str, value: ArrayLike, length: int) -> np.ndarray:
    array = _as_vector(name, value, length, "row")
    counts = np.round(array)
    bad = (counts < 0) | ~np.isclose(array, counts, rtol=1e-12)
    if bad.any():
        raise ValueError(
            f"{name} must be whole numbers of at least 0, but row {bad.argmax()} has "
            f"{array[bad.argmax()]}. Pass counts, not proportions or signs."
        )
    return counts


def _build_prior(mean: ArrayLike | None, covariance: ArrayLike | None, size: int) -> tuple:
    if covariance is None:
        if mean is not None:
            raise ValueError("prior_mean needs a prior_covariance: a flat prior has no mean.")
        return np.zeros(size), np.zeros((size, size))
    mean = _as_vector("prior_mean", 0 if mean is None else mean, size, "column")
    covariance = _as_finite("prior_covariance", covariance)
    if covariance.shape != (size, size):
        covariance = np.diag(_as_vector("prior_covariance", covariance, size, "column"))
    try:
        root = np.linalg.inv(np.linalg.cholesky(covariance))
    except np.linalg.LinAlgError as error:
        raise ValueError(f"prior_covariance must be positive definite: {covariance}.") from error
    if not np.allclose(root @ covariance @ root.T, np.eye(size), atol=1e-4):
        raise ValueError(f"prior_covariance must be symmetric and invertible: {covariance}.")
    return mean, root


def _require_proper_likelihood(model: Model) -> None:
    """Under a flat prior, the likelihood must fall in every direction of the coefficients."""
    lengths = np.linalg.norm(model.design, axis=0)
    scaled = model.design / np.where(lengths > 0, lengths, 1)
    basis, singular_values, _ = np.linalg.svd(scaled, full_matrices=False)
    rank = np.sum(singular_values > 1e-11)
    if rank < len(lengths):
        raise ValueError(
            f"design is rank deficient: its rows with trials have rank {rank}, for {len(lengths)} "
            "columns, so under a flat prior the posterior is improper. Drop the redundant "
            "columns, or pass prior_covariance."
        )
    # Look for a direction that lowers no success's predictor and raises no failure's.
    outcomes = np.vstack([basis[model.successes > 0], -basis[model.successes < model.trials]])
    outcomes /= np.linalg.norm(outcomes, axis=1, keepdims=True)
    cone = {"A_ub": -outcomes, "b_ub": np.zeros(len(outcomes)), "bounds": (-1, 1)}
    best = linprog(-outcomes.sum(axis=0), **cone, options={"primal_feasibility_tolerance": 1e-10})
    if -best.fun > 1e-6:
        raise ValueError(
            "The data are separated, completely or quasi-completely: a combination of design's "
            "columns puts no success below zero and no failure above it, so under a flat prior "
            "the posterior is improper. Pass prior_covariance."
        )
