"""The prior, and its product with a likelihood."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._data.tables import blocks
from dualgp._numerics.arrays import require, require_x64
from dualgp.kernels import AbstractKernel
from dualgp.likelihoods import AbstractLikelihood
from dualgp.mean_functions import AbstractMeanFunction, Zero


class Prior(eqx.Module):
    """A Gaussian-process prior. Multiply it by a likelihood to get a model.

    Args:
        kernel: A kernel, or a list with one per latent function. A list of one is shared by all.
        mean_function: A mean function, or a list as for `kernel`. Zero by default.
        jitter: Added to the diagonal of `Kzz`, relative to the prior variance.
    """

    kernel: Any
    mean_function: Any
    jitter: float = eqx.field(static=True)

    def __init__(self, kernel: Any, mean_function: Any = None, jitter: Any = 1e-6):
        require_x64()
        mean_function = Zero() if mean_function is None else mean_function
        self.kernel = _one_or_tuple("kernel", kernel, AbstractKernel)
        self.mean_function = _one_or_tuple("mean_function", mean_function, AbstractMeanFunction)
        self.jitter = float(jitter)
        require("jitter", self.jitter, 0 <= self.jitter < np.inf, "finite and non-negative")

    def __mul__(self, likelihood: Any) -> "JointModel":
        return JointModel(self, likelihood)

    __rmul__ = __mul__

    @property
    def kernels(self) -> tuple:
        return _as_tuple(self.kernel)

    @property
    def mean_functions(self) -> tuple:
        return _as_tuple(self.mean_function)

    def gram(self, X: Float[Array, "N D"]) -> Float[Array, "K N N"]:
        return jnp.stack([kernel.gram(X).as_matrix() for kernel in self.kernels])

    def jittered_gram(self, Z: Float[Array, "M D"]) -> Float[Array, "K M M"]:
        return self.gram(Z) + self.jitter * self.typical_variance(Z)[..., None] * jnp.eye(len(Z))

    def cross(self, Z: Float[Array, "M D"], X: Float[Array, "N D"]) -> Float[Array, "K M N"]:
        return jnp.stack([kernel.cross_covariance(Z, X) for kernel in self.kernels])

    def variance(self, X: Float[Array, "N D"]) -> Float[Array, "K N"]:
        return jnp.stack([kernel.diagonal(X) for kernel in self.kernels])

    def typical_variance(self, Z: Float[Array, "M D"]) -> Float[Array, "K 1"]:
        """The unit in which `jitter` and `beta_floor` are measured."""
        return self.variance(Z).mean(-1, keepdims=True)

    def mean(self, X: Float[Array, "N D"]) -> Float[Array, "_ N"]:
        each = [mean(X).T for mean in self.mean_functions]
        # A copy of a mean that has a value for every latent function gives only its own.
        return each[0] if len(each) == 1 else jnp.stack([m[i % len(m)] for i, m in enumerate(each)])


class JointModel(eqx.Module):
    """`prior * likelihood`.

    Unless the likelihood's latent functions share a kernel, each gets its own copy of a single
    kernel or mean function, and `prior.kernel` becomes a tuple.
    """

    prior: Prior
    likelihood: Any

    def __init__(self, prior: Prior, likelihood: Any):
        if not isinstance(likelihood, AbstractLikelihood):
            raise TypeError(
                "A prior must be multiplied by a likelihood instance, such as "
                f"dualgp.likelihoods.Gaussian(), but got {likelihood!r}."
            )
        count = likelihood.num_latents
        parts = {"kernel": prior.kernel, "mean_function": prior.mean_function}
        for name, part in parts.items():
            if not isinstance(part, tuple):
                parts[name] = (
                    (part,) * count if count > 1 and not likelihood.shares_kernel else part
                )
            elif len(part) not in (1, count):
                raise ValueError(
                    f"{name} lists {len(part)} entries, but {type(likelihood).__name__} has "
                    f"{count} latent function(s). Give one in all, or one for each."
                )
        self.prior = Prior(**parts, jitter=prior.jitter)
        self.likelihood = likelihood

    def check_columns(self, num_columns: int) -> None:
        """Raise unless the kernels and mean functions suit inputs with `num_columns` columns."""
        for part in self.prior.kernels + self.prior.mean_functions:
            for module in jax.tree.leaves(
                part, is_leaf=lambda node: hasattr(node, "check_columns")
            ):
                module.check_columns(num_columns)
        row, count = jax.ShapeDtypeStruct((1, num_columns), float), self.likelihood.num_latents
        for mean in self.prior.mean_functions:
            if (width := eqx.filter_eval_shape(mean, row).shape[1]) not in (1, count):
                raise ValueError(
                    f"mean_function gives {width} values a row, but the model has {count} latent "
                    "function(s). Give it one value, or one for each."
                )

    def check_offset(self, offset: Any) -> None:
        if offset is not None and offset.shape[1] != self.likelihood.num_latents:
            raise ValueError(
                f"offset has {offset.shape[1]} column(s), but the model has "
                f"{self.likelihood.num_latents} latent function(s). Give one column for each."
            )

    def check_observations(self, data: Dataset) -> None:
        self.check_offset(data.offset)
        for block in blocks(data.y):
            self.likelihood.check_targets(block.astype(np.float64, copy=False))


def _as_tuple(part: Any) -> tuple:
    return part if isinstance(part, tuple) else (part,)


def _one_or_tuple(name: str, value: Any, kind: type) -> Any:
    value = tuple(value) if isinstance(value, list) else value
    parts = jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, kind))
    if not parts or not all(isinstance(part, kind) for part in parts):
        raise TypeError(
            f"{name} must be an instance of {kind.__name__}, or a list of them, but got {value!r}."
        )
    return value
