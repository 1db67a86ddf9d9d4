"""Prior means. `mean(X)` has one column, or one for each latent function."""

import abc
from collections.abc import Sequence
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, PyTree

from dualgp._numerics.arrays import ArrayLike, Integer, as_inputs, require_count
from dualgp.clues import AbstractPart, Clues, Values
from dualgp.parameters import Learnable, Real, learnable, left_out, parameter_shape

__all__ = ["AbstractMeanFunction", "Constant", "Linear", "Zero"]


class AbstractMeanFunction(AbstractPart):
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

    #: Whether the mean is linear in its parameters, and its first proposal is too in the targets.
    _is_linear: ClassVar[bool] = False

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

    def _check(self, num_columns: int) -> None:
        """Sees the parameters wrapped, if they are."""


@eqx.filter_jit
def _evaluate(mean: AbstractMeanFunction, X: Float[Array, "N D"]) -> Float[Array, "N L"]:
    mean._check(X.shape[1])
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

    _is_linear = True

    def at_row(self, x: Float[Array, " D"]) -> Float[Array, "..."]:
        return self.constant

    def propose(self, clues: Clues) -> Sequence[Values]:
        """The level of the targets in `clues`."""
        return [{"constant": clues.level}]

    def step_units(self, clues: Clues) -> Values:
        """The prior's standard deviation, from `clues`."""
        return {"constant": clues.numpy.sqrt(clues.variances[0])}


def _weights(value: ArrayLike | None, *, name: str) -> Real:
    return left_out(Real, 0.0, name) if value is None else Real(value, name=name)


@final
class Linear(AbstractMeanFunction):
    """`x @ weights + bias`.

    Args:
        weights: `(columns,)` or `(columns, latents)`. Inputs with one column may take a single
            number. Left out, they are zero until a fit sets them by least squares.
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

    _is_linear = True

    def at_row(self, x: Float[Array, " D"]) -> Float[Array, "..."]:
        weights = (
            jnp.asarray(self.weights) if np.ndim(self.weights) else jnp.full(len(x), self.weights)
        )
        if weights.ndim > 2 or len(weights) != len(x):
            raise self._mismatch(np.shape(self.weights), len(x))
        if weights.ndim == 2 and np.shape(self.bias) not in ((), weights.shape[1:]):
            raise ValueError(
                f"bias of the Linear mean has shape {np.shape(self.bias)}, but weights has shape "
                f"{weights.shape}. Pass one number, or {weights.shape[1]} (one per latent)."
            )
        return x @ weights + self.bias

    def propose(self, clues: Clues) -> Sequence[Values]:
        """The least-squares line through `clues`, and no slope at all."""
        xp, X = clues.numpy, (clues.X - clues.centre) / clues.spread
        rows = (clues.weights.mean(1) / clues.weights.mean(1).sum())[:, None] * X
        errors = (clues.weights > 0) * (clues.targets - clues.level)
        # Next to nothing, unless the columns are enough to fit the noise and leave the kernel none.
        ridge = (X.shape[1] / (clues.weights.max(1) > 0).sum()) ** 2 * np.eye(X.shape[1])
        slopes = xp.linalg.solve(rows.T @ X + ridge, rows.T @ errors) / clues.spread[:, None]
        slopes, level = (
            (slopes, clues.level) if errors.shape[1] > 1 else (slopes[:, 0], clues.level[0])
        )
        return [{"weights": s, "bias": level - clues.centre @ s} for s in (slopes, 0 * slopes)]

    def step_units(self, clues: Clues) -> Values:
        """What moves a typical row of `clues` by the prior's standard deviation."""
        stddev, size = (
            clues.numpy.sqrt(clues.variances[0]),
            clues.numpy.hypot(clues.spread, clues.centre),
        )
        return {
            "weights": stddev / (size[:, None] if np.ndim(self.weights) == 2 else size),
            "bias": stddev,
        }

    def _check(self, num_columns: int) -> None:
        """Only weights that were left out can stand for any number of columns."""
        weights: PyTree = self.weights
        is_given = isinstance(weights, Real) and weights.unset is None
        if is_given and num_columns > 1 and not parameter_shape(weights):
            raise self._mismatch((), num_columns)

    @staticmethod
    def _mismatch(shape: tuple[int, ...], num_columns: int) -> ValueError:
        return ValueError(
            f"weights of the Linear mean has shape {shape}, but the inputs have {num_columns} "
            f"columns. Leave it out, or give a row per column: Linear(np.zeros({num_columns}))."
        )
