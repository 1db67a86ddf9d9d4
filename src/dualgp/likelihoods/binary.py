"""Binary outcomes."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from dualgp.likelihoods.base import AbstractLikelihood


class Bernoulli(AbstractLikelihood):
    link: str = eqx.field(static=True, default="probit")
    label_noise: float = eqx.field(static=True, default=0.0)

    def log_density(self, y: Any, f: Any) -> Any:
        log_cdf = jax.scipy.special.log_ndtr if self.link == "probit" else jax.nn.log_sigmoid
        clean = log_cdf((2 * y - 1) * f)
        if self.label_noise:
            return jnp.log(self.label_noise + (1 - 2 * self.label_noise) * jnp.exp(clean))
        return clean
