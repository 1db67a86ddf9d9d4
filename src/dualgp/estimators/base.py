"""What the two estimators share: checks, scaling, precision, training and pickling."""

import abc
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import as_float, require, require_count
from dualgp.estimators import recipe, starts
from dualgp.estimators.table import Scaling, merge_rows
from dualgp.kernels import AbstractKernel
from dualgp.likelihoods import AbstractLikelihood
from dualgp.training import TrainingInterrupted
from dualgp.training.monitor import asks_to_stop


def in_float64(method: Callable) -> Callable:
    @functools.wraps(method)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with jax.enable_x64(True):
            return method(*args, **kwargs)

    return scoped


def look_up(argument: str, name: Any, options: Mapping[str, Any], kind: type) -> Any:
    if not isinstance(name, str) or name not in options:
        raise ValueError(
            f"{argument} must be one of {', '.join(map(repr, options))}, or an instance of "
            f"{kind.__name__}, but got {name!r}."
        )
    return options[name]


class AbstractGP(BaseEstimator, metaclass=abc.ABCMeta):
    """A sparse GP on standardised columns. `GPRegressor` documents the arguments."""

    def __init__(
        self,
        num_inducing: Any = 128,
        *,
        kernel: Any = None,
        likelihood: Any = None,
        num_iters: Any = None,
        random_state: Any = None,
        callback: Any = None,
    ):
        self.num_inducing = num_inducing
        self.kernel = kernel
        self.likelihood = likelihood
        self.num_iters = num_iters
        self.random_state = random_state
        self.callback = callback

    @abc.abstractmethod
    def _named_likelihood(self) -> AbstractLikelihood: ...

    @abc.abstractmethod
    def _prepare_targets(self, likelihood: Any, y: np.ndarray, weights: np.ndarray) -> tuple:
        """`y` as the likelihood will see it, and a first value for the constant mean."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _start_over(self) -> None:
        """A fit that fails must not leave an old model beside a new table's columns or classes."""
        self.__dict__.pop("model_", None)

    @in_float64
    def _fit(self, X: np.ndarray, y: np.ndarray, sample_weight: Any) -> None:
        num_inducing = require_count("num_inducing", self.num_inducing)
        num_iters = None if self.num_iters is None else require_count("num_iters", self.num_iters)
        kernel, likelihood = self.kernel, self.likelihood
        if not isinstance(kernel, AbstractKernel):
            name = "rbf" if kernel is None else kernel
            kernel = look_up("kernel", name, starts.KERNELS, AbstractKernel)
        if not isinstance(likelihood, AbstractLikelihood):
            likelihood = self._named_likelihood()
        likelihood.check_targets(y)

        X, y, weights = merge_rows(X, y, _weights(sample_weight, len(X)))
        self.x_scaling_ = Scaling.of_inputs(X, weights)
        X, (y, mean) = self.x_scaling_.apply(X), self._prepare_targets(likelihood, y, weights)
        seed = int(check_random_state(self.random_state).randint(2**31))
        data = Dataset(X, y, weights=weights)
        start = starts.initial_model(kernel, likelihood, mean, data, num_inducing, seed)
        try:
            with warnings.catch_warnings(action="error", category=TrainingInterrupted):
                model, history = recipe.train(start, data, num_iters, seed, self._report)
        except TrainingInterrupted as interrupted:
            self.model_ = interrupted.model
            raise KeyboardInterrupt from None  # The model is kept, but a grid search must stop too.
        self.model_, self.history_, self.n_iter_ = recipe.settle(model, data), history, len(history)

    def _report(self, progress: Any, history: np.ndarray) -> bool:
        self.history_, self.n_iter_ = history, len(history)
        if self.callback is None:
            return False
        self.model_ = progress.model
        return asks_to_stop(self.callback(self))

    @in_float64
    def _absorb(self, X: np.ndarray, y: np.ndarray, sample_weight: Any) -> None:
        scaling = self.x_scaling_.widened(X)
        data = Dataset(scaling.apply(X), y, weights=_weights(sample_weight, len(X)))
        num_inducing = require_count("num_inducing", self.num_inducing)
        self.model_, self.x_scaling_ = starts.absorb(self.model_, data, num_inducing), scaling

    def _predictive(self, X: Any) -> Any:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=np.float64)
        return self.model_.predict_y(self.x_scaling_.apply(X))

    def __getstate__(self) -> dict:
        # JAX would unpickle its arrays as float32 in a process that has x64 off.
        return _map_modules(np.asarray, super().__getstate__())

    @in_float64
    def __setstate__(self, state: dict) -> None:
        super().__setstate__(_map_modules(jax.device_put, state))


def _map_modules(function: Callable, state: dict) -> dict:
    def convert(module: eqx.Module) -> eqx.Module:
        return jax.tree.map(lambda leaf: function(leaf) if eqx.is_array(leaf) else leaf, module)

    return {k: convert(v) if isinstance(v, eqx.Module) else v for k, v in state.items()}


def _weights(sample_weight: Any, num_rows: int) -> np.ndarray:
    weights = as_float("sample_weight", 1.0 if sample_weight is None else sample_weight)
    if weights.shape not in ((), (num_rows,)):
        raise ValueError(
            f"sample_weight must have one number for each of the {num_rows} rows, but has shape "
            f"{weights.shape}."
        )
    require("sample_weight", weights, (weights >= 0) & (weights < np.inf), "finite and at least 0")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row. At least one must be positive.")
    return np.broadcast_to(weights, num_rows)
