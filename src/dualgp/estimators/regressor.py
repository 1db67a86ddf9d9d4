"""Regression on real numbers, counts, positive values and proportions."""

from functools import partial

import numpy as np
from jaxtyping import Float
from sklearn.base import RegressorMixin

from dualgp import likelihoods
from dualgp._numerics.arrays import ArrayLike, as_float
from dualgp.estimators.base import AbstractGP, scoped
from dualgp.estimators.table import Scaling
from dualgp.likelihoods import AbstractLikelihood
from dualgp.parameters import SigmoidBounded, left_out

Vector = Float[np.ndarray, " N"]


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

    Example:
        >>> import numpy as np
        >>> from dualgp.estimators import GPRegressor
        >>> X = np.linspace(0, 6, 30)[:, None]
        >>> regressor = GPRegressor(8, random_state=0).fit(X, 100 + np.sin(X[:, 0]))
        >>> regressor.predict([[np.pi / 2]]).round(1)
        array([101.])
    """

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> "GPRegressor":
        """Absorb more rows. The first call is `fit`: it sets the scaling and hyperparameters.

        Args:
            X: `(N, D)`.
            y: `(N,)`.
            sample_weight: The number of observations that each row counts as.
        """
        X, y = self._checked(X, y, y_numeric=True)
        scaling = self.y_scaling_ if self.__sklearn_is_fitted__() else Scaling()
        return self._learn(X, scaling.apply(as_float("y", y)), sample_weight)

    @scoped
    def predict(self, X: ArrayLike, return_std: bool = False) -> Vector | tuple[Vector, Vector]:
        """The mean of a new observation.

        Args:
            X: `(N, D)`.
            return_std: Also return its standard deviation, noise included.
        """
        predictive = self._predictive(X)
        mean = self.y_scaling_.undo(predictive.mean)
        if not return_std:
            return mean
        return mean, self.y_scaling_.spread * np.sqrt(np.asarray(predictive.variance))

    @scoped
    def predict_interval(self, X: ArrayLike, level: ArrayLike = 0.95) -> tuple[Vector, Vector]:
        """The lower and upper ends of an equal-tailed interval for a new observation.

        Args:
            X: `(N, D)`.
            level: The probability inside it.
        """
        lower, upper = self._predictive(X).interval(level)
        return self.y_scaling_.undo(lower), self.y_scaling_.undo(upper)

    @scoped
    def log_density(self, X: ArrayLike, y: ArrayLike) -> Vector:
        """The log predictive density of each target, in the targets' own units.

        Args:
            X: `(N, D)`.
            y: `(N,)`.
        """
        log_prob = self._predictive(X).log_prob(self.y_scaling_.apply(as_float("y", y)))
        return np.asarray(log_prob) - np.log(self.y_scaling_.spread)

    def _likelihoods(self) -> tuple[str, dict]:
        # Unbounded, it would vanish on a constant target.
        noise = left_out(partial(SigmoidBounded, low=1e-4, high=10.0), 0.5, "noise")
        return "gaussian", {
            "gaussian": lambda: likelihoods.Gaussian(noise),
            "student_t": lambda: likelihoods.StudentT(SigmoidBounded(4.0, 2.0, 100.0), noise),
            "heteroscedastic": lambda: likelihoods.HeteroscedasticGaussian(noise),
            "poisson": likelihoods.Poisson,
            "negative_binomial": likelihoods.NegativeBinomial,
            "gamma": likelihoods.Gamma,
            "beta": likelihoods.Beta,
        }

    def _targets(
        self, likelihood: AbstractLikelihood, y: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        self.y_scaling_ = Scaling()
        if likelihood.noise_field is not None:
            # Only noise with heavy tails can leave wild targets out of their scale.
            measure = Scaling.of if likelihood.log_concave else Scaling.of_bulk
            self.y_scaling_ = measure(y, weights, if_constant=abs(y[0]) or 1.0)
        return self.y_scaling_.apply(y)
