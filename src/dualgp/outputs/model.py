"""The fitted model of correlated outputs, which stacks and unstacks rows for its user."""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._data.tables import in_order
from dualgp._numerics.arrays import (
    AnyArray,
    ArrayLike,
    Integer,
    Key,
    as_float,
    check_inputs,
    is_traced,
    numpy_for,
    spread_over,
)
from dualgp._numerics.frames import Names, require_names
from dualgp._numerics.modules import Module
from dualgp.distributions import Marginals
from dualgp.gps import JointModel
from dualgp.kernels.base import summands
from dualgp.likelihoods import Gaussian, Predictive
from dualgp.outputs.stacking import for_every_output, spread_out
from dualgp.prediction import (
    AbstractFittedModel,
    ConditionedPosterior,
    FunctionSamples,
    LatentGaussian,
)
from dualgp.prediction.fitted import conditioned
from dualgp.prediction.joint import covariance_within
from dualgp.prediction.samples import DEFAULT_NUM_FEATURES


class Stacking(Module):
    """How a table of several outputs maps to stacked rows, in which each output is standardised."""

    centre: tuple[float, ...] = eqx.field(static=True)
    spread: tuple[float, ...] = eqx.field(static=True)
    num_columns: int = eqx.field(static=True)
    input_names: Names = eqx.field(static=True)

    def inputs(self, X: ArrayLike) -> AnyArray:
        X = check_inputs("X", in_order("X", X, self.input_names), self.num_columns)
        return for_every_output(X, len(self.spread))

    def unstacked(self, values: AnyArray, power: int = 1, *, is_level: bool = False) -> Array:
        """From a last axis of stacked rows, in the outputs' units to this `power`."""
        # On the host where possible: eager arithmetic would compile for each number of rows.
        values, count = numpy_for(values).asarray(values), len(self.spread)
        values = values.reshape(*values.shape[:-1], values.shape[-1] // count, count)
        centre = is_level * np.broadcast_to(self.centre, values.shape)
        return jax.device_put(values * np.broadcast_to(self.spread, values.shape) ** power + centre)

    def check(self, data: Dataset, name: str) -> None:
        if not isinstance(data, Dataset):
            raise TypeError(f"{name} must be a dualgp.Dataset, but got {type(data).__name__}.")
        require_names(f"{name}.X", data.input_names, self.input_names)
        found, expected = (data.X.shape[1], data.y.shape[1]), (self.num_columns, len(self.spread))
        if found != expected:
            raise ValueError(
                f"{name} has {found} inputs and outputs, but the model has {expected}."
            )
        if data.offset is not None and data.offset.shape != data.y.shape:
            raise ValueError(f"{name}.offset must have a column for each output.")

    def dataset(self, data: Dataset, name: str = "data") -> Dataset:
        """A row for each value of `data.y` that is not missing."""
        self.check(data, name)
        if is_traced(data) or data.is_batch:
            raise ValueError(f"{name} is stacked on the host: pass all of its rows, outside jit.")
        data = data.on_host()
        rows, outputs = np.nonzero(~np.isnan(np.asarray(data.y)))

        def scaled(table: AnyArray | None) -> np.ndarray | None:
            if table is None:
                return None
            return (np.broadcast_to(table, data.y.shape) / np.array(self.spread))[rows, outputs]

        values = scaled(data.y - np.array(self.centre))
        assert values is not None
        return Dataset(
            np.column_stack([data.X[rows], outputs]),
            spread_out(values, outputs, len(self.spread)),
            weights=None if data.weights is None else data.weights[rows],
            offset=scaled(data.offset),
            noise_stddev=scaled(data.noise_stddev),
        )

    def log_unit(self, stacked: Dataset) -> float:
        """What standardising has added to the log density of some `stacked` rows."""
        logs = ~np.isnan(np.asarray(stacked.y)) @ np.log(self.spread)
        return float(logs.sum() if stacked.weights is None else logs @ np.asarray(stacked.weights))


@final
class OutputsGaussian(Module):
    """`q(X)` for correlated outputs: their joint Gaussian, over all of the rows.

    Attributes:
        stacked: That of the stacked rows.
        stacking: How those map to the outputs.
    """

    stacked: LatentGaussian
    stacking: Stacking

    @property
    def mean(self) -> Float[Array, "N P"]:
        """Of each output's latent function."""
        return self.stacking.unstacked(self.stacked.mean, is_level=True)

    @property
    def variance(self) -> Float[Array, "N P"]:
        """Of each output's latent function."""
        return self.stacking.unstacked(self.stacked.variance, 2)

    def stddev(self) -> Float[Array, "N P"]:
        """The square root of `variance`."""
        return jnp.sqrt(self.variance)

    def covariance(self) -> Float[Array, "N P N P"]:
        """`[i, p, j, r]` is that of output `p` at row `i` with output `r` at row `j`."""
        half = self.stacking.unstacked(self.stacked.covariance())
        return self.stacking.unstacked(jnp.moveaxis(half, 0, -1))

    def sample(
        self, key: Key, sample_shape: Integer | Sequence[Integer] = ()
    ) -> Float[Array, "*_ N P"]:
        """Joint draws.

        Args:
            key: A JAX random key.
            sample_shape: The number of draws, or their shape.
        """
        return self.stacking.unstacked(self.stacked.sample(key, sample_shape), is_level=True)

    def log_prob(self, values: ArrayLike) -> Float[Array, ""]:
        """The joint log density.

        Args:
            values: `(N, P)`: one value of every latent function at every row.
        """
        centre, spread = np.array([self.stacking.centre, self.stacking.spread])[:, None]
        values = check_inputs("values", values, spread.size)
        log_prob = self.stacked.log_prob(((values - centre) / spread).ravel())
        return log_prob - len(values) * np.log(spread).sum()


@final
class OutputsSamples(Module):
    """`q.sample_functions` for correlated outputs: fixed functions, to evaluate at any inputs.

    Attributes:
        stacked: Those of the stacked rows.
        stacking: How those map to the outputs.
    """

    stacked: FunctionSamples
    stacking: Stacking

    def __call__(self, X: ArrayLike) -> Float[Array, "S N P"]:
        """Every function at every row.

        Args:
            X: `(N, D)` inputs, or `(N,)` for one column. A frame is matched by name.
        """
        return self.stacking.unstacked(self.stacked(self.stacking.inputs(X)), is_level=True)


@final
class CorrelatedOutputs(Module):
    """What `fit_outputs` returns. It predicts as any model does, with a last axis of outputs.

    Attributes:
        stacked: An exact, neighbour or inducing model of one function. Its last input numbers the
            output, and its targets are standardised.
        stacking: How those rows map to the outputs.
    """

    stacked: AbstractFittedModel | ConditionedPosterior
    stacking: Stacking

    def condition(self) -> "CorrelatedOutputs":
        """Factorise once, for predicting many times."""
        return self._replace(stacked=self._given()._replace(is_reused=True))

    def marginals(self, X: ArrayLike) -> tuple[Float[Array, "N P"], Float[Array, "N P"]]:
        """The latent mean and variance of each output.

        Args:
            X: `(N, D)` inputs, or `(N,)` for one column. A frame is matched by name.
        """
        return self._moments(self.stacked.marginals(self.stacking.inputs(X)), is_level=True)

    def output_covariance(self, X: ArrayLike) -> Float[Array, "N P P"]:
        """The latent covariance between the outputs at each row. Any number of rows will do.

        Args:
            X: As for `marginals`.
        """
        given, spread = self._given(), np.array(self.stacking.spread)
        groups = self.stacking.inputs(X).reshape(-1, len(spread), self.num_columns + 1)
        found = covariance_within(given.basis, given.posterior, groups)
        return jax.device_put(as_float("covariance", found) * np.outer(spread, spread)[None])

    def __call__(self, X: ArrayLike) -> OutputsGaussian:
        """The joint Gaussian over every output at every row.

        Args:
            X: As for `marginals`.
        """
        return OutputsGaussian(self._given()(self.stacking.inputs(X)), self.stacking)

    def predict_y(self, X: ArrayLike, *, offset: ArrayLike | None = None) -> Predictive:
        """The distribution of a new observation of each output, taken by itself.

        Args:
            X: As for `marginals`.
            offset: Added to the latent functions: one number, or `(N, P)`.
        """
        mean, variance = self.marginals(X)
        if offset is not None:
            if np.shape(offset := as_float("offset", offset)) not in ((), mean.shape):
                raise ValueError(f"offset must have shape {mean.shape}, not {np.shape(offset)}.")
            mean = jax.device_put(check_inputs("offset", as_float("mean", mean) + offset))
        return self.likelihood(Marginals(mean, variance))

    def components(self, X: ArrayLike) -> tuple[tuple[Array, Array], ...]:
        """For each summand of the kernel, in order: its `(mean, variance)`, each `(N, P)`.

        Args:
            X: As for `marginals`.
        """
        return tuple(map(self._moments, self.stacked.components(self.stacking.inputs(X))))

    def gradients(self, X: ArrayLike) -> tuple[Float[Array, "N D P"], Float[Array, "N D P"]]:
        """The mean and variance of each output's slope along each column.

        Args:
            X: As for `marginals`.
        """
        slopes = self.stacked.gradients(self.stacking.inputs(X))
        mean, variance = self._moments([part[:, :-1].T for part in slopes])
        return mean.swapaxes(0, 1), variance.swapaxes(0, 1)

    def sample_functions(
        self, key: Key, num_samples: Integer, *, num_features: Integer = DEFAULT_NUM_FEATURES
    ) -> OutputsSamples:
        """Joint draws of the latent functions, as one callable from `X` to `(num_samples, N, P)`.

        Args:
            key: A JAX random key.
            num_samples: The number of functions.
            num_features: As for any other model.
        """
        samples = self.stacked.sample_functions(key, num_samples, num_features=num_features)
        return OutputsSamples(samples, self.stacking)

    def check_data(self, data: Dataset, name: str = "data") -> None:
        """Raise unless this model can read `data`.

        Args:
            data: A `Dataset`, with a column of `y` for each output.
            name: What errors call it.
        """
        self.stacking.check(data, name)

    @property
    def model(self) -> JointModel:
        """`prior * likelihood`, of the stacked rows."""
        stacked = self.stacked
        return (
            stacked.model
            if isinstance(stacked, AbstractFittedModel)
            else stacked.basis.sparse.model
        )

    @property
    def likelihood(self) -> Gaussian:
        """The noise of each output, in its own units."""
        noise: PyTree = paramax.unwrap(self.model.likelihood)
        spread = np.array(self.stacking.spread)
        return Gaussian(as_float("obs_stddev", noise.obs_stddev) * spread, len(spread))

    @property
    def means(self) -> Float[Array, " P"]:
        """The prior mean of each output."""
        levels: PyTree = paramax.unwrap(self.model.prior.mean_function)
        return self.stacking.unstacked(levels.constants, is_level=True)[0]

    @property
    def covariances(self) -> tuple[Float[Array, "P P"], ...]:
        """For each summand of the kernel, the prior covariance of the outputs at a typical row."""
        sparse, spread = self._given().basis.sparse, np.array(self.stacking.spread)
        rows, parts = sparse.Z[spread_over(len(sparse.Z), 64), :-1], sparse.prior.kernels[0]
        each: PyTree = summands(parts)
        units = np.outer(spread, spread)
        return tuple(k._between_outputs() * k.base.diagonal(rows).mean() * units for k in each)

    @property
    def num_columns(self) -> int:
        """The number of input columns, `D`."""
        return self.stacking.num_columns

    @property
    def input_names(self) -> Names:
        """The names of the input columns, if it was given a frame, or `None`."""
        return self.stacking.input_names

    def _fitted(self) -> AbstractFittedModel:
        if not isinstance(self.stacked, AbstractFittedModel):
            raise TypeError(
                "This is a snapshot from condition(). Pass the model that it came from."
            )
        return self.stacked

    def _given(self) -> ConditionedPosterior:
        stacked = self.stacked
        return conditioned(stacked) if isinstance(stacked, AbstractFittedModel) else stacked

    def _moments(self, pair: Sequence[AnyArray], is_level: bool = False) -> tuple[Array, Array]:
        unstacked = self.stacking.unstacked
        return unstacked(pair[0], is_level=is_level), unstacked(pair[1], 2)
