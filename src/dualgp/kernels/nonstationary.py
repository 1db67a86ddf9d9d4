"""Kernels that depend on where their inputs are, and not only on how far apart."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from paramax import NonTrainable

from dualgp._numerics.arrays import Integer, require_count
from dualgp.clues import Clues, Values, inside
from dualgp.kernels.base import AbstractKernel, AbstractMatrixKernel, require_kernel
from dualgp.kernels.features import Draws, draw_signs
from dualgp.parameters import Learnable, PositiveReal, freeze_inside, in_float64, learnable


class AbstractDotProductKernel(AbstractMatrixKernel):
    """`(shift + Σ_d variance_d x_d x'_d)^degree`."""

    if TYPE_CHECKING:  # Fields here would change the order of the subclasses' arguments.
        degree, shift, variance = 1, Learnable(), Learnable()

    _per_column = ("variance",)

    def propose(self, clues: Clues) -> Sequence[Values]:
        """Slopes at which the columns of `clues` explain equal parts, from 0 or their mean."""
        has_shift, width = isinstance(self, Polynomial), clues.X.shape[1]
        proposals: list[Values] = []
        for size in (clues.spread**2 + clues.centre**2, clues.spread**2):
            for variance in clues.variances:
                root = variance ** (1 / self.degree) / (1 + has_shift)  # type: ignore[operator]
                proposals.append(
                    {"variance": root / (width * size)} | ({"shift": root} if has_shift else {})
                )
        return proposals

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return (self.shift + (X1 * jnp.atleast_2d(self.variance)) @ X2.T) ** self.degree

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        return (self.shift + jnp.sum(jnp.atleast_2d(self.variance) * X**2, axis=1)) ** self.degree

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Draws:
        return draw_signs(key, self.degree, num_columns, num_features)

    def _features(self, draws: Draws, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        # A product of independent random projections (Kar and Karnick 2012).
        projections = (X * jnp.sqrt(jnp.atleast_2d(self.variance))) @ draws
        return jnp.prod(jnp.sqrt(self.shift) + projections, axis=0)


@final
class Linear(AbstractDotProductKernel):
    """`Σ_d variance_d x_d x'_d`: linear functions through the origin.

    Args:
        variance: The variance of the slope: one number, or one per column.
        active_dims: The columns to read, as a list of positions or a slice. All by default.
    """

    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)

    degree, shift = 1, 0.0  # type: ignore[assignment]


def _as_degree(degree: Integer) -> int:
    return require_count("degree", degree)


@final
class Polynomial(AbstractDotProductKernel):
    """`(shift + Σ_d variance_d x_d x'_d)^degree`.

    Args:
        degree: A positive integer, which is not trained.
        shift: The weight of the lower powers.
        variance: The weight of the inner product: one number, or one per column.
        active_dims: The columns to read, as a list of positions or a slice. All by default.
    """

    degree: int = eqx.field(static=True, default=2, converter=_as_degree)
    shift: Learnable = learnable(PositiveReal, "shift", default=1.0)
    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)


def _as_network(network: Callable | NonTrainable) -> Callable:
    """`network` in float64, like every other array that is trained."""
    if not callable(network := freeze_inside(network)):
        raise TypeError(
            f"network must map one row to features, as eqx.nn.MLP does, but got {network!r}."
        )
    return in_float64(network)


@final
class Deep(AbstractMatrixKernel):
    """`base(network(x), network(x'))`, for a module that maps one row to features.

    The network trains with the other hyperparameters (Wilson et al. 2016).

    Args:
        base: The kernel on the features.
        network: A module or function that maps one row to features. Its floating-point arrays are
            copied to float64.
        active_dims: The columns to read, as a list of positions or a slice. All by default.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> import equinox as eqx
        >>> network = eqx.nn.Linear(3, 2, key=jax.random.key(0))
        >>> gp.kernels.Deep(gp.kernels.RBF([1.0, 1.0]), network).check_columns(3)
    """

    base: AbstractKernel = eqx.field(converter=partial(require_kernel, "base"))
    network: Callable = eqx.field(converter=_as_network)

    def propose(self, clues: Clues) -> Sequence[Values]:
        """The base kernel's best guess from `clues`. The features are yet to be learned."""
        features = clues.numpy.asarray(eqx.filter_jit(Deep._embed)(self, jax.device_put(clues.X)))
        return [
            inside("base", values) for values in self.base.propose(clues.replace(X=features))[:1]
        ]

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

    def _place(self, X: Float[Array, "N D"], reference: Float[Array, "R D"]) -> Float[Array, "N E"]:
        return self.base._place(self._embed(X), self._embed(reference))

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Draws:
        return self.base._draw(key, num_features, self.base._width(self._num_outputs(num_columns)))

    def _features(self, draws: Draws, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        return self.base._features(draws, self._embed(X))
