"""What EP is measured against: Laplace's approximation, a grid, and importance sampling."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.interpolate import CubicSpline
from scipy.special import log_softmax, ndtri
from scipy.stats import chi2, qmc

from dualgp.reference.gaussian import Factor, Gaussian, tail_probabilities, triangular_root
from dualgp.reference.model import ArrayLike, Model, build_model, curvature, score


def laplace_logit(
    successes: ArrayLike,
    trials: ArrayLike,
    design: ArrayLike,
    *,
    prior_mean: ArrayLike | None = None,
    prior_covariance: ArrayLike | None = None,
) -> Gaussian:
    """The Gaussian at the posterior's mode, with the posterior's curvature there.

    Args:
        successes: The number of successes in each row.
        trials: The number of trials in each row, or one number for all.
        design: `(rows, coefficients)`, with a column of ones for an intercept.
        prior_mean: One number, or one for each column. The default is zero.
        prior_covariance: A variance, one for each column, or a matrix. The default is a flat prior.
    """
    return laplace(build_model(successes, trials, design, prior_mean, prior_covariance))


@np.errstate(under="ignore")
def laplace(model: Model) -> Gaussian:
    """Newton's method, halving any step that overshoots to a lower density."""

    def gradient(beta: np.ndarray) -> np.ndarray:
        prior = model.prior_root @ (beta - model.prior_mean) @ model.prior_root
        return score(model.successes, model.trials, model.design @ beta) @ model.design - prior

    mode = np.zeros(model.design.shape[1])
    for _ in range(200):
        root = np.sqrt(curvature(model.trials, model.design @ mode))[:, None] * model.design
        scale = (model.prior * Factor(root, np.zeros_like(mode))).normalise().scale
        whitened_step = gradient(mode) @ scale
        if np.linalg.norm(whitened_step) < 1e-10:
            break
        step, height = scale @ whitened_step, model.log_density(mode)
        while gradient(mode + step) @ step < 0 and model.log_density(mode + step) < height:
            step /= 2
        mode = mode + step
    return Gaussian(mode, scale)


@dataclass(frozen=True)
class GridPosterior:
    """The posterior of two coefficients on a grid that is sheared to follow their correlation.

    Draw it with `plt.contour(*grid.coordinates, grid.density, grid.contour_levels())`.

    Attributes:
        coordinates: The two coefficients' values at each point.
        log_density: The normalised log density there.
        best_gaussian: The Gaussian with the exact mean and covariance, which no Gaussian beats in
            KL divergence.
        marginals: For each coefficient, its values and its marginal density at them.
    """

    coordinates: Float[np.ndarray, "2 G G"]
    log_density: Float[np.ndarray, "G G"]
    best_gaussian: Gaussian
    marginals: tuple[Float[np.ndarray, "2 _"], ...]

    @property
    def mean(self) -> Float[np.ndarray, "2"]:
        """The exact posterior mean."""
        return self.best_gaussian.mean

    @property
    def covariance(self) -> Float[np.ndarray, "2 2"]:
        """The exact posterior covariance."""
        return self.best_gaussian.covariance

    @property
    @np.errstate(under="ignore")
    def density(self) -> Float[np.ndarray, "G G"]:
        """The density at `coordinates`."""
        return np.exp(self.log_density)

    @np.errstate(under="ignore")
    def interval(self, level: float = 0.95) -> Float[np.ndarray, "2 2"]:
        """Each coefficient's equal-tailed interval, as a row (lower, upper).

        Args:
            level: The probability inside it.
        """
        ends = []
        for values, density in self.marginals:
            fine = np.linspace(values[0], values[-1], 50 * len(values))
            cumulative = CubicSpline(values, density).antiderivative()(fine)
            ends.append(np.interp(tail_probabilities(level), cumulative, fine))
        return np.array(ends)

    @np.errstate(under="ignore")
    def contour_levels(self, masses: ArrayLike = (0.5, 0.8, 0.95)) -> Float[np.ndarray, " L"]:
        """The densities, in ascending order, whose contours enclose given shares of the mass.

        Args:
            masses: Those shares.
        """
        outside = [2 * tail_probabilities(float(mass))[0] for mass in np.atleast_1d(masses)]
        density = np.sort(self.density, axis=None)
        return np.sort(np.interp(outside, density.cumsum() / density.sum(), density))

    @np.errstate(under="ignore")
    def kl_divergence(self, gaussian: Gaussian) -> float:
        """KL(posterior ‖ gaussian), in nats.

        Args:
            gaussian: An approximation, such as `ep_logit(...).posterior`.
        """
        log_ratio = self.log_density - gaussian.log_density(np.moveaxis(self.coordinates, 0, -1))
        return float(np.average(log_ratio, weights=self.density))


def exact_logit(
    successes: ArrayLike,
    trials: ArrayLike,
    design: ArrayLike,
    *,
    prior_mean: ArrayLike | None = None,
    prior_covariance: ArrayLike | None = None,
) -> GridPosterior:
    """The posterior of two coefficients by quadrature, on a grid that sizes itself.

    Args:
        successes: The number of successes in each row.
        trials: The number of trials in each row, or one number for all.
        design: `(rows, coefficients)`, with a column of ones for an intercept.
        prior_mean: One number, or one for each column. The default is zero.
        prior_covariance: A variance, one for each column, or a matrix. The default is a flat prior.
    """
    return on_grid(build_model(successes, trials, design, prior_mean, prior_covariance))


@np.errstate(under="ignore")
def on_grid(model: Model) -> GridPosterior:
    if model.design.shape[1] != 2:
        raise ValueError(
            f"The grid needs a design with 2 columns, but it has {model.design.shape[1]}. For "
            "more, use ep_logit(...).skewed_interval()."
        )
    guess = laplace(model)
    for _ in range(3):
        guess = _grid_moments(*_cover(model, guess, axis=0, size=65))
    marginals: tuple = ()
    for axis in range(2):
        points, log_mass = _resolve(model, guess, axis)
        values = points[:, 0, axis]
        spacing = (values[-1] - values[0]) / (len(values) - 1)
        marginals += (np.array([values, np.exp(log_mass).sum(axis=1) / spacing]),)
    cell = abs(np.linalg.det([points[1, 0] - points[0, 0], points[0, 1] - points[0, 0]]))
    moments = _grid_moments(points, log_mass)
    return GridPosterior(np.moveaxis(points, -1, 0), log_mass - np.log(cell), moments, marginals)


def _cover(model: Model, guess: Gaussian, axis: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and their log masses, with coefficient `axis` constant along each row of the grid."""
    order = [axis, 1 - axis]
    root = triangular_root(guess.scale[order].T)[:, order]
    bounds = np.array([[-8.0, 8.0], [-8.0, 8.0]])
    while True:
        sides = np.meshgrid(*(np.linspace(low, high, size) for low, high in bounds), indexing="ij")
        points = guess.mean + np.stack(sides, axis=-1) @ root
        log_mass = log_softmax(model.log_density(points))
        edges = np.array([log_mass[[0, -1]], log_mass.T[[0, -1]]]).max(axis=-1)
        too_near = edges > log_mass.max() - 25
        if not too_near.any():
            return points, log_mass
        bounds[too_near] *= 1.5


def _resolve(model: Model, guess: Gaussian, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Refine the grid until dropping every other point hardly moves its moments."""
    for size in (201, 401, 801, 1601):
        points, log_mass = _cover(model, guess, axis, size)
        fine, coarse = (_grid_moments(points[::k, ::k], log_mass[::k, ::k]) for k in (1, 2))
        moved = np.column_stack([fine.mean - coarse.mean, fine.scale - coarse.scale])
        if np.abs(np.linalg.solve(fine.scale, moved)).max() < 1e-3:
            return points, log_mass
    raise ValueError(
        "The posterior has an edge too sharp for a 1601 × 1601 grid, as separated data under a "
        "very wide prior do. Pass a smaller prior_covariance."
    )


def _grid_moments(points: np.ndarray, log_mass: np.ndarray) -> Gaussian:
    points, mass = points.reshape(-1, 2), np.exp(log_softmax(log_mass)).ravel()
    mean = mass @ points
    # Reversing the columns before and after QR gives an upper-triangular scale.
    root = triangular_root(np.sqrt(mass)[:, None] * (points - mean)[:, ::-1])
    return Gaussian(mean, root.T[::-1, ::-1])


@np.errstate(under="ignore")
def sampled_interval(model: Model, proposal: Gaussian, level: float) -> Float[np.ndarray, "P 2"]:
    """Equal-tailed intervals, by importance sampling from a Student t shaped like `proposal`.

    A log-concave posterior's tails are lighter than the t's, so the weights are bounded.
    """
    tails, size, freedom = tail_probabilities(level), len(proposal.mean), 5
    uniform = qmc.Sobol(size + 1, bits=52, seed=0).random_base2(16)
    whitened = ndtri(uniform[:, 1:]) / np.sqrt(chi2.ppf(uniform[:, :1], freedom) / freedom)
    draws = proposal.mean + whitened @ proposal.scale.T
    log_proposal = -(freedom + size) / 2 * np.log1p((whitened**2).sum(axis=1) / freedom)
    weights = np.exp(log_softmax(model.log_density(draws) - log_proposal))
    if (effective := 1 / (weights @ weights)) < 1000:
        raise ValueError(
            f"The posterior is too far from Gaussian for importance sampling: {len(weights)} draws "
            f"count as {effective:.0f}. Use a tighter prior_covariance, or MCMC."
        )
    return np.quantile(draws, tails, axis=0, weights=weights, method="inverted_cdf").T
