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
        key: Fixes the noise of a neighbour model's training rows.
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
    key: Array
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
    parts = (
        jnp.stack([each(Z) for each in features]),
        basis.noise_stddev()[:, None] * jnp.eye(len(Z)),
    )
    at_inducing = jnp.concatenate([basis.whiten(part) for part in parts], axis=-1)
    width, root = at_inducing.shape[-1], posterior.root
    shape = basis.sparse.num_latents, num_samples, width + root.shape[1]
    weights, noise = jnp.split(jax.random.normal(noise_key, shape), [width], axis=-1)
    values = posterior.mean[:, None] + noise @ root
    row_key = jax.random.fold_in(noise_key, 1)
    return FunctionSamples(basis, features, at_inducing, weights, values, row_key)


def _evaluate(samples: FunctionSamples, X: Array, near: Array | None = None) -> Array:
    basis, rows = samples.basis, Rows.at(X).with_state(near)
    sparse, projection = basis.sparse, basis.project(rows)
    features = basis.filtered(
        lambda X: jnp.stack([each(X) for each in samples.features]), rows, projection
    )
    features = jnp.pad(features, ((0, 0), (0, 0), (0, len(sparse.Z))))
    # The barrier keeps the transpose out of the product, which would then take a slower route.
    by_row = jax.lax.optimization_barrier(projection.whitened.mT)
    unexplained = features - matmul(by_row, samples.inducing_features)
    noise, noise_variance = basis.row_noise(
        samples.key, samples.inducing_values.shape[1], projection
    )
    floor = _ROUNDING * (projection.variance + sparse.prior.typical_variance(sparse.Z))
    wanted = non_negative(projection.residual - noise_variance) + floor
    ratio = wanted / (jnp.sum(unexplained**2, -1) + floor)
    residual = jnp.sqrt(ratio)[:, None] * matmul_transposed(samples.feature_weights, unexplained)
    explained = projection.mean[:, None] + samples.inducing_values @ projection.whitened
    return latents_last(explained + residual + noise)


@once_per_object
def _evaluator(samples: FunctionSamples) -> Callable:
    num_latents, num_samples, width = samples.feature_weights.shape
    per_row = len(samples.features) * width + num_latents * num_samples
    chunk = bucket_size(chunk_size(1, per_row * (1 + samples.basis.num_neighbours)))
    row_map = RowMap(_evaluate, samples, chunk, axis=1, per_call=per_call(samples.basis, chunk))
    return at_inputs(row_map, samples.basis, samples.input_names)


def per_call(basis: Basis, chunk: int) -> int:
    """A search for neighbours has a fixed cost, so it takes many chunks of rows at a time."""
    return 2**11 if basis.num_neighbours else chunk


def at_inputs(row_map: RowMap, basis: Basis, names: Names) -> Callable:
    """`row_map` on a user's inputs, and on their neighbours if `basis` has any."""
    locate = None if type(basis).locate is Basis.locate else basis.locate
    return functools.partial(row_map.at, basis.sparse.Z.shape[1], names, locate)


def latents_last(values: Float[Array, "L ..."]) -> Float[Array, "..."]:
    """Users see the latent axis last, and not at all when there is one latent function."""
    return values[0] if len(values) == 1 else jnp.moveaxis(values, 0, -1)
