"""Prior means. `mean(X)` has one column, or one for each latent function."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float

from dualgp._numerics.arrays import ArrayLike, as_inputs, require_count
from dualgp.parameters import Learnable, Real, learnable

__all__ = ["AbstractMeanFunction", "Constant", "Linear", "Zero"]


class AbstractMeanFunction(eqx.Module):
    """A prior mean. A subclass needs only `at_row`."""

    @abc.abstractmethod
    def at_row(self, x: Float[Array, " D"]) -> Float[Array, "..."]:
        """The mean at one row: a scalar, or one value per latent. `self` arrives unwrapped."""

    def __call__(self, X: ArrayLike) -> Float[Array, "N L"]:
        return _evaluate(self, as_inputs("X", X))

    def check_columns(self, num_columns: Any) -> None:
        """Raise unless the mean can read inputs with this many columns. Nothing is computed."""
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


class Zero(AbstractMeanFunction):
    """Zero everywhere, with nothing to train."""

    def at_row(self, x: Float[Array, " D"]) -> Float[Array, "..."]:
        return jnp.zeros(())


class Constant(AbstractMeanFunction):
    """A trainable level: one number, or one per latent function."""

    constant: Learnable = learnable(Real, "constant", default=0.0)

    def at_row(self, x: Float[Array, " D"]) -> Float[Array, "..."]:
        return self.constant


def _weights(value: ArrayLike | None, *, name: str) -> Real:
    return Real(0.0 if value is None else value, name=name)


class Linear(AbstractMeanFunction):
    """`x @ weights + bias`.

    `weights` has shape `(columns,)` or `(columns, latents)`, and `bias` is one number or one per
    latent. Inputs with one column may take a single number, which by default starts at zero.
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
