"""What a likelihood needs to know about the latent function at some inputs."""

from typing import Protocol, final, runtime_checkable

from jaxtyping import Array, Float

from dualgp._numerics.arrays import ArrayLike
from dualgp._numerics.modules import Module


@runtime_checkable
class SupportsMoments(Protocol):
    """Anything that has the latent mean and variance of each row, as `q(X)` does."""

    @property
    def mean(self) -> ArrayLike: ...
    @property
    def variance(self) -> ArrayLike: ...


@final
class Marginals(Module):
    """Independent Gaussians: `(N,)` arrays for one latent function, and `(N, L)` for several.

    Args:
        mean: The latent mean of each row.
        variance: The latent variance of each row.
    """

    mean: Float[Array, "N *L"]
    variance: Float[Array, "N *L"]
