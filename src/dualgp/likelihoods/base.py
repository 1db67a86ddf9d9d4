"""The interface of a likelihood, and what follows from its log density alone."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax


class AbstractLikelihood(eqx.Module):
    """An observation model p(y | f)."""

    num_latents = 1
    num_target_columns = 1
    shares_kernel = True
    conjugate = False
    log_concave = False

    @abc.abstractmethod
    def log_density(self, y: Any, f: Any) -> Any: ...

    def trust_radius(self, prior_stddev: Any) -> Any:
        return jnp.inf

    def check_targets(self, y: Any) -> None:
        return None

    def _at_nodes(self, y: Any, mean: Any, variance: Any) -> Any:
        nodes, weights = np.polynomial.hermite_e.hermegauss(40)
        f = mean.reshape(-1, 1) + jnp.sqrt(variance.reshape(-1, 1) + 1e-12) * nodes
        density = jax.vmap(jax.vmap(paramax.unwrap(self).log_density, (None, 0)))
        return density(y.reshape(-1), f), weights / weights.sum()

    def expected_log_likelihood(self, y: Any, mean: Any, variance: Any) -> Any:
        values, weights = self._at_nodes(y, mean, variance)
        return values @ weights

    def log_tilted(self, y: Any, mean: Any, variance: Any, power: Any = 1.0) -> Any:
        values, weights = self._at_nodes(y, mean, variance)
        return jax.nn.logsumexp(power * values + np.log(weights), axis=1)
