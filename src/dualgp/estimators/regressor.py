"""Regression on real numbers, counts, positive values and proportions."""

from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.base import RegressorMixin
from sklearn.utils.validation import validate_data

from dualgp import likelihoods
from dualgp._numerics.arrays import as_float
from dualgp.estimators.base import AbstractGP, in_float64, look_up
from dualgp.estimators.table import Scaling
from dualgp.parameters import SigmoidBounded


def _noise() -> SigmoidBounded:
    return SigmoidBounded(0.5, 1e-4, 10.0)  # Unbounded, it would vanish on a constant target.


_LIKELIHOODS = {
    "gaussian": lambda: likelihoods.Gaussian(_noise()),
    "student_t": lambda: likelihoods.StudentT(SigmoidBounded(4.0, 2.0, 100.0), _noise()),
    "heteroscedastic": lambda: likelihoods.HeteroscedasticGaussian(_noise()),
    "poisson": likelihoods.Poisson,
    "negative_binomial": likelihoods.NegativeBinomial,
    "gamma": likelihoods.Gamma,
    "beta": likelihoods.Beta,
}


class GPRegressor(RegressorMixin, AbstractGP):
    """A sparse Gaussian process for regression, which scales its data and trains itself.

    Args:
        num_inducing: The most inducing inputs. More fit finer detail, at a quadratic cost.
        kernel: `"rbf"` (the default), `"matern12"`, `"matern32"`, `"matern52"` or
            `"rational_quadratic"`, each with a lengthscale per column; or a kernel to start from,
            which sees standardised columns.
        likelihood: `"gaussian"` (the default), `"student_t"` or `"heteroscedastic"`, which see
            standardised targets; `"poisson"`, `"negative_binomial"`, `"gamma"` or `"beta"`, which
            see them as they are; or a likelihood to start from.
        num_iters: Training iterations. By default it stops when the loss levels off.
        random_state: Fixes the first inducing inputs and the order of the batches.
        callback: Called with the partly fitted estimator now and then. `True` stops training.

    Attributes:
        model_: The fitted `DualVariationalGaussian`, on the scaled data.
        x_scaling_: The columns' `centre` and `spread`.
        y_scaling_: The same for the targets.
        history_: The loss at each iteration.
        n_iter_: The number of iterations that were run.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "GPRegressor":
        """Train from scratch. A row's weight is the number of observations that it counts as."""
        self._start_over()
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        self._fit(X, as_float("y", y), sample_weight)
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> "GPRegressor":
        """Absorb more rows. The first call is `fit`: it sets the scaling and hyperparameters."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight)
        X, y = validate_data(self, X, y, reset=False, dtype=np.float64, y_numeric=True)
        self._absorb(X, self.y_scaling_.apply(as_float("y", y)), sample_weight)
        return self

    @in_float64
    def predict(self, X: Any, return_std: Any = False) -> Any:
        """The mean of a new observation, and if asked its standard deviation, noise included."""
        predictive = self._predictive(X)
        mean = self.y_scaling_.undo(predictive.mean)
        if not return_std:
            return mean
        return mean, self.y_scaling_.spread * np.sqrt(np.asarray(predictive.variance))

    @in_float64
    def predict_interval(self, X: Any, level: Any = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of an equal-tailed interval for a new observation."""
        lower, upper = self._predictive(X).interval(level)
        return self.y_scaling_.undo(lower), self.y_scaling_.undo(upper)

    @in_float64
    def log_density(self, X: Any, y: Any) -> np.ndarray:
        """The log predictive density of each target, in the targets' own units."""
        log_prob = self._predictive(X).log_prob(self.y_scaling_.apply(as_float("y", y)))
        return np.asarray(log_prob) - np.log(self.y_scaling_.spread)

    def _named_likelihood(self) -> likelihoods.AbstractLikelihood:
        name = "gaussian" if self.likelihood is None else self.likelihood
        return look_up("likelihood", name, _LIKELIHOODS, likelihoods.AbstractLikelihood)()

    def _prepare_targets(self, likelihood: Any, y: np.ndarray, weights: np.ndarray) -> tuple:
        if likelihood.noise_field is not None:
            # Only noise with heavy tails can leave wild targets out of their scale.
            measure = Scaling.of if likelihood.log_concave else Scaling.of_bulk
            self.y_scaling_ = measure(y, weights, if_constant=abs(y[0]) or 1.0)
            return self.y_scaling_.apply(y), 0.0
        self.y_scaling_, mean = Scaling(), np.average(y, weights=weights)
        if isinstance(likelihood, likelihoods.LOG_LINKED):
            return y, np.log(mean or 0.5 / weights.sum())
        return y, logit(mean) if isinstance(likelihood, likelihoods.Beta) else 0.0
