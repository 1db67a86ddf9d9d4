"""Gaussians over the coefficients: by their moments to report, and as factors to multiply."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri


def tail_probabilities(level: float) -> Float[np.ndarray, "2"]:
    """The cumulative probabilities at the two ends of a central interval."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but got {level}.")
    return np.array([1 - level, 1 + level]) / 2


def triangular_root(matrix: np.ndarray) -> np.ndarray:
    """The upper Cholesky factor of `matrix.T @ matrix`, without forming that product."""
    root = np.asarray(np.linalg.qr(matrix, mode="r"))
    return np.copysign(1, np.diag(root))[:, None] * root


@dataclass(frozen=True)
class Gaussian:
    """`mean + scale @ z` for standard normal `z`, where `scale` is upper triangular.

    Attributes:
        mean: One entry for each coefficient.
        scale: A square root of the covariance.
    """

    mean: Float[np.ndarray, " P"]
    scale: Float[np.ndarray, "P P"]

    @property
    def covariance(self) -> Float[np.ndarray, "P P"]:
        """`scale @ scale.T`."""
        return self.scale @ self.scale.T

    @property
    def stddev(self) -> Float[np.ndarray, " P"]:
        """Each coefficient's standard deviation."""
        return np.linalg.norm(self.scale, axis=1)

    def interval(self, level: float = 0.95) -> Float[np.ndarray, "P 2"]:
        """Each coefficient's symmetric interval, as a row (lower, upper).

        Args:
            level: The probability inside it.
        """
        return self.mean[:, None] + np.outer(self.stddev, ndtri(tail_probabilities(level)))

    def ellipse(self, level: float = 0.95) -> Float[np.ndarray, "2 201"]:
        """A closed curve, for `plt.plot(*gaussian.ellipse())`.

        Args:
            level: The probability inside it.
        """
        if len(self.mean) != 2:
            raise ValueError(f"An ellipse needs 2 coefficients, but there are {len(self.mean)}.")
        radius = np.sqrt(-2 * np.log(2 * tail_probabilities(level)[0]))
        angle = np.linspace(0, 2 * np.pi, 201)
        return self.mean[:, None] + radius * self.scale @ [np.cos(angle), np.sin(angle)]

    def log_density(self, points: Float[np.ndarray, "*batch P"]) -> Float[np.ndarray, "*batch"]:
        """The normalised log density.

        Args:
            points: Coefficients, on the last axis.
        """
        whitened = (points - self.mean) @ np.linalg.inv(self.scale).T
        log_normaliser = np.log(np.sqrt(2 * np.pi) * np.diag(self.scale)).sum()
        return np.asarray(-(whitened**2).sum(axis=-1) / 2 - log_normaliser)


@dataclass(frozen=True)
class Factor:
    """`exp(shift @ β - β @ precision @ β / 2)`, which need not be normalisable.

    The precision is held as `root.T @ root`. Forming it would square the design's condition
    number, which an uncentred column such as a timestamp cannot afford.
    """

    root: Float[np.ndarray, "K P"]
    shift: Float[np.ndarray, " P"]

    def __mul__(self, other: "Factor") -> "Factor":
        """Natural parameters add."""
        return Factor(triangular_root(np.vstack([self.root, other.root])), self.shift + other.shift)

    @property
    def precision(self) -> Float[np.ndarray, "P P"]:
        return self.root.T @ self.root

    def normalise(self) -> Gaussian:
        """The moments of a product of factors; `LinAlgError` if it is improper."""
        scale = np.linalg.inv(self.root)
        return Gaussian(scale @ (self.shift @ scale), scale)
