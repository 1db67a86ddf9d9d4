"""What the two estimators share: checks, scaling, precision, training and pickling."""

import abc
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import ArrayLike, Integer, as_float, require, require_count
from dualgp.estimators import models, recipe
from dualgp.estimators.table import Scaling, merge_rows
from dualgp.kernels import AbstractKernel
from dualgp.likelihoods import AbstractLikelihood, Predictive
from dualgp.training import Progress, TrainingInterrupted
from dualgp.training.monitor import asks_to_stop
from dualgp.variational_families import AbstractVariationalFamily

#: scikit-learn's checks swap the process's warning filters, and two at once leave one's behind.
CHECKING = threading.RLock()


def scoped[Method: Callable](method: Method) -> Method:
    """Run in float64, where a distant row's kernel value may quietly underflow to zero."""
    return jax.enable_x64(True)(np.errstate(under="ignore")(method))


class AbstractGP(BaseEstimator, metaclass=abc.ABCMeta):
    """A sparse GP on standardised columns. `GPRegressor` documents the arguments."""

    model_: AbstractVariationalFamily
    x_scaling_: Scaling

    def __init__(
        self,
        num_inducing: Integer = 128,
        *,
        kernel: str | AbstractKernel | None = None,
        likelihood: str | AbstractLikelihood | None = None,
        num_iters: Integer | None = None,
        random_state: Integer | np.random.RandomState | None = None,
        callback: Callable[["AbstractGP"], object] | None = None,
    ):
        self.num_inducing = num_inducing
        self.kernel = kernel
        self.likelihood = likelihood
        self.num_iters = num_iters
        self.random_state = random_state
        self.callback = callback

    @abc.abstractmethod
    def _likelihoods(self) -> tuple[str, dict]:
        """The default's name, and what builds the likelihood of each name."""

    @abc.abstractmethod
    def _targets(
        self, likelihood: AbstractLikelihood, y: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """`y` as the likelihood will see it."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train from scratch.

        Args:
            X: `(N, D)`, numeric and complete, in any units.
            y: `(N,)` targets or labels.
            sample_weight: The number of observations that each row counts as.
        """
        # A fit that fails must not leave an old model beside a new table's columns or classes.
        self.__dict__.pop("model_", None)
        return self.partial_fit(X, y, sample_weight=sample_weight)

    def _given(self, argument: str, default: str, options: Mapping) -> Any:
        """The `kernel` or `likelihood` that was passed, or the option that it names."""
        kind = AbstractKernel if argument == "kernel" else AbstractLikelihood
        given = default if getattr(self, argument) is None else getattr(self, argument)
        if not isinstance(given, kind) and not (isinstance(given, str) and given in options):
            raise ValueError(
                f"{argument} must be one of {', '.join(map(repr, options))}, or an instance of "
                f"{kind.__name__}, but got {given!r}."
            )
        return options[given] if isinstance(given, str) else given

    def _checked(self, *columns: object, **options: bool) -> Any:
        """`X`, or `X` and `y`, as arrays. Until there is a model, they also set the columns."""
        with CHECKING:
            is_first = not self.__sklearn_is_fitted__()
            return validate_data(self, *columns, reset=is_first, dtype=np.float64, **options)

    @scoped
    def _learn(self, X: np.ndarray, y: np.ndarray, sample_weight: ArrayLike | None) -> Self:
        size, weights = require_count("num_inducing", self.num_inducing), _weights(sample_weight, X)
        if self.__sklearn_is_fitted__():
            scaling = self.x_scaling_.widened(X)
            data = Dataset(scaling.apply(X), y, weights=weights)
            self.model_, self.x_scaling_ = models.absorb(self.model_, data, size), scaling
        else:
            self._train(X, y, weights, size)
        return self

    def _train(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray, num_inducing: int) -> None:
        num_iters = None if self.num_iters is None else require_count("num_iters", self.num_iters)
        kernel = self._given("kernel", "rbf", models.KERNELS)
        likelihood = self._given("likelihood", *self._likelihoods())
        likelihood = likelihood if isinstance(likelihood, AbstractLikelihood) else likelihood()
        likelihood.check_targets(y)

        X, y, weights = merge_rows(X, y, weights)
        self.x_scaling_ = Scaling.of_bulk(X, weights, limit=5.0)
        X, y = self.x_scaling_.apply(X), self._targets(likelihood, y, weights)
        seed = int(check_random_state(self.random_state).randint(2**31))
        data = Dataset(X, y, weights=weights)
        start = models.initial_model(kernel, likelihood, data, num_inducing, seed)
        try:
            model, history = recipe.train(start, data, num_iters, seed, self._report)
        except TrainingInterrupted as interrupted:
            assert interrupted.model is not None
            self.model_ = interrupted.model  # type: ignore[assignment]
            raise
        self.model_, self.history_, self.n_iter_ = recipe.settle(model, data), history, len(history)

    def _report(self, progress: Progress, history: np.ndarray) -> bool:
        self.history_, self.n_iter_ = history, len(history)
        if self.callback is None:
            return False
        self.model_ = progress.model  # type: ignore[assignment]
        return asks_to_stop(self.callback(self))

    def _predictive(self, X: ArrayLike) -> Predictive:
        check_is_fitted(self)
        return self.model_.predict_y(self.x_scaling_.apply(self._checked(X)))


def _weights(sample_weight: ArrayLike | None, X: np.ndarray) -> np.ndarray:
    weights = as_float("sample_weight", 1.0 if sample_weight is None else sample_weight)
    if weights.shape not in ((), (len(X),)):
        raise ValueError(
            f"sample_weight must have one number for each of the {len(X)} rows, but has shape "
            f"{weights.shape}."
        )
    require("sample_weight", weights, (weights >= 0) & (weights < np.inf), "finite and at least 0")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row. At least one must be positive.")
    return np.broadcast_to(weights, len(X))
