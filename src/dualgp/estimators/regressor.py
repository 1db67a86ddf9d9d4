"""Regression on real numbers, counts, positive values and proportions."""

from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial

import jax
import numpy as np
from jaxtyping import Float
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_random_state

from dualgp import likelihoods
from dualgp._numerics.arrays import ArrayLike, Integer, as_float, require_count
from dualgp.distributions import Marginals
from dualgp.estimators.base import AbstractGP, for_latents, scoped
from dualgp.estimators.error_bars import Student
from dualgp.estimators.methods import noise_variances
from dualgp.estimators.reading import Table, read_outputs, target_names
from dualgp.estimators.rows import Rows, one_a_row, one_a_target, weights_and_counts
from dualgp.estimators.table import Scaling
from dualgp.estimators.views import RegressorView
from dualgp.explanations.views import AbstractView
from dualgp.likelihoods import AbstractLikelihood, Predictive
from dualgp.outputs.stacking import for_every_output, num_stacked
from dualgp.parameters import SigmoidBounded, left_out
from dualgp.prediction.fitted import conditioned
from dualgp.prediction.joint import covariance_within
from dualgp.priors import Gamma

Vector = Float[np.ndarray, " N"]
type Targets = Float[np.ndarray, "N *P"]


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
            Several outputs each have their own, in its `bars`.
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
            y: `(N,)`, or `(N, P)` for outputs that inform one another, with NaN for any gaps. All
                that is predicted then has an axis of outputs after that of the rows.
            sample_weight: Whole numbers count repeats of a row. Any others are relative.
            offset: A known part of each row's mean, or of its link, such as a log exposure.
            noise_stddev: Each row's known Gaussian noise, to which a learned level is added.
        """
        self._forget()
        arguments = self._arguments(X, y, sample_weight, offset, noise_stddev)
        return self._learn(*arguments, is_stream=False)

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
        arguments = self._arguments(X, y, sample_weight, offset, noise_stddev)
        return self._learn(*arguments, is_stream=True)

    @scoped
    def predict(
        self,
        X: Table,
        return_std: bool = False,
        return_cov: bool = False,
        offset: ArrayLike | None = None,
    ) -> Targets | tuple[Targets, np.ndarray]:
        """The mean of a new observation.

        Args:
            X: `(N, D)`.
            return_std: Also return its standard deviation, noise included.
            return_cov: Or the `(N, N)` covariance of the observations, for Gaussian noise. For
                several outputs it is `(N, P, N, P)`: see also `output_covariance`.
            offset: As for `fit`. It is 0 if it is left out.
        """
        if return_std and return_cov:
            raise ValueError("Pass return_std or return_cov, but not both.")
        inputs = self._stacked(self._inputs(X))
        predictive = self._predictive(inputs, offset, wants_spread=return_std or return_cov)
        mean = self._in_units(predictive.mean)
        if not (return_std or return_cov):
            return mean
        stddev = self._stddev(predictive)
        if return_std:
            return mean, stddev
        return mean, (self._correlation(inputs) * np.outer(stddev, stddev)).reshape(2 * mean.shape)

    @scoped
    def output_covariance(self, X: Table) -> Float[np.ndarray, "N P P"]:
        """The covariance between new observations of the outputs, at each row.

        Args:
            X: `(N, D)`. Unlike `return_cov`, this takes time and memory in proportion to `N`.
        """
        inputs, count = self._stacked(self._inputs(X)), len(self._target_names)
        if count == 1:
            raise ValueError(
                "output_covariance needs a y of several columns. Pass return_std=True."
            )
        groups = inputs.reshape(-1, count, inputs.shape[1])
        total = self._mixed(
            inputs, lambda q: covariance_within((g := conditioned(q)).basis, g.posterior, groups)
        )
        stddev = self._stddev(self._predictive(inputs, None))
        return total * stddev[:, :, None] * stddev[:, None]

    @scoped
    def predict_interval(
        self, X: Table, level: ArrayLike = 0.95, offset: ArrayLike | None = None
    ) -> tuple[Targets, Targets]:
        """The lower and upper ends of an equal-tailed interval for a new observation.

        Args:
            X: `(N, D)`.
            level: The probability inside it.
            offset: As for `predict`.
        """
        return self._interval(self._inputs(X), level, offset)

    @scoped
    def log_density(self, X: Table, y: ArrayLike, offset: ArrayLike | None = None) -> Targets:
        """The log predictive density of each target, in the targets' own units.

        Args:
            X: `(N, D)`.
            y: As for `fit`. Each output is taken by itself, and a gap gives NaN.
            offset: As for `predict`.
        """
        inputs, y = self._inputs(X), np.asarray(as_float("y", self._in_order("y", y)))
        if (count := len(self._target_names)) == 1:
            y = one_a_row("y", y[:, 0] if y.shape[1:] == (1,) else y, len(inputs))
        elif y.shape != (len(inputs), count):
            raise ValueError(f"y must have shape {(len(inputs), count)}, but has shape {y.shape}.")
        predictive = self._predictive(self._stacked(inputs), offset)
        log_prob = predictive.log_prob(self.y_scaling_.apply(y).ravel())
        return np.asarray(log_prob).reshape(y.shape) - np.log(self.y_scaling_.spread)

    def score(self, X: Table, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The coefficient of determination, R². For several outputs it is their mean.

        Args:
            X: `(N, D)`.
            y: As for `fit`. Gaps are left out.
            sample_weight: Of each row.
        """
        if (outputs := read_outputs(self._in_order("y", y))) is None:
            return float(super().score(X, y, sample_weight))
        predicted, weights = self.predict(X), weights_and_counts(sample_weight, len(outputs))[0]
        if np.shape(predicted) != outputs.shape:
            raise ValueError(f"y must have shape {np.shape(predicted)}, not {outputs.shape}.")
        scores = [
            r2_score(own[is_seen], guess[is_seen], sample_weight=weights[is_seen])
            for own, guess in zip(outputs.T, np.transpose(predicted), strict=True)
            if (is_seen := ~np.isnan(own)).any()
        ]
        return float(np.mean(scores))

    @scoped
    def sample_y(
        self,
        X: Table,
        n_samples: Integer = 1,
        random_state: Integer | np.random.RandomState | None = 0,
        offset: ArrayLike | None = None,
    ) -> Float[np.ndarray, "N *P n_samples"]:
        """Joint draws of new observations, noise included.

        Args:
            X: `(N, D)`.
            n_samples: How many.
            random_state: Fixes them.
            offset: As for `predict`.
        """
        inputs, count = self._stacked(self._inputs(X)), require_count("n_samples", n_samples)
        rng, likelihood = check_random_state(random_state), self.model_.likelihood
        if likelihood.is_gaussian:
            predictive = self._student(inputs, self._offset(offset, inputs), wants_spread=True)
            # Rows with next to no noise can be singular to within rounding.
            values, axes = np.linalg.eigh(self._correlation(inputs))
            normal = rng.normal(size=(count, len(inputs))) * np.sqrt(values.clip(0)) @ axes.T
            return np.moveaxis(self._in_units(predictive.at_normal(normal)), 0, -1)
        keys = jax.random.split(jax.random.key(rng.randint(2**31), impl="threefry2x32"))
        f = np.asarray(self.model_(inputs).sample(keys[0], count)).reshape(count, len(inputs), -1)
        f = f + for_latents(self._offset(offset, inputs), likelihood)
        f = jax.device_put(f.reshape(-1, likelihood.num_latents))
        draws = likelihood(Marginals(f, 0 * f)).sample(keys[1])
        return self.y_scaling_.undo(draws).reshape(count, -1).T

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _arguments(self, X: Table, y: ArrayLike, *others: ArrayLike | None) -> tuple:
        table, y = self._read_with(X, y, read_outputs(y))
        y = y if y.ndim == 2 else one_a_row("y", y, len(y))
        weights, *given = [*others, None, None, None][:3]
        offset, noise = (
            None
            if value is None
            else one_a_target(name, self._in_order(name, value), y, least=least)
            for name, value, least in zip(
                ("offset", "noise_stddev"), given, (-np.inf, 0.0), strict=True
            )
        )
        return table, y, weights, offset, noise

    def _view(self, data: object) -> AbstractView:
        return RegressorView(self, data)

    def _in_order(self, name: str, table: ArrayLike) -> ArrayLike:
        """`table`, unless it names the outputs in another order."""
        known = getattr(self, "_target_names", ())
        if len(known) > 1 and set(target_names(table, len(known))) == set(known):
            self._require_outputs(name, table, len(known))
        return table

    def _stacked(self, inputs: np.ndarray) -> np.ndarray:
        count = len(self._target_names)
        return inputs if count == 1 else np.asarray(for_every_output(inputs, count))

    def _shaped(self, values: ArrayLike) -> np.ndarray:
        """With an axis of outputs, if the last one is of stacked rows."""
        values, count = np.asarray(values), len(self._target_names)
        return values if count == 1 else values.reshape(*values.shape[:-1], -1, count)

    def _in_units(self, values: ArrayLike) -> np.ndarray:
        return self.y_scaling_.undo(self._shaped(values))

    def _stddev(self, predictive: Predictive | Student) -> Targets:
        return self.y_scaling_.spread * np.sqrt(self._shaped(predictive.variance))

    def _interval(
        self, inputs: np.ndarray, level: ArrayLike, offset: ArrayLike | None
    ) -> tuple[Targets, Targets]:
        lower, upper = self._predictive(self._stacked(inputs), offset).interval(level)
        return self._in_units(lower), self._in_units(upper)

    def _offset(self, offset: ArrayLike | None, inputs: np.ndarray) -> Vector:
        given = 0.0 if offset is None else self._in_order("offset", offset)
        given = one_a_target("offset", given, self._shaped(inputs[:, 0]))
        return np.ravel(given / self.y_scaling_.spread)

    def _predictive(
        self, inputs: np.ndarray, offset: ArrayLike | None, wants_spread: bool = True
    ) -> Predictive | Student:
        likelihood, shift = self.model_.likelihood, self._offset(offset, inputs)
        if likelihood.is_gaussian:
            return self._student(inputs, shift, wants_spread)
        return self.model_.predict_y(inputs, offset=for_latents(shift, likelihood))

    def _student(self, inputs: np.ndarray, offset: Vector, wants_spread: bool) -> Student:
        models = self.draws_ or (self.model_,)
        means, variances = np.stack([jax.device_get(q.marginals(inputs)) for q in models], axis=1)
        noise = np.mean([noise_variances(q, inputs) for q in models], axis=0)
        normal = Student(means.mean(0) + offset, variances.mean(0) + means.var(0) + noise)
        return (
            self.error_bars_.corrected(normal, self.model_.prior, inputs)
            if wants_spread
            else normal
        )

    def _correlation(self, inputs: np.ndarray) -> Float[np.ndarray, "N N"]:
        if not self.model_.likelihood.is_gaussian:
            raise ValueError("return_cov needs Gaussian noise. For joint draws, call sample_y.")
        return self._mixed(inputs, lambda q: q(inputs).covariance()[None])[0]

    def _mixed(self, inputs: np.ndarray, covariance: Callable) -> Float[np.ndarray, "B G G"]:
        """The correlation of observations, from each model's `covariance` in blocks of rows."""
        models = self.draws_ or (self.model_,)
        total = sum(np.asarray(covariance(q)) for q in models) / len(models)
        shape = len(models), *np.shape(total)[:2]
        noise = np.reshape([noise_variances(q, inputs) for q in models], shape).mean(0)
        total = total + noise[:, None] * np.eye(shape[-1])
        if self.draws_:
            means = np.reshape([q.marginals(inputs)[0] for q in models], shape)
            means = np.moveaxis(means - means.mean(0), 0, -1)
            total += means @ means.mT / len(models)
        stddev = np.sqrt(np.diagonal(total, axis1=1, axis2=2))
        return total / (stddev[:, :, None] * stddev[:, None])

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
            owns = [rows.X[:, -1] == output for output in range(num_stacked(likelihood))]
            each = [
                measure(y[own], rows.weights[own], if_constant=abs(y[own][0]) or 1.0)
                for own in owns or [np.ones(len(y), bool)]
            ]
            self.y_scaling_ = Scaling(*np.transpose(list(map(astuple, each)))) if owns else each[0]
        is_count = isinstance(likelihood, likelihoods.Poisson | likelihoods.NegativeBinomial)
        self._weight_unit = rows.weight_unit(is_continuous=not is_count)

    def _scaling_of(self, X: np.ndarray) -> Scaling:
        return self.y_scaling_.at(X[:, -1]) if len(self._target_names) > 1 else self.y_scaling_

    def _scaled(self, rows: Rows) -> Rows:
        scaling = self._scaling_of(rows.X)
        offset, noise = (
            None if part is None else part / scaling.spread
            for part in (rows.offset, rows.noise_stddev)
        )
        y, weights = scaling.apply(rows.y), rows.weights / self._weight_unit
        return replace(rows, y=y, weights=weights, offset=offset, noise_stddev=noise)
