"""Kernels that depend on where their inputs are, and not only on how far apart."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._numerics.arrays import require_count
from dualgp.kernels.base import AbstractMatrixKernel, require_kernel
from dualgp.kernels.columns import require_per_column, require_scalar
from dualgp.kernels.features import draw_signs
from dualgp.parameters import Learnable, PositiveReal, learnable


class Linear(AbstractMatrixKernel):
    """`Σ_d variance_d x_d x'_d`: linear functions through the origin."""

    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)

    def _check(self, num_columns: int) -> None:
        require_per_column(self, "variance", num_columns)

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return (X1 * self.variance) @ X2.T

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return jnp.sum(self.variance * X**2, axis=1)

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Any:
        return draw_signs(key, num_columns, num_features)

    def _features(self, draws: Any, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        return (X * jnp.sqrt(self.variance)) @ draws


class Polynomial(AbstractMatrixKernel):
    """`(shift + Σ_d variance_d x_d x'_d)^degree`."""

    degree: Any = eqx.field(
        static=True, default=2, converter=functools.partial(require_count, "degree")
    )
    shift: Learnable = learnable(PositiveReal, "shift", default=1.0)
    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)

    def _check(self, num_columns: int) -> None:
        require_per_column(self, "variance", num_columns)
        require_scalar(self, "shift")

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return (self.shift + (X1 * self.variance) @ X2.T) ** self.degree

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return (self.shift + jnp.sum(self.variance * X**2, axis=1)) ** self.degree

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Any:
        return draw_signs(key, self.degree, num_columns, num_features)

    def _features(self, draws: Any, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        # A product of independent random projections (Kar and Karnick 2012).
        return jnp.prod(jnp.sqrt(self.shift) + (X * jnp.sqrt(self.variance)) @ draws, axis=0)


class Deep(AbstractMatrixKernel):
    """`base(network(x), network(x'))`, for a module that maps one row to features.

    The network trains with the other hyperparameters (Wilson et al. 2016).
    """

    base: Any
    network: Any

    def __check_init__(self) -> None:
        require_kernel("base", self.base)
        if not callable(self.network):
            raise TypeError(
                f"network must map one row to features, as eqx.nn.MLP does, but got "
                f"{self.network!r}."
            )

    def _outputs(self, X: Float[Array, "N D"]) -> Float[Array, "N E"]:
        return jax.vmap(lambda x: jnp.ravel(self.network(x)))(X).astype(jnp.float64)

    def _num_outputs(self, num_columns: int) -> int:
        row = jax.ShapeDtypeStruct((1, num_columns), jnp.float64)
        try:
            return jax.eval_shape(lambda X: self._outputs(X), row).shape[1]
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"network of Deep cannot read a row of {num_columns} columns: {error} "
                f"Give it an input size of {num_columns}."
            ) from error

    def _embed(self, X: Float[Array, "N D"]) -> Float[Array, "N E"]:
        return self.base._select(self._outputs(X))

    def _check(self, num_columns: int) -> None:
        self.base._validate(self._num_outputs(num_columns))

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return self.base._cross(self._embed(X1), self._embed(X2))

    def _gram(self, X: Float[Array, "N D"]) -> Float[Array, "N N"]:
        return self.base._gram(self._embed(X))

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return self.base._diagonal(self._embed(X))

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Any:
        return self.base._draw(key, num_features, self.base._width(self._num_outputs(num_columns)))

    def _features(self, draws: Any, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        return self.base._features(draws, self._embed(X))
