"""The kernel interface, and the algebra of sums, products and constants."""

import abc
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float

from dualgp._numerics.arrays import (
    AnyArray,
    ArrayLike,
    Integer,
    Key,
    as_float,
    as_inputs,
    require_count,
)
from dualgp._numerics.modules import Module
from dualgp.clues import AbstractPart, Clues, Values, inside, joined
from dualgp.kernels.columns import Role, active_columns, as_active_dims
from dualgp.kernels.features import Draws, RandomFeatures, draw_signs
from dualgp.kernels.guesses import guesses, held
from dualgp.parameters import Learnable, ParameterLike, PositiveReal, freeze_inside, learnable

#: What a kernel can be added to or multiplied by. A number stands for a `Constant`.
type Operand = "AbstractKernel | ParameterLike"


@final
class GramMatrix(Module):
    """The covariance of a set of inputs with itself.

    Args:
        matrix: The dense covariance.
    """

    matrix: Float[Array, "N N"]

    def as_matrix(self) -> Float[Array, "N N"]:
        """The covariance as a dense array."""
        return self.matrix


class AbstractKernel(AbstractPart):
    """A covariance function. A subclass needs only `__call__`, on two rows.

    However it is reached, a subclass's `__call__` runs on the unwrapped kernel, and sees only the
    columns in `active_dims`. So do the methods with a leading underscore. The other public methods
    are final, because a sum or a product reads its parts without them.

    Args:
        active_dims: The columns to read, as a list of positions or a slice. All by default.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> class Brownian(gp.kernels.AbstractKernel):
        ...     def __call__(self, x1, x2):
        ...         return jax.numpy.minimum(x1, x2).prod()
        >>> print(Brownian(active_dims=[1])([9.0, 2.0], [9.0, 3.0]))
        2.0
    """

    active_dims: ArrayLike | slice | None = eqx.field(
        static=True, default=None, kw_only=True, converter=as_active_dims
    )

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        call = inspect.getattr_static(cls, "__call__")
        if not {"__isabstractmethod__", "__final__", "_public"} & set(dir(call)):
            cls.__call__ = _made_public(call)  # type: ignore[method-assign]

    @abc.abstractmethod
    def __call__(self, x1: ArrayLike, x2: ArrayLike) -> Float[Array, ""]:
        """The covariance of two rows.

        Args:
            x1: One row.
            x2: Another row.
        """

    @final
    def gram(self, X: ArrayLike) -> GramMatrix:
        """The covariance of `X` with itself; `.as_matrix()` gives the array.

        Args:
            X: Inputs, `(rows, columns)`. A vector is one column.
        """
        return GramMatrix(_evaluate(self, "_gram", as_inputs("X", X)))

    @final
    def cross_covariance(self, X1: ArrayLike, X2: ArrayLike) -> Float[Array, "M N"]:
        """The covariance of each row of `X1` with each row of `X2`.

        Args:
            X1: Inputs, `(rows, columns)`. A vector is one column.
            X2: Inputs with the same columns.
        """
        X1, X2 = as_inputs("X1", X1), as_inputs("X2", X2)
        if X1.shape[1] != X2.shape[1]:
            raise ValueError(
                f"X1 has {X1.shape[1]} columns, but X2 has {X2.shape[1]}. Pass the same columns "
                "in both, with one row per point."
            )
        return _evaluate(self, "_cross", X1, X2)

    @final
    def diagonal(self, X: ArrayLike) -> Float[Array, " N"]:
        """The variance at each row of `X`.

        Args:
            X: Inputs, `(rows, columns)`. A vector is one column.
        """
        return _evaluate(self, "_diagonal", as_inputs("X", X))

    @final
    def check_columns(self, num_columns: Integer) -> None:
        """Raise unless the kernel can read inputs with this many columns. Nothing is computed.

        Args:
            num_columns: The number of columns in the inputs.
        """
        num_columns = require_count("num_columns", num_columns)
        eqx.filter_eval_shape(lambda kernel: paramax.unwrap(kernel)._validate(num_columns), self)

    @final
    def sample_features(
        self, key: Key, num_features: Integer, num_columns: Integer
    ) -> RandomFeatures:
        """A random map `φ` to `num_features` columns, with `E[φ(X) φ(X')ᵀ] = k(X, X')`.

        Args:
            key: A JAX random key.
            num_features: The number of features to draw.
            num_columns: The number of columns in the inputs.
        """
        num_features = require_count("num_features", num_features)
        num_columns = require_count("num_columns", num_columns)
        return self._sample_features(jnp.asarray(key), num_features, num_columns)

    @eqx.filter_jit
    def _sample_features(self, key: Array, num_features: int, num_columns: int) -> RandomFeatures:
        kernel = paramax.unwrap(self)
        kernel._validate(num_columns)
        draws = kernel._draw(key, num_features, kernel._width(num_columns))
        return RandomFeatures(draws, *eqx.partition(kernel, eqx.is_array), num_columns)

    def propose(self, clues: Clues) -> Sequence[Values]:
        """By default, those of the kernels that it holds, and for a `lengthscale` or `variance`.

        Args:
            clues: A sample of the training rows, with only the columns in `active_dims`.
        """
        return guesses(self, clues)

    def step_units(self, clues: Clues) -> Values:
        """By default, those of the kernels that this holds.

        Args:
            clues: As for `propose`. `variances` holds the prior's variance.
        """
        each = [inside(name, k.step_units(k._own(clues))) for name, k in held(self, clues).items()]
        return functools.reduce(operator.or_, each, {})

    def __add__(self, other: Operand) -> "AbstractKernel":
        return Sum._join(self, other)

    def __radd__(self, other: Operand) -> "AbstractKernel":
        starts_builtin_sum = isinstance(other, int) and other == 0
        return self if starts_builtin_sum else Sum._join(other, self)

    def __mul__(self, other: Operand) -> "AbstractKernel":
        return Product._join(self, other)

    def __rmul__(self, other: Operand) -> "AbstractKernel":
        return Product._join(other, self)

    def _select(self, X: Float[Array, "*N D"]) -> Float[Array, "*N active"]:
        if self.active_dims is None:
            return X
        return jnp.take(X, jnp.array(active_columns(self, X.shape[-1])), axis=-1, mode="clip")

    def _own(self, clues: Clues) -> Clues:
        """`clues` with only the columns in `active_dims`, as the hooks get them."""
        if self.active_dims is None:
            return clues
        return clues.replace(X=clues.X[:, np.array(active_columns(self, clues.X.shape[1]))])

    def _width(self, num_columns: int) -> int:
        return len(active_columns(self, num_columns))

    def _roles(self, num_columns: int) -> dict[int, Role]:
        """The columns that are not plain numbers to this kernel, by their place among them all."""
        return {}

    def _validate(self, num_columns: int) -> None:
        self._check(self._width(num_columns))

    def _check(self, num_columns: int) -> None:
        row = jax.ShapeDtypeStruct((num_columns,), jnp.float64)
        if shape := jax.eval_shape(lambda x: _on_all_columns(self)(x, x), row).shape:
            raise ValueError(
                f"{type(self).__name__}.__call__ must return a scalar for two rows, but returned "
                f"shape {shape} for rows of {num_columns} columns. Sum or multiply over columns."
            )

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return jax.vmap(lambda x1: jax.vmap(lambda x2: _on_all_columns(self)(x1, x2))(X2))(X1)

    def _gram(self, X: Float[Array, "N D"]) -> Float[Array, "N N"]:
        return self._cross(X, X)

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return jax.vmap(lambda x: _on_all_columns(self)(x, x))(X)

    def _place(self, X: Float[Array, "N D"], reference: Float[Array, "R D"]) -> Float[Array, "N E"]:
        """Points that are near where the kernel correlates them, for finding neighbours.

        Each column is measured by the step along it that takes a fifth of the correlation away.
        """
        return X / self._reach(reference, 0.2, jnp.ptp(reference, axis=0))

    def _reach(
        self, reference: Float[Array, "R D"], share: float, spread: Float[Array, " D"]
    ) -> Float[Array, " D"]:
        """The step along each column that takes a `share` of the correlation away."""
        spread, count = jnp.where(spread > 0, spread, 1.0), len(reference)
        factors, stddev = np.append(0.0, 2.0 ** np.arange(-16, 3)), self._diagonal(reference) ** 0.5

        def along(axis: Array) -> Array:
            moved = (reference + factors[:, None, None] * axis).reshape(-1, len(axis))
            cross = jnp.einsum("rfr->f", self._cross(reference, moved).reshape(count, -1, count))
            kept = cross / (self._diagonal(moved).reshape(-1, count) ** 0.5 @ stddev)
            # From the first, which is under 1 if the kernel has white noise.
            losses = jax.lax.cummax(jnp.nan_to_num(1 - kept[1:] / kept[0]))
            return jnp.exp(jnp.interp(share, losses, np.log(factors[1:])))

        return spread * jax.lax.map(along, jnp.diag(spread))

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Draws:
        raise NotImplementedError(
            f"The kernel {type(self).__name__} cannot be sampled as a function: its values alone "
            "do not give the random features that are needed. Draw joint samples at fixed inputs "
            "with q(X).sample(key), or build the kernel from those in dualgp.kernels."
        )

    def _features(self, draws: Draws, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        raise NotImplementedError(f"{type(self).__name__} defines _draw but not _features.")


def _as_row(name: str, value: ArrayLike) -> AnyArray:
    row = as_float(name, value)
    if row.ndim > 1:
        raise ValueError(
            f"{name} must be one row, but has shape {row.shape}. For matrices, use "
            "kernel.cross_covariance(X1, X2)."
        )
    return row.reshape(-1)


def _on_all_columns(kernel: AbstractKernel) -> AbstractKernel:
    """An unwrapped copy of `kernel`, for inputs to which `active_dims` has been applied."""
    kernel = paramax.unwrap(kernel)
    object.__setattr__(kernel, "active_dims", None)
    return kernel


def _made_public(call: Callable) -> Callable:
    """A user's `__call__`, which is written for plain arrays, as a method that anyone may call."""

    @functools.wraps(call)
    def public(
        self: AbstractKernel, x1: ArrayLike, x2: ArrayLike, *more: object, **options: object
    ) -> ArrayLike:
        rows = (self._select(jnp.asarray(_as_row(*row))) for row in (("x1", x1), ("x2", x2)))
        # The copy has no active_dims, so a call to `self` or `super()` does not select again.
        return call.__get__(_on_all_columns(self))(*rows, *more, **options)

    public._public = True  # type: ignore[attr-defined]
    return public


@eqx.filter_jit
def _evaluate(kernel: AbstractKernel, method: str, *inputs: Array) -> Float[Array, "..."]:
    kernel = paramax.unwrap(kernel)
    kernel._validate(inputs[0].shape[1])
    return getattr(kernel, method)(*map(kernel._select, inputs))


class AbstractMatrixKernel(AbstractKernel):
    """A kernel written on whole matrices, from which its value on two rows follows."""

    #: The parameters that may have a value for each column. The others are single numbers.
    _per_column: ClassVar[tuple[str, ...]] = ()

    @final
    def __call__(self, x1: ArrayLike, x2: ArrayLike) -> Float[Array, ""]:
        """The covariance of the rows `x1` and `x2`."""
        return self.cross_covariance(_as_row("x1", x1)[None], _as_row("x2", x2)[None]).reshape(())

    def propose(self, clues: Clues) -> Sequence[Values]:
        """The variances that the `clues` suggest."""
        return [{"variance": variance} for variance in clues.variances]

    def step_units(self, clues: Clues) -> Values:
        """None of its own, whatever the `clues`."""
        return {}

    def _check(self, num_columns: int) -> None:
        for name in (field.name for field in dataclasses.fields(self) if "wrap" in field.metadata):
            shape, owner = np.shape(getattr(self, name)), type(self).__name__
            if shape and name not in self._per_column:
                raise ValueError(f"{name} of {owner} must be one number, but has shape {shape}.")
            if shape not in ((), (num_columns,)):
                raise ValueError(
                    f"{name} of {owner} has shape {shape}, but the kernel reads {num_columns} "
                    f"columns. Pass one number, or {num_columns} (one per column)."
                )

    @abc.abstractmethod
    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]: ...

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        """That of a stationary kernel. The others replace it."""
        return jnp.full(len(X), self.variance)  # type: ignore[attr-defined]

    def _place(self, X: Float[Array, "N D"], reference: Float[Array, "R D"]) -> Float[Array, "N E"]:
        return X[:, :0]  # A kernel of low rank is left to the inducing values.


@final
class Constant(AbstractMatrixKernel):
    """`k(x, x') = variance`: an unknown offset in a sum, and a scale in a product.

    Args:
        variance: The variance of the offset.
        active_dims: The columns to read, as a list of positions or a slice. All by default.
    """

    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return jnp.full((len(X1), len(X2)), self.variance)

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Draws:
        return jnp.ones(num_features)

    def _features(self, draws: Draws, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        return jnp.broadcast_to(jnp.sqrt(self.variance) * draws, (len(X), len(draws)))


def _as_kernel(operand: Operand) -> AbstractKernel:
    kernel = freeze_inside(operand)
    return kernel if isinstance(kernel, AbstractKernel) else Constant(operand)  # type: ignore[arg-type]


def require_kernel(name: str, value: AbstractKernel | paramax.NonTrainable) -> AbstractKernel:
    if not isinstance(kernel := freeze_inside(value), AbstractKernel):
        raise TypeError(f"{name} must be a kernel, such as RBF(), but got {value!r}.")
    return kernel


def _as_parts(
    kernels: Iterable[AbstractKernel | paramax.NonTrainable],
) -> tuple[AbstractKernel, ...]:
    parts = tuple(require_kernel("Each of kernels", kernel) for kernel in kernels)
    require_count("The number of kernels", len(parts))
    return parts


class AbstractCombination(AbstractMatrixKernel):
    """Kernels combined entry by entry."""

    kernels: Sequence[AbstractKernel] = eqx.field(converter=_as_parts)
    _operator: ClassVar[Callable]

    @classmethod
    def _join(cls, *operands: Operand) -> AbstractKernel:
        """Combine them so that `a + b + c` has three parts and no nesting."""
        parts: list[AbstractKernel] = []
        for k in map(_as_kernel, operands):
            parts += k.kernels if isinstance(k, cls) and k.active_dims is None else [k]
        return cls(parts)

    def propose(self, clues: Clues) -> Sequence[Values]:
        """Those of the parts, which divide the variance in `clues` between them."""
        parts = zip(self.kernels, self._shares(clues.variances), strict=True)
        each = [k.propose(k._own(clues.replace(variances=share))) for k, share in parts]
        return joined({f"kernels.{index}": own for index, own in enumerate(each)})

    def step_units(self, clues: Clues) -> Values:
        """Those of the parts, each on its own columns of `clues`."""
        each = [
            inside(f"kernels.{i}", k.step_units(k._own(clues))) for i, k in enumerate(self.kernels)
        ]
        return functools.reduce(operator.or_, each)

    @abc.abstractmethod
    def _shares(self, variances: tuple) -> list[tuple]:
        """The variances that each part should try, for the whole to have these."""

    def _over_parts(self, method: str, *inputs: Array) -> Array:
        values = (getattr(k, method)(*map(k._select, inputs)) for k in self.kernels)
        return functools.reduce(self._operator, values)

    def _roles(self, num_columns: int) -> dict[int, Role]:
        own = active_columns(self, num_columns)
        return {own[i]: role for k in self.kernels for i, role in k._roles(len(own)).items()}

    def _check(self, num_columns: int) -> None:
        for kernel in self.kernels:
            kernel._validate(num_columns)

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return self._over_parts("_cross", X1, X2)

    def _gram(self, X: Float[Array, "N D"]) -> Float[Array, "N N"]:
        return self._over_parts("_gram", X)

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return self._over_parts("_diagonal", X)

    def _place(self, X: Float[Array, "N D"], reference: Float[Array, "R D"]) -> Float[Array, "N E"]:
        """A part of a sum counts by its share of the variance."""
        total, places = self._diagonal(reference).mean(), []
        for kernel in self.kernels:
            own = kernel._select(reference)
            share = kernel._diagonal(own).mean() / total if self._operator is operator.add else 1.0
            places.append(share**0.5 * kernel._place(kernel._select(X), own))
        return jnp.hstack(places)

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Draws:
        sign_key, *keys = jax.random.split(key, 1 + len(self.kernels))
        parts = [
            kernel._draw(part_key, num_features, kernel._width(num_columns))
            for kernel, part_key in zip(self.kernels, keys, strict=True)
        ]
        # Signs make the parts uncorrelated even where their features have a non-zero mean.
        return draw_signs(sign_key, len(parts), num_features), parts

    def _features(self, draws: Draws, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        parts = zip(self.kernels, *draws, strict=True)
        values = (sign[None] * k._features(own, k._select(X)) for k, sign, own in parts)
        return functools.reduce(self._operator, values)


@final
class Sum(AbstractCombination):
    """The kernel of a sum of independent functions: `a + b`.

    Args:
        kernels: The kernels to add.
        active_dims: The columns to read, as a list of positions or a slice. All by default.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> kernel = gp.kernels.RBF(active_dims=[0]) + gp.kernels.Linear(active_dims=[1]) + 0.5
        >>> len(kernel.kernels)
        3
    """

    _operator = operator.add

    def _shares(self, variances: tuple) -> list[tuple]:
        return [tuple(variance / len(self.kernels) for variance in variances)] * len(self.kernels)


@final
class Product(AbstractCombination):
    """The kernel of a product of independent functions: `a * b`.

    Args:
        kernels: The kernels to multiply.
        active_dims: The columns to read, as a list of positions or a slice. All by default.
    """

    _operator = operator.mul

    def _shares(self, variances: tuple) -> list[tuple]:
        # Any factor may turn out to be the only one whose variance is free.
        return [(*variances, 1.0), *[(1.0, variances[0])] * (len(self.kernels) - 1)]


def summands(kernel: AbstractKernel) -> list[AbstractKernel]:
    """The parts of a sum, each of which reads the same inputs as the whole; or else the kernel."""
    if not isinstance(kernel, Sum):
        return [kernel]
    if kernel.active_dims is None:
        return list(kernel.kernels)
    return [kernel._replace(kernels=(part,)) for part in kernel.kernels]
