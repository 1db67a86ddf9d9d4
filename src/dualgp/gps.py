"""The prior, and its product with a likelihood."""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from paramax import NonTrainable

from dualgp._data.dataset import Dataset
from dualgp._data.tables import blocks
from dualgp._numerics.arrays import AnyArray, ArrayLike, Integer, as_float, require, require_x64
from dualgp._numerics.modules import Module
from dualgp.kernels import AbstractKernel
from dualgp.likelihoods import AbstractLikelihood
from dualgp.mean_functions import AbstractMeanFunction, Zero
from dualgp.parameters import Default, freeze_inside

_JITTER = Default(1e-6)

#: One part, or a list with one for each latent function. Either may be frozen whole.
type OneOrEach[Part] = Part | NonTrainable | Sequence[Part | NonTrainable]


@final
class Prior(Module):
    """A Gaussian-process prior. Multiply it by a likelihood to get a model.

    Args:
        kernel: A kernel, or a list with one per latent function. A list of one is shared by all.
        mean_function: A mean function, or a list as for `kernel`. Zero by default.
        jitter: Added to the diagonal of `Kzz`, relative to the prior variance. Left out, it is
            less where it would be over a thousandth of the noise variance, down to 1e-12.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> prior = gp.gps.Prior(gp.kernels.Matern52(), gp.mean_functions.Constant())
        >>> model = prior * gp.likelihoods.HeteroscedasticGaussian()
        >>> len(model.prior.kernels)
        2
    """

    kernel: AbstractKernel | tuple[AbstractKernel, ...]
    mean_function: AbstractMeanFunction | tuple[AbstractMeanFunction, ...]
    jitter: float = eqx.field(static=True)
    follows_noise: bool | None = eqx.field(static=True, default=None, init=False)

    def __init__(
        self,
        kernel: OneOrEach[AbstractKernel],
        mean_function: OneOrEach[AbstractMeanFunction] | None = None,
        jitter: ArrayLike = _JITTER,
    ):
        require_x64()
        mean_function = Zero() if mean_function is None else mean_function
        self.kernel = _one_or_tuple("kernel", kernel, AbstractKernel)
        self.mean_function = _one_or_tuple("mean_function", mean_function, AbstractMeanFunction)
        self.jitter = float(as_float("jitter", jitter))
        self.follows_noise = isinstance(jitter, Default) or None
        require("jitter", self.jitter, 0 <= self.jitter < np.inf, "finite and non-negative")

    def __mul__(self, likelihood: AbstractLikelihood | NonTrainable) -> "JointModel":
        return JointModel(self, likelihood)

    __rmul__ = __mul__

    @property
    def kernels(self) -> tuple[AbstractKernel, ...]:
        """The kernels: one that all the latent functions share, or one for each."""
        return _as_tuple(self.kernel)

    @property
    def mean_functions(self) -> tuple[AbstractMeanFunction, ...]:
        """The mean functions, as for `kernels`."""
        return _as_tuple(self.mean_function)

    def gram(self, X: Float[Array, "N D"]) -> Float[Array, "K N N"]:
        """Each kernel's covariance of the rows of `X` with themselves."""
        return jnp.stack([kernel.gram(X).as_matrix() for kernel in self.kernels])

    def jittered_gram(
        self, Z: Float[Array, "M D"], jitter: Array | float | None = None
    ) -> Float[Array, "K M M"]:
        """`gram` at the inducing inputs `Z`, with the `jitter`, or its own, on the diagonal."""
        jitter = ((self.jitter if jitter is None else jitter) * self.typical_variance(Z))[..., None]
        return self.gram(Z) + jitter * jnp.eye(len(Z))[None]

    def cross(self, Z: Float[Array, "M D"], X: Float[Array, "N D"]) -> Float[Array, "K M N"]:
        """Each kernel's covariance of the rows of `Z` with those of `X`."""
        return jnp.stack([kernel.cross_covariance(Z, X) for kernel in self.kernels])

    def variance(self, X: Float[Array, "N D"]) -> Float[Array, "K N"]:
        """Each kernel's variance at the rows of `X`."""
        return jnp.stack([kernel.diagonal(X) for kernel in self.kernels])

    def typical_variance(self, Z: Float[Array, "M D"]) -> Float[Array, "K 1"]:
        """The unit in which `jitter` and `beta_floor` are measured."""
        return self.variance(Z).mean(-1, keepdims=True)

    def mean(self, X: Float[Array, "N D"]) -> Float[Array, "_ N"]:
        """The mean at the rows of `X`: one row in all, or one for each latent function."""
        each = [mean(X).T for mean in self.mean_functions]
        # A copy of a mean that has a value for every latent function gives only its own.
        return each[0] if len(each) == 1 else jnp.stack([m[i % len(m)] for i, m in enumerate(each)])


@final
class JointModel(Module):
    """`prior * likelihood`.

    Unless the likelihood's latent functions share a kernel, each gets its own copy of a single
    kernel or mean function, and `prior.kernel` becomes a tuple.

    Args:
        prior: The prior on the latent functions.
        likelihood: How an observation depends on them.
    """

    prior: Prior
    likelihood: AbstractLikelihood

    def __init__(self, prior: Prior | NonTrainable, likelihood: AbstractLikelihood | NonTrainable):
        prior, likelihood = freeze_inside(prior), freeze_inside(likelihood)
        if not isinstance(likelihood, AbstractLikelihood):
            raise TypeError(
                "A prior must be multiplied by a likelihood instance, such as "
                f"dualgp.likelihoods.Gaussian(), but got {likelihood!r}."
            )
        count = likelihood.num_latents
        parts: dict[str, PyTree] = {"kernel": prior.kernel, "mean_function": prior.mean_function}
        for name, part in parts.items():
            if not isinstance(part, tuple):
                parts[name] = part if count == 1 or likelihood.shares_kernel else (part,) * count
            elif len(part) not in (1, count):
                raise ValueError(
                    f"{name} lists {len(part)} entries, but {type(likelihood).__name__} has "
                    f"{count} latent function(s). Give one in all, or one for each."
                )
        self.prior = prior._replace(**parts)
        self.likelihood = likelihood

    def check_columns(self, num_columns: Integer) -> None:
        """Raise unless the kernels and mean functions suit inputs with `num_columns` columns."""
        for part in self.prior.kernels + self.prior.mean_functions:
            part.check_columns(num_columns)
        row, count = jax.ShapeDtypeStruct((1, num_columns), float), self.likelihood.num_latents
        for mean in self.prior.mean_functions:
            if (width := eqx.filter_eval_shape(mean, row).shape[1]) not in (1, count):
                raise ValueError(
                    f"mean_function gives {width} values a row, but the model has {count} latent "
                    "function(s). Give it one value, or one for each."
                )

    def check_offset(self, offset: AnyArray | None) -> None:
        """Raise unless `offset` is None or has a column for each latent function."""
        if offset is not None and offset.shape[1] != self.likelihood.num_latents:
            raise ValueError(
                f"offset has {offset.shape[1]} column(s), but the model has "
                f"{self.likelihood.num_latents} latent function(s). Give one column for each."
            )

    def check_observations(self, data: Dataset) -> None:
        """Raise unless the likelihood could have produced `data`."""
        self.check_offset(data.offset)
        for block in blocks(data.y):
            self.likelihood.check_targets(block.astype(np.float64, copy=False))


def _as_tuple(value: PyTree) -> tuple:
    value = freeze_inside(value)
    return tuple(map(freeze_inside, value if isinstance(value, list | tuple) else [value]))


def _one_or_tuple(name: str, value: object, kind: type) -> PyTree:
    parts = _as_tuple(value)
    if not parts or not all(isinstance(part, kind) for part in parts):
        raise TypeError(
            f"{name} must be an instance of {kind.__name__}, or a list of them, but got {value!r}."
        )
    return parts if isinstance(freeze_inside(value), list | tuple) else parts[0]
