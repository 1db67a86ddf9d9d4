"""Prior means. `mean(X)` has one column, or one for each latent function."""

import abc
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float

from dualgp._numerics.arrays import ArrayLike, Integer, as_inputs, require_count
from dualgp._numerics.modules import Module
from dualgp.parameters import Learnable, Real, learnable

__all__ = ["AbstractMeanFunction", "Constant", "Linear", "Zero"]


class AbstractMeanFunction(Module):
    """A prior mean. A subclass needs only `at_row`.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> class Square(gp.mean_functions.AbstractMeanFunction):
        ...     def at_row(self, x):
        ...         return x @ x
        >>> print(Square()([[1.0, 2.0]]))
        [[5.]]
    """

    @abc.abstractmethod
    def at_row(self, x: Float[Array, " D"]) -> Float[Array, "..."]:
        """The mean at one row: a scalar, or one value per latent. `self` arrives unwrapped.

        Args:
            x: One row of the inputs.
        """

    @final
    def __call__(self, X: ArrayLike) -> Float[Array, "N L"]:
        """The mean at each row, as `(rows, 1)` or `(rows, latents)`.

        Args:
            X: Inputs, `(rows, columns)`. A vector is one column.
        """
        return _evaluate(self, as_inputs("X", X))

    def check_columns(self, num_columns: Integer) -> None:
        """Raise unless the mean can read inputs with this many columns. Nothing is computed.

        Args:
            num_columns: The number of columns in the inputs.
        """
        row = jax.ShapeDtypeStruct((1, require_count("num_columns", num_columns)), jnp.float64)
        eqx.filter_eval_shape(_evaluate, self, row)


@eqx.filter_jit
def _evaluate(mean: AbstractMeanFunction, X: Float[Array, "N D"]) -> Float[Array, "N L"]:
    mean = paramax.unwrap(mean)
    values = jax.vmap(lambda x: jnp.atleast_1d(mean.at_row(x)))(X)
    if values.ndim != 2:
        raise ValueError(
            f"The mean function {type(mean).__name__} must give one number per row, or one per "
            f"latent function, but gives shape {values.shape[1:]}."
        )
    return values.astype(jnp.float64)


@final
class Zero(AbstractMeanFunction):
    """Zero everywhere, with nothing to train."""

    def at_row(self, x: Float[Array, " D"]) -> Float[Array, "..."]:
        return jnp.zeros(())


@final
class Constant(AbstractMeanFunction):
    """A trainable level: one number, or one per latent function.

    Args:
        constant: The starting level.
    """

    constant: Learnable = learnable(Real, "constant", default=0.0)

    def at_row(self, x: Float[Array, " D"]) -> Float[Array, "..."]:
        return self.constant


def _weights(value: ArrayLike | None, *, name: str) -> Real:
    return Real(0.0 if value is None else value, name=name)


@final
class Linear(AbstractMeanFunction):
    """`x @ weights + bias`.

    Args:
        weights: `(columns,)` or `(columns, latents)`. Inputs with one column may take a single
            number, which by default starts at zero.
        bias: One number, or one per latent function.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> print(gp.mean_functions.Linear([1.0, 2.0], bias=0.5)([[3.0, 4.0]]))
        [[11.5]]
    """

    weights: Learnable = learnable(_weights, "weights", default=None)
    bias: Learnable = learnable(Real, "bias", default=0.0)

    def at_row(self, x: Float[Array, " D"]) -> Float[Array, "..."]:
        weights = jnp.atleast_1d(self.weights)
        if weights.ndim > 2 or len(weights) != len(x):
            raise ValueError(
                f"weights of the Linear mean has shape {np.shape(self.weights)}, but the inputs "
                f"have {len(x)} columns. Give it one row per column: Linear(np.zeros({len(x)}))."
            )
        if weights.ndim == 2 and np.shape(self.bias) not in ((), weights.shape[1:]):
            raise ValueError(
                f"bias of the Linear mean has shape {np.shape(self.bias)}, but weights has shape "
                f"{weights.shape}. Pass one number, or {weights.shape[1]} (one per latent)."
            )
        return x @ weights + self.bias
