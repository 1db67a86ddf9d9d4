"""Posterior samples that are functions, by pathwise conditioning (Wilson et al., 2020).

A sample is `μ(x) + w(x)'v + r(x)`, with `v ~ q(v)` and `r` the part of a prior draw that the
inducing values do not explain. Only `r` uses random features. Between close inducing inputs it
comes from frequencies too rare to be drawn, so it is rescaled to its exact variance at every `x`.
"""

import functools
from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._data.row_maps import RowMap, once_per_object
from dualgp._data.row_sums import Rows, chunk_size
from dualgp._numerics.arrays import ArrayLike, Integer, Key, bucket_size, require_count
from dualgp._numerics.frames import Names
from dualgp._numerics.jit import compiled
from dualgp._numerics.linalg import matmul, matmul_transposed
from dualgp._numerics.modules import Module
from dualgp._sparse.basis import Basis
from dualgp._sparse.posterior import Posterior, non_negative

DEFAULT_NUM_FEATURES = 1024
_ROUNDING = 1e-14  # A residual variance below this share of the prior's is not worth rescaling.


@final
class FunctionSamples(Module):
    """What `q.sample_functions` returns: fixed functions, to evaluate at any inputs.

    Attributes:
        basis: The hyperparameters, with their factor of `Kzz`.
        features: Each kernel's random features.
        inducing_features: Those at the inducing inputs, whitened, with one for each jitter term.
        feature_weights: Each sample's weights on the features.
        inducing_values: Each sample's draw of `v`.
        input_names: As for `q`.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF(1.0)) * gp.likelihoods.Gaussian(1.0)
        >>> q = gp.variational_families.DualVariationalGaussian(model, [0.0, 1.0])
        >>> functions = q.sample_functions(jax.random.key(0), 4, num_features=64)
        >>> functions([0.1, 0.2, 0.3]).shape
        (4, 3)
    """

    basis: Basis
    features: tuple
    inducing_features: Float[Array, "K M F"]
    feature_weights: Float[Array, "L S F"]
    inducing_values: Float[Array, "L S M"]
    input_names: Names = eqx.field(static=True, default=None)

    def __call__(self, X: ArrayLike) -> Float[Array, "S N *L"]:
        """Every function at every row: `(num_samples, N)`, with a last axis for several latents.

        Args:
            X: `(N, D)` inputs, or `(N,)` for one column. A frame is matched by name.
        """
        return _evaluator(self)(X)


def sample_functions(
    basis: Basis, posterior: Posterior, key: Key, num_samples: Integer, num_features: Integer
) -> FunctionSamples:
    num_samples = require_count("num_samples", num_samples)
    return _draw(basis, posterior, key, num_samples, require_count("num_features", num_features))


@compiled
def _draw(
    basis: Basis, posterior: Posterior, key: Key, num_samples: int, num_features: int
) -> FunctionSamples:
    prior, Z = basis.sparse.prior, basis.sparse.Z
    noise_key, *keys = jax.random.split(key, 1 + len(prior.kernels))
    features = tuple(
        kernel.sample_features(own_key, num_features, Z.shape[1])
        for kernel, own_key in zip(prior.kernels, keys, strict=True)
    )
    jitter = (prior.jitter**0.5 * jnp.sqrt(prior.typical_variance(Z)))[..., None] * jnp.eye(len(Z))[
        None
    ]
    at_inducing = jnp.concatenate([jnp.stack([each(Z) for each in features]), jitter], axis=-1)
    width = at_inducing.shape[-1]
    normal = jax.random.normal(noise_key, (basis.sparse.num_latents, num_samples, width + len(Z)))
    weights, noise = jnp.split(normal, [width], axis=-1)
    values = posterior.mean[:, None] + noise @ posterior.root
    return FunctionSamples(basis, features, basis.factor.inverse @ at_inducing, weights, values)


def _evaluate(samples: FunctionSamples, X: Float[Array, "N D"]) -> Float[Array, "S N *L"]:
    sparse, projection = samples.basis.sparse, samples.basis.project(Rows.at(X))
    features = jnp.stack([each(X) for each in samples.features])
    features = jnp.pad(features, ((0, 0), (0, 0), (0, len(sparse.Z))))
    # The barrier keeps the transpose out of the product, which would then take a slower route.
    by_row = jax.lax.optimization_barrier(projection.whitened.mT)
    unexplained = features - matmul(by_row, samples.inducing_features)
    floor = _ROUNDING * (projection.variance + sparse.prior.typical_variance(sparse.Z))
    ratio = (non_negative(projection.residual) + floor) / (jnp.sum(unexplained**2, -1) + floor)
    residual = jnp.sqrt(ratio)[:, None] * matmul_transposed(samples.feature_weights, unexplained)
    explained = projection.mean[:, None] + samples.inducing_values @ projection.whitened
    return latents_last(explained + residual)


@once_per_object
def _evaluator(samples: FunctionSamples) -> Callable:
    num_latents, num_samples, width = samples.feature_weights.shape
    per_row = len(samples.features) * width + num_latents * num_samples
    chunk = bucket_size(chunk_size(1, per_row))
    row_map = RowMap(_evaluate, samples, chunk, axis=1)
    return functools.partial(row_map.at, samples.basis.sparse.Z.shape[1], samples.input_names)


def latents_last(values: Float[Array, "L ..."]) -> Float[Array, "..."]:
    """Users see the latent axis last, and not at all when there is one latent function."""
    return values[0] if len(values) == 1 else jnp.moveaxis(values, 0, -1)
