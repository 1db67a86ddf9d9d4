"""Gaussian noise."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import paramax

from dualgp.likelihoods.base import AbstractLikelihood
from dualgp.parameters import Learnable, PositiveReal, learnable


class Gaussian(AbstractLikelihood):
    obs_stddev: Learnable = learnable(PositiveReal, "obs_stddev", default=1.0)
    num_outputs: int = eqx.field(static=True, default=1)

    conjugate = True
    log_concave = True

    def log_density(self, y: Any, f: Any) -> Any:
        noise = self.obs_stddev**2
        return -0.5 * (jnp.log(2 * jnp.pi * noise) + (y - f) ** 2 / noise)

    def expected_log_likelihood(self, y: Any, mean: Any, variance: Any) -> Any:
        self = paramax.unwrap(self)
        spread = variance.reshape(-1) / (2 * self.obs_stddev**2)
        return self.log_density(y.reshape(-1), mean.reshape(-1)) - spread
