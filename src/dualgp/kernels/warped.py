"""Kernels that apply another to a function of each row."""

import abc
from collections.abc import Callable, Sequence
from functools import partial
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from paramax import NonTrainable

from dualgp._numerics.arrays import AnyArray, ArrayLike, as_float, require
from dualgp.clues import Clues, Values, inside
from dualgp.kernels.base import AbstractKernel, AbstractMatrixKernel, require_kernel
from dualgp.kernels.columns import Role, active_columns
from dualgp.kernels.features import Draws
from dualgp.parameters import freeze_inside, in_float64


class AbstractWarped(AbstractMatrixKernel):
    """`base`, on the `_outputs` of the rows."""

    base: AbstractKernel = eqx.field(converter=partial(require_kernel, "base"))

    @abc.abstractmethod
    def _outputs(self, X: Float[Array, "N D"]) -> Float[Array, "N E"]: ...

    @abc.abstractmethod
    def _num_outputs(self, num_columns: int) -> int:
        """Or raise, if it cannot read that many columns."""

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


def _as_network(network: Callable | NonTrainable) -> Callable:
    """`network` in float64, like every other array that is trained."""
    if not callable(network := freeze_inside(network)):
        raise TypeError(
            f"network must map one row to features, as eqx.nn.MLP does, but got {network!r}."
        )
    return in_float64(network)


@final
class Deep(AbstractWarped):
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


def _as_radius(radius: ArrayLike) -> float:
    value = float(as_float("radius", radius))
    require("radius", value, 0 < value < np.inf, "positive and finite")
    return value


@final
class OnSphere(AbstractWarped):
    """`base`, on the straight-line distance between places on a sphere.

    It reads two columns: longitude and then latitude, in degrees. There is no seam at the date line
    or at the poles, and any `base` stays a valid covariance.

    Args:
        base: A kernel on the places' three coordinates. Its lengthscale is in the unit of `radius`,
            and is one number if it is left out.
        radius: Not trained. By default the Earth's, in kilometres.
        active_dims: The positions of longitude and latitude. By default they are all the columns.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> kernel = gp.kernels.OnSphere(gp.kernels.Matern12(111.2))
        >>> print(f"{kernel([179.5, 0.0], [-179.5, 0.0]):.2f}")  # One degree apart.
        0.37
    """

    radius: float = eqx.field(static=True, default=6371.0, converter=_as_radius)

    def propose(self, clues: Clues) -> Sequence[Values]:
        """The base kernel's for the places in `clues`, but alike in every direction."""
        xp, latitude = clues.numpy, clues.X[:, 1]
        remedy = "OnSphere reads longitude first."
        require("A latitude", latitude, xp.abs(latitude) <= 90, "within 90 degrees of 0", remedy)

        def alike(name: str, value: ArrayLike) -> ArrayLike:
            is_length = name.endswith("lengthscale")
            return xp.sqrt(xp.mean(xp.asarray(value) ** 2)) if is_length else value

        places = self.base._own(clues.replace(X=self._places(clues.X)))
        return [
            inside("base", {name: alike(name, value) for name, value in values.items()})
            for values in self.base.propose(places)
        ]

    def _places(self, X: Float[AnyArray, "N 2"]) -> Float[AnyArray, "N 3"]:
        xp = np if isinstance(X, np.ndarray) else jnp
        east, north = xp.radians(X.T)
        ring = self.radius * xp.cos(north)
        return xp.stack([ring * xp.cos(east), ring * xp.sin(east), self.radius * xp.sin(north)], 1)

    def _outputs(self, X: Float[Array, "N D"]) -> Float[Array, "N E"]:
        return jnp.asarray(self._places(X))

    def _num_outputs(self, num_columns: int) -> int:
        if num_columns != 2:
            raise ValueError(
                f"OnSphere reads longitude and latitude, but is given {num_columns} column(s). "
                "Name those two in active_dims."
            )
        return 3

    def _roles(self, num_columns: int) -> dict[int, Role]:
        return dict.fromkeys(active_columns(self, num_columns), "angle")
