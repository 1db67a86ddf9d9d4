"""Partial dependence (Friedman, 2001) with its uncertainty, and total effects (Jansen, 1999)."""

import contextlib
import dataclasses

import jax
import numpy as np
from jaxtyping import Float

from dualgp._data.tables import spans
from dualgp.explanations.views import AbstractView, Columns, Explained, Name, viewing
from dualgp.row_posteriors import NeighbourPosterior

_POINTS, _POINTS_ALONE = 40, 400  # Along a column: among others, and when it is the only one.
_ROWS, _LEAST_ROWS = 48, 8  # Their joint covariance at 40 values must be quick to form.
_DRAWS = 256  # A band is then good to about 5%.
_RANKED_ROWS = 512


@dataclasses.dataclass(frozen=True)
class Effect:
    """What `effect` returns.

    Attributes:
        name: The column's, or else its position.
        values: Of the column: numbers, dates or levels.
        mean: The effect at each.
        stddev: Its posterior standard deviation.
    """

    name: Name
    values: np.ndarray
    mean: Float[np.ndarray, " T"]
    stddev: Float[np.ndarray, " T"]


def effect(
    model: Explained,
    data: object,
    column: Name,
    *,
    values: object = None,
    output: Name | None = None,
) -> Effect:
    """What setting one column does to the latent function, on average over the rows of `data`.

    The curve is relative to those rows as they are, so its band leaves out doubt about the
    overall level. It is in the units of y, or on the scale of the link if there is one.

    Args:
        model: Any fitted model, or a fitted estimator.
        data: A table of inputs, or a `Dataset`. `None` will do for an exact or a neighbour model.
        column: Its name or position.
        values: Where to evaluate it. By default they span the column, or are its commonest levels.
        output: The name or position of an output, class or latent function. By default the first.

    Example:
        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> X = np.random.default_rng(0).uniform(-1, 1, (60, 2))
        >>> data = gp.Dataset(X, 3 * X[:, 0] + np.sin(3 * X[:, 1]))
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian()
        >>> q, _ = gp.fit_exact(model=model, train_data=data, verbose=False)
        >>> print(np.diff(gp.effect(q, data, 0, values=[-0.5, 0.5]).mean).round(2))
        [3.]
    """
    with viewing(model, data) as view:
        return effect_in(view, column, values, output)


def effect_in(view: AbstractView, column: Name, values: object, output: Name | None) -> Effect:
    index, (latent, unit) = view.position(column), view.latent(output)
    size = _POINTS_ALONE if len(view.names) == 1 else _POINTS
    grid = view.grid(index, size) if values is None else view.read(index, values)
    rows = view.sample(max(_LEAST_ROWS, int(_ROWS / view.model.likelihood.num_latents**0.5)))

    def at(values: np.ndarray) -> Float[np.ndarray, "2 T"]:
        """The rows as they are come first, and then once for each of `values`."""
        count, columns = len(rows[0]), [np.tile(own, 1 + len(values)) for own in rows]
        columns[index] = np.concatenate([rows[index], values.repeat(count)])
        X, places = np.unique(view.inputs(columns, latent), axis=0, return_inverse=True)
        shares = np.stack([np.bincount(own, None, len(X)) for own in places.reshape(-1, count)])
        contrasts = (shares[1:] - shares[0]) / count
        mean = contrasts @ view.own(view.model.marginals(X)[0], latent)
        return np.stack([mean, np.sqrt(_variances(view, X, contrasts, latent))])

    mean, stddev = np.hstack([at(grid[span]) for span in spans(len(grid), size)])
    return Effect(view.names[index], grid, unit * mean, abs(unit) * stddev)


def _variances(view: AbstractView, X: np.ndarray, contrasts: np.ndarray, latent: int) -> np.ndarray:
    # The joint covariance of a neighbour model costs the square of all these rows' neighbours.
    if isinstance(view.model, NeighbourPosterior):
        with contextlib.suppress(NotImplementedError):  # Not every kernel can be sampled.
            key = jax.random.key(0, impl="threefry2x32")
            draws = view.model.sample_functions(key, _DRAWS, num_features=_DRAWS)(X)
            return np.var(view.own(draws, latent) @ contrasts.T, axis=0, ddof=1)
    covariance = view.own(view.model(X).covariance(), latent, axis=0)
    return np.sum(contrasts @ covariance * contrasts, axis=1).clip(0)


def importance(model: Explained, data: object = None) -> dict[Name, float]:
    """Each column's share in the variance of the latent mean, largest first.

    It is half the mean squared change when the column is shuffled, over the variance. An
    interaction counts for each of its columns, so the shares can add up to more than 1. They are
    averaged over any outputs or classes.

    Args:
        model: Any fitted model, or a fitted estimator.
        data: As for `effect`.

    Example:
        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> X = np.random.default_rng(0).uniform(-1, 1, (60, 3))
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian()
        >>> q, _ = gp.fit_exact(model=model, train_data=gp.Dataset(X, X @ [1, 0, 2]), verbose=False)
        >>> list(gp.importance(q))
        [2, 0, 1]
    """
    with viewing(model, data) as view:
        columns, order = (
            view.sample(_RANKED_ROWS),
            np.random.default_rng(0).permutation(_RANKED_ROWS),
        )
        served, likelihood = view.model.condition(), view.model.likelihood

        def means(columns: Columns) -> np.ndarray:
            latents = range(len(view.units) // likelihood.num_latents)
            found = np.column_stack([served.marginals(view.inputs(columns, i))[0] for i in latents])
            return found if likelihood.noise_field is None else found[:, : len(view.outputs)]

        plain, shares = means(columns), {}
        totals = np.where(plain.var(0) > 0, 2 * plain.var(0), 1.0)
        for i, name in enumerate(view.names):
            shuffled = [own[order] if j == i else own for j, own in enumerate(columns)]
            shares[name] = float(np.mean((means(shuffled) - plain) ** 2 / totals))
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))
