"""Regression on real numbers, counts, positive values and proportions."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jaxtyping import Float
from sklearn.base import RegressorMixin
from sklearn.utils import check_random_state

from dualgp import likelihoods
from dualgp._initialise.slots import unwrapped
from dualgp._numerics.arrays import ArrayLike, Integer, as_float, require_count
from dualgp.distributions import Marginals
from dualgp.estimators.base import AbstractGP, for_latents, scoped
from dualgp.estimators.error_bars import Student
from dualgp.estimators.reading import Table
from dualgp.estimators.rows import Rows, one_a_row
from dualgp.estimators.table import Scaling
from dualgp.likelihoods import AbstractLikelihood, Predictive
from dualgp.parameters import SigmoidBounded, left_out
from dualgp.priors import Gamma

type Vector = Float[np.ndarray, " N"]


class GPRegressor(RegressorMixin, AbstractGP):
    """A Gaussian process for regression, which reads a raw table and trains itself.

    Args:
        num_inducing: The most inducing inputs: by default 64 beside neighbours, and 128 alone.
        method: `"auto"`, `"exact"`, `"neighbours"`, or `"inducing"`, whose model holds no rows.
        kernel: `"rbf"`, `"matern12"`, `"matern32"`, `"matern52"` or `"rational_quadratic"`, each
            with a lengthscale per column; or a kernel to start from, which sees the standardised
            columns of numbers and times. By default the smoothness is learned.
        likelihood: `"gaussian"` (the default), `"student_t"` or `"heteroscedastic"`, which see
            standardised targets; `"poisson"`, `"negative_binomial"`, `"gamma"` or `"beta"`, which
            see them as they are; or a likelihood to start from.
        periods: Cycles, by column: `{"t": 7}` or `{0: [24, 168]}`. A time's are in days.
        num_iters: Training iterations. By default it stops when the loss levels off.
        random_state: Fixes the first inducing inputs and the order of batches.
        callback: Called with the partly fitted estimator now and then. `True` stops training.

    Attributes:
        method_: `"exact"`, `"neighbours"` or `"inducing"`.
        scores_: The left-out log density a row of each method, where two were compared.
        error_bars_: Its `kind` says how they are corrected, and its `gain` how much that helped.
        model_: The fitted model, on the encoded inputs and the scaled targets.
        draws_: On a tiny table, the models over which predictions are averaged.
        encoding_: Its `columns` say how each was read, and its `names` are the model's inputs.
        x_scaling_: The `centre` and `spread` of the columns of numbers and times.
        y_scaling_: The same for the targets.
        history_: The loss at each iteration.
        n_iter_: The number of iterations that were run.

    Example:
        >>> import numpy as np
        >>> from dualgp.estimators import GPRegressor
        >>> X = np.linspace(0, 6, 30)[:, None]
        >>> regressor = GPRegressor(random_state=0).fit(X, 100 + np.sin(X[:, 0]))
        >>> regressor.predict([[np.pi / 2]]).round(1), regressor.method_
        (array([101.]), 'exact')
    """

    def fit(
        self,
        X: Table,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        noise_stddev: ArrayLike | None = None,
    ) -> "GPRegressor":
        """Train from scratch.

        Args:
            X: `(N, D)`: a frame, an array or a sparse matrix, in any units, and with any gaps.
            y: `(N,)`.
            sample_weight: Whole numbers count repeats of a row. Any others are relative.
            offset: A known part of each row's mean, or of its link, such as a log exposure.
            noise_stddev: Each row's known Gaussian noise, to which a learned level is added.
        """
        self._forget()
        return self._fit(X, y, sample_weight, offset, noise_stddev, is_stream=False)

    def partial_fit(
        self,
        X: Table,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        noise_stddev: ArrayLike | None = None,
    ) -> "GPRegressor":
        """Absorb more rows. The first call sets the scaling and the hyperparameters.

        Args:
            X: As for `fit`.
            y: As for `fit`.
            sample_weight: As for `fit`, on the scale of the first call's.
            offset: As for `fit`.
            noise_stddev: As for `fit`.
        """
        return self._fit(X, y, sample_weight, offset, noise_stddev, is_stream=True)

    @scoped
    def predict(
        self,
        X: Table,
        return_std: bool = False,
        return_cov: bool = False,
        offset: ArrayLike | None = None,
    ) -> Vector | tuple[Vector, np.ndarray]:
        """The mean of a new observation.

        Args:
            X: `(N, D)`.
            return_std: Also return its standard deviation, noise included.
            return_cov: Or the `(N, N)` covariance of the observations, for Gaussian noise.
            offset: As for `fit`. It is 0 if it is left out.
        """
        if return_std and return_cov:
            raise ValueError("Pass return_std or return_cov, but not both.")
        inputs = self._inputs(X)
        predictive = self._predictive(inputs, offset, wants_spread=return_std or return_cov)
        mean = self.y_scaling_.undo(predictive.mean)
        if not (return_std or return_cov):
            return mean
        stddev = self.y_scaling_.spread * np.sqrt(np.asarray(predictive.variance))
        return mean, self._correlation(inputs) * np.outer(stddev, stddev) if return_cov else stddev

    @scoped
    def predict_interval(
        self, X: Table, level: ArrayLike = 0.95, offset: ArrayLike | None = None
    ) -> tuple[Vector, Vector]:
        """The lower and upper ends of an equal-tailed interval for a new observation.

        Args:
            X: `(N, D)`.
            level: The probability inside it.
            offset: As for `predict`.
        """
        lower, upper = self._predictive(self._inputs(X), offset).interval(level)
        return self.y_scaling_.undo(lower), self.y_scaling_.undo(upper)

    @scoped
    def log_density(self, X: Table, y: ArrayLike, offset: ArrayLike | None = None) -> Vector:
        """The log predictive density of each target, in the targets' own units.

        Args:
            X: `(N, D)`.
            y: `(N,)`.
            offset: As for `predict`.
        """
        inputs, y = self._inputs(X), as_float("y", y)
        y = one_a_row("y", y[:, 0] if y.shape[1:] == (1,) else y, len(inputs))
        log_prob = self._predictive(inputs, offset).log_prob(self.y_scaling_.apply(y))
        return np.asarray(log_prob) - np.log(self.y_scaling_.spread)

    @scoped
    def sample_y(
        self,
        X: Table,
        n_samples: Integer = 1,
        random_state: Integer | np.random.RandomState | None = 0,
        offset: ArrayLike | None = None,
    ) -> Float[np.ndarray, "N n_samples"]:
        """Joint draws of new observations, noise included.

        Args:
            X: `(N, D)`.
            n_samples: How many.
            random_state: Fixes them.
            offset: As for `predict`.
        """
        inputs, count = self._inputs(X), require_count("n_samples", n_samples)
        rng, likelihood = check_random_state(random_state), self.model_.likelihood
        if likelihood.is_gaussian:
            predictive = self._student(inputs, self._offset(offset, inputs), wants_spread=True)
            # Rows with next to no noise can be singular to within rounding.
            values, axes = np.linalg.eigh(self._correlation(inputs))
            normal = rng.normal(size=(count, len(inputs))) * np.sqrt(values.clip(0)) @ axes.T
            return self.y_scaling_.undo(predictive.at_normal(normal)).T
        keys = jax.random.split(jax.random.key(rng.randint(2**31), impl="threefry2x32"))
        f = np.asarray(self.model_(inputs).sample(keys[0], count)).reshape(count, len(inputs), -1)
        f = f + for_latents(self._offset(offset, inputs), likelihood)
        f = jax.device_put(f.reshape(-1, likelihood.num_latents))
        draws = likelihood(Marginals(f, 0 * f)).sample(keys[1])
        return self.y_scaling_.undo(draws).reshape(count, -1).T

    def _fit(
        self,
        X: Table,
        y: ArrayLike,
        weights: ArrayLike | None,
        *given: ArrayLike | None,
        is_stream: bool,
    ) -> "GPRegressor":
        table, y = self._read_with(X, y)
        offset, noise = (
            None if value is None else one_a_row(name, value, len(y), least=least)
            for name, value, least in zip(
                ("offset", "noise_stddev"), given, (-np.inf, 0.0), strict=True
            )
        )
        y = one_a_row("y", y, len(y))
        return self._learn(table, y, weights, offset, noise, is_stream=is_stream)

    def _offset(self, offset: ArrayLike | None, inputs: np.ndarray) -> Vector:
        given = one_a_row("offset", 0.0 if offset is None else offset, len(inputs))
        return given / self.y_scaling_.spread

    def _predictive(
        self, inputs: np.ndarray, offset: ArrayLike | None, wants_spread: bool = True
    ) -> Predictive | Student:
        likelihood, shift = self.model_.likelihood, self._offset(offset, inputs)
        if likelihood.is_gaussian:
            return self._student(inputs, shift, wants_spread)
        return self.model_.predict_y(inputs, offset=for_latents(shift, likelihood))

    def _student(self, inputs: np.ndarray, offset: Vector, wants_spread: bool) -> Student:
        models, bars = self.draws_ or (self.model_,), self.error_bars_
        means, variances = np.array([jax.device_get(q.marginals(inputs)) for q in models]).swapaxes(
            0, 1
        )
        variance = variances.mean(0) + means.var(0) + self._noise_variance()
        if wants_spread:
            variance = bars.corrected(variance, self.model_.prior, inputs)
        return Student(means.mean(0) + offset, variance, bars.degrees)

    def _noise_variance(self) -> float:
        models = self.draws_ or (self.model_,)
        return float(np.mean([np.square(unwrapped(q.likelihood).obs_stddev) for q in models]))

    def _correlation(self, inputs: np.ndarray) -> Float[np.ndarray, "N N"]:
        if not self.model_.likelihood.is_gaussian:
            raise ValueError("return_cov needs Gaussian noise. For joint draws, call sample_y.")
        latents = [q(inputs) for q in self.draws_ or (self.model_,)]
        means = np.array([latent.mean for latent in latents])
        means -= means.mean(0)
        total = sum(np.asarray(latent.covariance()) for latent in latents) + means.T @ means
        total = total / len(latents) + self._noise_variance() * np.eye(len(inputs))
        return total / np.sqrt(np.outer(total.diagonal(), total.diagonal()))

    def _likelihoods(self) -> tuple[str, dict]:
        # Unbounded, it would vanish on a constant target. A few rows can often be interpolated, so
        # the prior asks for a little evidence for each factor of e by which it falls.
        bounded = partial(SigmoidBounded, low=1e-6, high=10.0, prior=Gamma(1.2, 1.0))
        noise = left_out(bounded, 0.5, "noise")
        return "gaussian", {
            "gaussian": lambda: likelihoods.Gaussian(noise),
            "student_t": lambda: likelihoods.StudentT(SigmoidBounded(4.0, 2.0, 100.0), noise),
            "heteroscedastic": lambda: likelihoods.HeteroscedasticGaussian(noise),
            "poisson": likelihoods.Poisson,
            "negative_binomial": likelihoods.NegativeBinomial,
            "gamma": likelihoods.Gamma,
            "beta": likelihoods.Beta,
        }

    def _measure(self, likelihood: AbstractLikelihood, rows: Rows) -> None:
        if rows.noise_stddev is not None and not likelihood.is_gaussian:
            raise ValueError("noise_stddev is Gaussian noise, so it needs likelihood='gaussian'.")
        self.y_scaling_ = Scaling()
        if likelihood.noise_field is not None:
            # Only noise with heavy tails can leave wild targets out of their scale.
            measure = Scaling.of if likelihood.log_concave else Scaling.of_bulk
            y = rows.y if rows.offset is None else rows.y - rows.offset
            self.y_scaling_ = measure(y, rows.weights, if_constant=abs(y[0]) or 1.0)
        is_count = isinstance(likelihood, likelihoods.Poisson | likelihoods.NegativeBinomial)
        self._weight_unit = rows.weight_unit(is_continuous=not is_count)

    def _scaled(self, rows: Rows) -> Rows:
        offset, noise = (
            None if part is None else part / self.y_scaling_.spread
            for part in (rows.offset, rows.noise_stddev)
        )
        y, weights = self.y_scaling_.apply(rows.y), rows.weights / self._weight_unit
        return replace(rows, y=y, weights=weights, offset=offset, noise_stddev=noise)
