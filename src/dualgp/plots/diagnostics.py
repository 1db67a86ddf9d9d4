"""How training went, and whether the predictions can be trusted."""

from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import PyTree
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import ArrayLike, as_float
from dualgp.explanations.views import Checked, Explained, viewing
from dualgp.likelihoods import Binomial, Predictive
from dualgp.plots.common import SEED, axes_or_new, literal, num_classes, with_legend


def history(losses: ArrayLike | Mapping, *, ax: Axes | None = None) -> Axes:
    """Training curves.

    A steep start is cut off, and its value is given in the legend. Later spikes never are.

    Args:
        losses: One history, or a dict of them by name.
        ax: Where to draw.

    Example:
        >>> import dualgp as gp
        >>> gp.plots.history({"Adam": [9.0, 4.0, 3.0], "L-BFGS": [9.0, 3.0]}).get_ylabel()
        'Loss'
    """
    named = losses if isinstance(losses, Mapping) else {"Loss": losses}
    curves = {name: np.asarray(as_float("losses", curve)) for name, curve in named.items()}
    if not curves or any(c.ndim != 1 or not np.isfinite(c).any() for c in curves.values()):
        raise ValueError(
            "losses must be a vector with a finite value, or a dict of them, but has shapes "
            f"{[curve.shape for curve in curves.values()]}."
        )
    finite = [curve[np.isfinite(curve)] for curve in curves.values()]
    low = min(curve.min() for curve in finite)
    spread = max(curve[len(curve) // 10 :].max() for curve in finite) - low
    spread = max(spread, 0.003 * abs(low))  # A settled run should look flat, not magnified.
    top = low + 3 * spread if spread > 0 else np.inf
    ax = axes_or_new(ax)
    for (name, curve), values in zip(curves.items(), finite, strict=True):
        note = f" (peaks at {values.max():.4g}, off the top)" if values.max() > top else ""
        ax.plot(curve, lw=1, marker="." if len(curve) < 50 else "", label=literal(name) + note)
    if any(values.max() > top for values in finite):
        ax.set_ylim(low - 0.15 * spread, top)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.set(xlabel="Iteration", ylabel="Loss")
    return with_legend(ax)


def calibration(
    q: Explained,
    data: Dataset | tuple,
    *,
    left_out: bool = False,
    label: object = "Model",
    ax: Axes | None = None,
) -> Axes:
    """How often held-out `data` does what `q` predicts; a calibrated model is on the diagonal.

    For classes this is a reliability diagram in ten bins of equal size. Otherwise it is the
    coverage of each central interval. Bars and bands show 95% sampling error.

    Args:
        q: Any fitted model, or a fitted estimator.
        data: Rows that it was not trained on. An estimator's are a tuple such as `(X, y)`.
        left_out: `data` is the training data instead, and each row is predicted without itself.
        label: Its legend entry, for comparing several models on one `ax`.
        ax: Where to draw.
    """
    with viewing(q, data) as view:
        return _calibration(view.checked(left_out=left_out), view.model.likelihood, label, ax)


def _calibration(checked: Checked, likelihood: object, label: object, ax: Axes | None) -> Axes:
    predictive, y, weights, _ = checked
    ax = axes_or_new(ax)
    if not any(line.get_label() == "Calibrated" for line in ax.lines):
        ax.plot([0, 1], [0, 1], color="0.5", linestyle="--", lw=1, label="Calibrated")
    draw = _reliability if num_classes(likelihood) else _coverage
    outcomes = y[:, :1] if isinstance(likelihood, Binomial) else y
    draw(ax, predictive, outcomes, weights, literal(label))
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    ax.legend(loc="upper left", frameon=False, fontsize="small")
    return ax


def _reliability(
    ax: Axes, predicted: Predictive, y: np.ndarray, weights: np.ndarray, label: str
) -> None:
    probs, y = np.asarray(predicted.probs), y[:, 0]
    if probs.shape[1] == 2:
        stated, happened = probs[:, 1], y == 1
        ax.set(xlabel="Predicted probability of class 1", ylabel="Share in class 1")
    else:
        stated, happened = probs.max(axis=1), probs.argmax(axis=1) == y
        ax.set(xlabel="Predicted probability of the likeliest class", ylabel="Share correct")
    edges = np.quantile(stated, np.arange(1, 10) / 10, weights=weights, method="inverted_cdf")
    bins = np.searchsorted(edges, stated)
    groups = [(bins == index) * weights for index in np.unique(bins[weights > 0])]
    centres = [np.average(stated, weights=group) for group in groups]
    share, lower, upper = np.transpose([_share(happened, group) for group in groups])
    errors = np.abs([share - lower, upper - share])
    ax.errorbar(centres, share, errors, marker="o", ms=4, lw=1.2, elinewidth=0.8, label=label)


def _coverage(ax: Axes, predicted: PyTree, y: np.ndarray, weights: np.ndarray, label: str) -> None:
    # The rank of y among its own draws, with ties broken at random, is exactly uniform for a
    # calibrated model. Whole-number intervals would over-cover, and look too wide.
    rounds, size = 4, 25
    below, tied = np.zeros((2, *y.shape))
    for seed in range(SEED, SEED + rounds):
        draws = np.asarray(predicted.sample(jax.random.key(seed), size)).reshape(-1, *y.shape)
        below += (draws < y).sum(axis=0)
        tied += (draws == y).sum(axis=0)
    rank = (below + np.random.default_rng(SEED).random(y.shape) * (tied + 1)) / (rounds * size + 1)
    levels, counted = np.linspace(0, 1, 41), weights[:, None] * ~np.isnan(y)
    inside = (np.abs(2 * rank - 1) <= level for level in levels)
    share, lower, upper = np.transpose([_share(hits, counted) for hits in inside])
    (line,) = ax.plot(levels, share, label=label)
    ax.fill_between(levels, lower, upper, color=line.get_color(), alpha=0.22, lw=0)
    ax.set(xlabel="Probability of the central interval", ylabel="Share of y inside")


def _share(hits: np.ndarray, weights: np.ndarray) -> tuple:
    """A weighted proportion with Wilson's 95% interval, where a weight counts observations."""
    share, pull = np.average(hits, weights=weights), ndtri(0.975) ** 2 / weights.sum()
    reach = np.sqrt(pull * max(share * (1 - share), 0) + pull**2 / 4)
    return share, (share + pull / 2 - reach) / (1 + pull), (share + pull / 2 + reach) / (1 + pull)
