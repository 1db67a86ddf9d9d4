"""A kernel that several outputs share, with a learned covariance between them."""

from collections.abc import Sequence
from functools import partial
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dualgp.clues import Clues, Values, inside
from dualgp.kernels.base import AbstractKernel, AbstractMatrixKernel, require_kernel
from dualgp.kernels.columns import Role, active_columns
from dualgp.kernels.features import Draws, draw_signs
from dualgp.parameters import Learnable, PositiveReal, Real, learnable


def one_hot(index: Float[Array, "*N"], count: int) -> Float[Array, "*N P"]:
    return 1.0 * (jnp.round(index)[..., None] == np.arange(count))


@final
class Coregional(AbstractMatrixKernel):
    """`B[p, p'] · base(x, x')`, where `B = loadings loadingsᵀ + diag(variances)`.

    Its last column is the output `p`, from 0, and the others are `x`. A sum of these is the linear
    model of coregionalisation (Journel and Huijbregts, 1978). `fit_outputs` builds them for you.

    Args:
        base: The kernel on `x`.
        loadings: `(outputs, rank)`: what the outputs share. They must not all start at 0.
        variances: `(outputs,)`: what each has to itself.
        active_dims: The columns to read, as a list of positions or a slice. All by default.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> kernel = gp.kernels.Coregional(gp.kernels.RBF(), [[1.0], [-2.0]], [0.5, 0.5])
        >>> print(kernel.gram([[3.0, 0], [3.0, 1]]).as_matrix().round(2))
        [[ 1.5 -2. ]
         [-2.   4.5]]
    """

    base: AbstractKernel = eqx.field(converter=partial(require_kernel, "base"))
    loadings: Learnable = learnable(Real, "loadings")
    variances: Learnable = learnable(PositiveReal, "variances")

    def propose(self, clues: Clues) -> Sequence[Values]:
        """Those of the base kernel, from `clues` of all the outputs together."""
        return [inside("base", values) for values in self.base.propose(self._for_base(clues))]

    def step_units(self, clues: Clues) -> Values:
        """Those of the base kernel on its own columns of `clues`, and each output's deviation."""
        xp = clues.numpy
        sizes = xp.sqrt(xp.sum(xp.asarray(self.loadings) ** 2, 1) + xp.asarray(self.variances))
        return inside("base", self.base.step_units(self._for_base(clues))) | {"loadings": sizes}

    def _for_base(self, clues: Clues) -> Clues:
        return self.base._own(clues.replace(X=clues.X[:, :-1]))

    def _between_outputs(self) -> Float[Array, "P P"]:
        return self.loadings @ self.loadings.T + jnp.diag(self.variances)

    def _inputs(self, X: Float[Array, "N D"]) -> Float[Array, "N E"]:
        return self.base._select(X[:, :-1])

    def _marks(self, X: Float[Array, "N D"]) -> Float[Array, "N P"]:
        return one_hot(X[:, -1], len(self.variances))

    def _check(self, num_columns: int) -> None:
        shapes = np.shape(self.loadings), np.shape(self.variances)
        if len(shapes[0]) != 2 or shapes[0][:1] != shapes[1] or num_columns < 2:
            raise ValueError(
                "Coregional needs loadings (outputs, rank), variances (outputs,), and a column of "
                f"outputs after the inputs, but has shapes {shapes} and {num_columns} column(s)."
            )
        self.base._validate(num_columns - 1)

    def _roles(self, num_columns: int) -> dict[int, Role]:
        *own, last = active_columns(self, num_columns)
        return {own[i]: role for i, role in self.base._roles(len(own)).items()} | {last: "output"}

    def _factors(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return self._marks(X1) @ self._between_outputs() @ self._marks(X2).T

    def _cross(self, X1: Float[Array, "M D"], X2: Float[Array, "N D"]) -> Float[Array, "M N"]:
        return self._factors(X1, X2) * self.base._cross(self._inputs(X1), self._inputs(X2))

    def _gram(self, X: Float[Array, "N D"]) -> Float[Array, "N N"]:
        return self._factors(X, X) * self.base._gram(self._inputs(X))

    def _diagonal(self, X: Float[Array, "N D"]) -> Float[Array, " N"]:
        own = self._marks(X) @ jnp.diagonal(self._between_outputs())
        return own * self.base._diagonal(self._inputs(X))

    def _place(self, X: Float[Array, "N D"], reference: Float[Array, "R D"]) -> Float[Array, "N E"]:
        """The outputs of a row lie together. The search keeps some neighbours for each one."""
        return self.base._place(self._inputs(X), self._inputs(reference))

    def _draw(self, key: Array, num_features: int, num_columns: int) -> Draws:
        key, sign_key = jax.random.split(key)
        inner = self.base._draw(key, num_features, self.base._width(num_columns - 1))
        return inner, draw_signs(sign_key, sum(self.loadings.shape), num_features)

    def _features(self, draws: Draws, X: Float[Array, "N D"]) -> Float[Array, "N F"]:
        root = jnp.hstack([self.loadings, jnp.diag(jnp.sqrt(self.variances))])
        return self._marks(X) @ (root @ draws[1]) * self.base._features(draws[0], self._inputs(X))
