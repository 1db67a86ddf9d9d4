"""The kernel interface, and the algebra of sums, products and constants."""

import abc
import functools
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float

from dualgp._numerics.arrays import ArrayLike, as_float, as_inputs, require_count
from dualgp.kernels.columns import active_columns, as_active_dims, require_scalar
from dualgp.kernels.features import RandomFeatures, draw_signs
from dualgp.parameters import Learnable, PositiveReal, learnable


class GramMatrix(eqx.Module):
    """The covariance of a set of inputs with itself."""

    matrix: Float[Array, "N N"]

    def as_matrix(self) -> Float[Array, "N N"]:
        return self.matrix


class AbstractKernel(eqx.Module):
    """A covariance function. A subclass needs only `__call__`, on two rows.

    The methods with a leading underscore, and a subclass's `__call__`, run on the unwrapped
    kernel and see only the columns in `active_dims`.
    """

    active_dims: Any = eqx.field(static=True, default=None, kw_only=True, converter=as_active_dims)

    @abc.abstractmethod
    def __call__(self, x1: Any, x2: Any) -> Float[Array, ""]:
        """The covariance of two rows."""

    def gram(self, X: ArrayLike) -> GramMatrix:
        """The covariance of `X` with itself; `.as_matrix()` gives the array."""
        return GramMatrix(_evaluate(self, "_gram", as_inputs("X", X)))

    def cross_covariance(self, X1: ArrayLike, X2: ArrayLike) -> Float[Array, "M N"]:
        """The covariance of each row of `X1` with each row of `X2`."""
        X1, X2 = as_inputs("X1", X1), as_inputs("X2", X2)
        if X1.shape[1] != X2.shape[1]:
            raise ValueError(
                f"X1 has {X1.shape[1]} columns, but X2 has {X2.shape[1]}. Pass the same columns "
                "in both, with one row per point."
            )
        return _evaluate(self, "_cross", X1, X2)

    def diagonal(self, X: ArrayLike) -> Float[Array, " N"]:
        """The variance at each row of `X`."""
        return _evaluate(self, "_diagonal", as_inputs("X", X))

    def check_columns(self, num_columns: Any) -> None:
        """Raise unless the kernel can read inputs with this many columns. Nothing is computed."""
        num_columns = require_count("num_columns", num_columns)
        eqx.filter_eval_shape(lambda kernel: paramax.unwrap(kernel)._validate(num_columns), self)

    def sample_features(self, key: Array, num_features: Any, num_columns: Any) -> RandomFeatures:
        """A random map `φ` to `num_features` columns, with `E[φ(X) φ(X')ᵀ] = k(X, X')`."""
        num_features = require_count("num_features", num_features)
        return _sample_features(self, key, num_features, require_count("num_columns", num_columns))

    def __add__(self, other: Any) -> "AbstractKernel":
        return Sum((*Sum.parts_of(self), *Sum.parts_of(other)))

    def __radd__(self, other: Any) -> "AbstractKernel":
        starts_builtin_sum = isinstance(other, int) and other == 0
        return self if starts_builtin_sum else Constant(other) + self

    def __mul__(self, other: Any) -> "AbstractKernel":
        return Product((*Product.parts_of(self), *Product.parts_of(other)))

    def __rmul__(self, other: Any) -> "AbstractKernel":
        return Constant(other) * self

    def _select(self, X: Float[Array, "N D"]) -> Float[Array, "N active"]:
        if self.active_dims is None:
            return X
        return jnp.take(X, jnp.array(active_columns(self, X.shape[1])), axis=1, mode="clip")

    def _width(self, num_columns: int) -> int:
        return len(active_columns(self, num_columns))

    def _validate(self, num_columns: int) -> None:
        self._check(self._width(num_columns))

    def _check(self, num_columns: int) -> None:
        row = jax.ShapeDtypeStruct((num_columns,), jnp.float64)
        if shape := jax.eval_shape(lambda x: self(x, x), row).shape:
            raise ValueError(
                f"{type(self).__name__}.__call__ must return a scalar for two rows, but returned "
                f"shape {shape} for rows of {num_columns} columns. Sum or multiply over columns."
            )

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return jax.vmap(lambda x1: jax.vmap(lambda x2: self(x1, x2))(X2))(X1)

    def _gram(self, X: Float[Array, "N D"]) -> Float[Array, "N N"]:
        return self._cross(X, X)

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return jax.vmap(lambda x: self(x, x))(X)

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Any:
        raise NotImplementedError(
            f"The kernel {type(self).__name__} cannot be sampled as a function: its values alone "
            "do not give the random features that are needed. Draw joint samples at fixed inputs "
            "with q(X).sample(key), or build the kernel from those in dualgp.kernels."
        )

    def _features(self, draws: Any, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        raise NotImplementedError(f"{type(self).__name__} defines _draw but not _features.")


@eqx.filter_jit
def _evaluate(kernel: AbstractKernel, method: str, *inputs: Array) -> Float[Array, "..."]:
    kernel = paramax.unwrap(kernel)
    kernel._validate(inputs[0].shape[1])
    return getattr(kernel, method)(*map(kernel._select, inputs))


@eqx.filter_jit
def _sample_features(
    kernel: AbstractKernel, key: Array, num_features: int, num_columns: int
) -> RandomFeatures:
    kernel = paramax.unwrap(kernel)
    kernel._validate(num_columns)
    draws = kernel._draw(key, num_features, kernel._width(num_columns))
    return RandomFeatures(draws, *eqx.partition(kernel, eqx.is_array), num_columns)


class AbstractMatrixKernel(AbstractKernel):
    """A kernel written on whole matrices, from which its value on two rows follows."""

    def __call__(self, x1: ArrayLike, x2: ArrayLike) -> Float[Array, ""]:
        rows = {name: as_float(name, x) for name, x in (("x1", x1), ("x2", x2))}
        for name, row in rows.items():
            if row.ndim > 1:
                raise ValueError(
                    f"{name} must be one row, but has shape {row.shape}. For matrices, use "
                    "kernel.cross_covariance(X1, X2)."
                )
        return self.cross_covariance(*(row.reshape(1, -1) for row in rows.values())).reshape(())

    @abc.abstractmethod
    def _check(self, num_columns: int) -> None: ...

    @abc.abstractmethod
    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]: ...

    @abc.abstractmethod
    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]: ...


class Constant(AbstractMatrixKernel):
    """`k(x, x') = variance`: an unknown offset in a sum, and a scale in a product."""

    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)

    def _check(self, num_columns: int) -> None:
        require_scalar(self, "variance")

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return jnp.full((len(X1), len(X2)), self.variance)

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return jnp.full(len(X), self.variance)

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Any:
        return jnp.ones(num_features)

    def _features(self, draws: Any, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        return jnp.broadcast_to(jnp.sqrt(self.variance) * draws, (len(X), len(draws)))


def require_kernel(name: str, value: Any) -> None:
    if not isinstance(value, AbstractKernel):
        raise TypeError(f"{name} must be a kernel, such as RBF(), but got {value!r}.")


class AbstractCombination(AbstractMatrixKernel):
    """Kernels combined entry by entry."""

    kernels: Any = eqx.field(converter=tuple)

    def __check_init__(self) -> None:
        require_count("The number of kernels", len(self.kernels))
        for kernel in self.kernels:
            require_kernel("Each of kernels", kernel)

    @classmethod
    def parts_of(cls, operand: Any) -> tuple:
        """What `operand` contributes, so that `a + b + c` has three parts and no nesting."""
        if isinstance(operand, cls) and operand.active_dims is None:
            return operand.kernels
        return (operand if isinstance(operand, AbstractKernel) else Constant(operand),)

    @abc.abstractmethod
    def _combine(self, values: list[Array]) -> Array: ...

    def _over_parts(self, method: str, *inputs: Array) -> Array:
        return self._combine([getattr(k, method)(*map(k._select, inputs)) for k in self.kernels])

    def _check(self, num_columns: int) -> None:
        for kernel in self.kernels:
            kernel._validate(num_columns)

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return self._over_parts("_cross", X1, X2)

    def _gram(self, X: Float[Array, "N D"]) -> Float[Array, "N N"]:
        return self._over_parts("_gram", X)

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return self._over_parts("_diagonal", X)

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Any:
        sign_key, *keys = jax.random.split(key, 1 + len(self.kernels))
        parts = [
            kernel._draw(part_key, num_features, kernel._width(num_columns))
            for kernel, part_key in zip(self.kernels, keys, strict=True)
        ]
        # Signs make the parts uncorrelated even where their features have a non-zero mean.
        return draw_signs(sign_key, len(parts), num_features), parts

    def _features(self, draws: Any, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        parts = zip(self.kernels, *draws, strict=True)
        return self._combine([sign * k._features(own, k._select(X)) for k, sign, own in parts])


class Sum(AbstractCombination):
    """The kernel of a sum of independent functions: `a + b`."""

    def _combine(self, values: list[Array]) -> Array:
        return functools.reduce(operator.add, values)


class Product(AbstractCombination):
    """The kernel of a product of independent functions: `a * b`."""

    def _combine(self, values: list[Array]) -> Array:
        return functools.reduce(operator.mul, values)
