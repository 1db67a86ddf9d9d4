"""What a likelihood needs to know about the latent function at some inputs."""

import equinox as eqx
from jaxtyping import Array, Float


class Marginals(eqx.Module):
    """Independent Gaussians: `(N,)` arrays for one latent function, and `(N, L)` for several."""

    mean: Float[Array, "N *L"]
    variance: Float[Array, "N *L"]
