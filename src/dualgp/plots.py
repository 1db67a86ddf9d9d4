"""Pictures of fits, training and calibration. Each draws on `ax` or a new one, and returns it."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from scipy.special import ndtri

from dualgp import likelihoods
from dualgp.arrays import ArrayLike, as_float, check_inputs, require, require_count
from dualgp.distributions import Marginals
from dualgp.objectives import check_model_and_data, require_family
from dualgp.reference import EPResult, exact_logit

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgba_array
    from matplotlib.ticker import MaxNLocator
    from matplotlib.transforms import ScaledTranslation
except ImportError as error:
    raise ImportError(
        "dualgp.plots needs matplotlib, which comes with the extra 'plot'. In dualgp's source "
        'folder, run: pip install ".[plot]"'
    ) from error

__all__ = ["calibration", "ep_ellipse", "fit", "history", "surface"]

_MOST_POINTS = 5000
_SEED = 741_852_963  # A common seed would repeat the draws that simulated a user's data.
_INDUCING = {"color": "black", "linestyle": "", "label": "Inducing inputs"}


def fit(
    q: Any,
    data: Any = None,
    *,
    X: ArrayLike = None,
    level: ArrayLike = 0.95,
    latent: bool = False,
    names: Any = None,
    ax: Any = None,
) -> Axes:
    """A model of one input column: its predictive mean and interval, data and inducing inputs.

    Args:
        q: A variational family.
        data: A `Dataset` to draw under the fit.
        X: Where to predict. The default spans the data, or else the inducing inputs.
        level: The probability inside the band.
        latent: Draw the latent functions instead, which needs nothing from the likelihood.
        names: One for each class, output or latent function.
        ax: Where to draw.
    """
    Z, likelihood = _inducing_inputs(q, data, 1), q.model.likelihood
    if X is None:
        low, high = _spans(Z, data)[0]
        x = np.linspace(low, high, 400)
    else:
        x = np.sort(np.asarray(check_inputs("X", X, 1))[:, 0])
    level = _probabilities("level", level).item()
    classes = 0 if latent else _num_classes(likelihood)
    curves, band, quantity = _curves(q, x, data, level, latent)
    names = _names(names, max(classes, len(curves)), "Class" if classes else "Latent" * latent)
    points = None if data is None or latent else _points(likelihood, data)
    ax, colours = _axes(ax), _colours(len(curves))
    alone = len(curves) == 1
    for k, (curve, colour) in enumerate(zip(curves, colours, strict=True)):
        ax.plot(x, curve, color=colour, label="Mean" if alone else names[k], zorder=3)
        if band is not None:
            label = f"{100 * level:g}% {band[2]}" if k == 0 else None
            ax.fill_between(x, band[0][k], band[1][k], color=colour, alpha=0.22, lw=0, label=label)
    if points is not None:
        inputs, y, label = points
        style = {"s": 9, "alpha": 0.5, "lw": 0, "zorder": 2}
        if classes > 2:  # A strip for each class, above the probabilities.
            height = 1.04 + 0.16 * y[:, 0] / classes
            ax.scatter(inputs, height, c=colours[y[:, 0].astype(int)], label=label, **style)
        else:
            for k, column in enumerate(y.T):
                colour = "0.25" if alone else colours[k]
                ax.scatter(inputs, column, color=colour, label=None if k else label, **style)
    if quantity == "Probability":
        ax.update_datalim([(x[0], 0), (x[0], 1)])
        ax.set_yticks(np.linspace(0, 1, 6))
    limits = np.add([x[0], x[-1]], 0 if x[-1] > x[0] else [-1, 1])
    ax.plot(
        Z, np.full(len(Z), 0.015), marker="^", ms=4, transform=ax.get_xaxis_transform(), **_INDUCING
    )
    ax.margins(y=0.07)
    ax.set(xlim=limits, xlabel="x", ylabel=f"P({names[1]})" if classes == 2 else quantity)
    return _with_legend(ax)


def _curves(q: Any, x: Any, data: Any, level: float, latent: bool) -> tuple:
    """The curves `(K, N)`, their band `(lower, upper, meaning)` if any, and the axis label."""
    likelihood = q.model.likelihood
    marginals = Marginals(*q.marginals(x))
    mean, variance = np.asarray(marginals.mean), np.asarray(marginals.variance)
    reach = ndtri((1 + level) / 2) * np.sqrt(variance)
    if latent:
        return _rows(mean), (_rows(mean - reach), _rows(mean + reach), "interval of f"), "f"
    predictive = likelihood(marginals)
    if _num_classes(likelihood) > 2:
        return _rows(predictive.probs), None, "Probability"
    quantity = _quantity(likelihood, data)
    if quantity == "y":
        lower, upper = map(_rows, predictive.interval(level))
        return _rows(predictive.mean), (lower, upper, "predictive interval"), quantity
    curve = _rows(_expected(predictive))[-1:]
    if likelihood.num_latents == 2:  # Two softmax classes depend on the difference alone.
        reach = np.outer(np.linalg.norm(reach, axis=1), [0, 1])
    # New labels would fill 0 to 1, and new counts depend on their exposure. These means rise with
    # f, so its quantiles give theirs.
    certain = jax.device_put([(f, 0 * variance) for f in (mean - reach, mean + reach)])
    ends = (likelihood(Marginals(*end)) for end in certain)
    lower, upper = (_rows(_expected(end))[-1:] for end in ends)
    return curve, (lower, upper, f"interval of the {quantity.lower()}"), quantity


def surface(
    q: Any, data: Any = None, *, output: Any = None, names: Any = None, ax: Any = None
) -> Axes:
    """A model of two input columns: its class probabilities or predictive mean.

    Args:
        q: A variational family.
        data: A `Dataset` to draw on top.
        output: The class or output to show. By default, several classes each colour the region
            where they are likeliest, more strongly where they are more certain.
        names: One for each class or output.
        ax: Where to draw.
    """
    Z, likelihood = _inducing_inputs(q, data, 2), q.model.likelihood
    spans, classes = _spans(Z, data), _num_classes(likelihood)
    grid = np.meshgrid(*(np.linspace(low, high, 120) for low, high in spans))
    values = _rows(_expected(q.predict_y(np.column_stack([axis.ravel() for axis in grid]))))
    values = values.reshape(-1, *grid[0].shape)
    names, colours = _names(names, len(values), "Class" * bool(classes)), _colours(len(values))
    shown = require_count("output", int(classes == 2) if output is None else output, minimum=0)
    require("output", shown, shown < len(values), f"below {len(values)}")
    inputs, y, label = (None, None, "") if data is None else _points(likelihood, data)
    ax = _axes(ax)
    dots = {"s": 16, "edgecolors": "white", "linewidths": 0.4, "zorder": 3}
    if classes > 2 and output is None:
        strength = (values.max(axis=0) * classes - 1) / (classes - 1)
        image = 1 - 0.6 * strength[..., None] * (1 - colours[values.argmax(axis=0), :3])
        ax.imshow(image.clip(0, 1), origin="lower", extent=spans.ravel(), aspect="auto")
        for k in np.unique(values.argmax(axis=0)):
            _boundary(ax, grid, values[k] - np.delete(values, k, axis=0).max(axis=0))
    elif classes:
        tints = 1 - 0.6 * (1 - colours)
        shades = ([tints[1 - shown]] if classes == 2 else []) + ["white", tints[shown]]
        cmap = LinearSegmentedColormap.from_list("probability", shades)
        filled = ax.contourf(*grid, values[shown].clip(0, 1), np.linspace(0, 1, 21), cmap=cmap)
        ax.figure.colorbar(filled, ax=ax, label=f"P({names[shown]})", ticks=np.linspace(0, 1, 5))
        _boundary(ax, grid, values[shown] - 0.5)
    else:
        scale = Normalize(*np.nanquantile(values[shown], [0, 1]))
        filled = ax.pcolormesh(*grid, values[shown], norm=scale, shading="gouraud", rasterized=True)
        quantity = names[shown] if len(values) > 1 else _quantity(likelihood, data)
        ax.figure.colorbar(filled, ax=ax, label=f"{quantity} (predictive mean)")
        if data is not None:
            ax.scatter(*inputs.T, c=y[:, shown], norm=scale, label=label, **dots)
    for k in range(classes):
        members = np.empty((0, 2)) if data is None else inputs[y[:, 0] == k]
        ax.scatter(*members.T, color=colours[k], label=names[k], **dots)
    ax.plot(*Z.T, marker="^", ms=6, mec="white", mew=0.6, zorder=4, **_INDUCING)
    ax.set(xlim=spans[0], ylim=spans[1], xlabel="x[0]", ylabel="x[1]")
    return _with_legend(ax)


def _boundary(ax: Any, grid: Any, margin: Any) -> None:
    if margin.min() < 0 < margin.max():
        ax.contour(*grid, margin, [0], colors="0.3", linewidths=0.8)


def history(losses: Any, *, ax: Any = None) -> Axes:
    """Training curves: one history, or a dict of them by name.

    A steep start is cut off, and its value is given in the legend. Later spikes never are.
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
    ax = _axes(ax)
    for (name, curve), values in zip(curves.items(), finite, strict=True):
        note = f" (peaks at {values.max():.4g}, off the top)" if values.max() > top else ""
        ax.plot(curve, lw=1, marker="." if len(curve) < 50 else "", label=_text(name) + note)
    if any(values.max() > top for values in finite):
        ax.set_ylim(low - 0.15 * spread, top)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.set(xlabel="Iteration", ylabel="Loss")
    return _with_legend(ax)


def calibration(q: Any, data: Any, *, label: Any = "Model", ax: Any = None) -> Axes:
    """How often held-out `data` does what `q` predicts; a calibrated model is on the diagonal.

    For classes this is a reliability diagram in ten bins of equal size. Otherwise it is the
    coverage of each central interval. Bars and bands show 95% sampling error.
    """
    check_model_and_data(q, data, "data")
    likelihood, y = q.model.likelihood, np.asarray(data.y)
    weights = np.ones(data.n) if data.weights is None else np.asarray(data.weights)
    options = {"trials": y[:, 1]} if isinstance(likelihood, likelihoods.Binomial) else {}
    predictive = q.predict_y(data.X, offset=data.offset, **options)
    ax = _axes(ax)
    if not any(line.get_label() == "Calibrated" for line in ax.lines):
        ax.plot([0, 1], [0, 1], color="0.5", linestyle="--", lw=1, label="Calibrated")
    if _num_classes(likelihood):
        _reliability(ax, np.asarray(predictive.probs), y[:, 0], weights, _text(label))
    else:
        _coverage(ax, predictive, y[:, :1] if options else y, weights, _text(label))
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    ax.legend(loc="upper left", frameon=False, fontsize="small")
    return ax


def _reliability(ax: Any, probs: Any, y: Any, weights: Any, label: str) -> None:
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


def _coverage(ax: Any, predictive: Any, y: Any, weights: Any, label: str) -> None:
    # The rank of y among its own draws, with ties broken at random, is exactly uniform for a
    # calibrated model. Whole-number intervals would over-cover, and look too wide.
    rounds, size = 4, 25
    below, tied = np.zeros((2, *y.shape))
    for seed in range(_SEED, _SEED + rounds):
        draws = np.reshape(
            np.asarray(predictive.sample(jax.random.key(seed), size)), (-1, *y.shape)
        )
        below += (draws < y).sum(axis=0)
        tied += (draws == y).sum(axis=0)
    rank = (below + np.random.default_rng(_SEED).random(y.shape) * (tied + 1)) / (rounds * size + 1)
    levels, counted = np.linspace(0, 1, 41), weights[:, None] * ~np.isnan(y)
    inside = (np.abs(2 * rank - 1) <= level for level in levels)
    share, lower, upper = np.transpose([_share(hits, counted) for hits in inside])
    (line,) = ax.plot(levels, share, label=label)
    ax.fill_between(levels, lower, upper, color=line.get_color(), alpha=0.22, lw=0)
    ax.set(xlabel="Probability of the central interval", ylabel="Share of y inside")


def _share(hits: Any, weights: Any) -> tuple:
    """A weighted proportion with Wilson's 95% interval, where a weight counts observations."""
    share, pull = np.average(hits, weights=weights), ndtri(0.975) ** 2 / weights.sum()
    reach = np.sqrt(pull * max(share * (1 - share), 0) + pull**2 / 4)
    return share, (share + pull / 2 - reach) / (1 + pull), (share + pull / 2 + reach) / (1 + pull)


def ep_ellipse(
    result: Any,
    updates: Any = None,
    *,
    levels: ArrayLike = (0.5, 0.95),
    names: Any = None,
    ax: Any = None,
) -> Axes:
    """EP's Gaussian over the exact posterior of two coefficients.

    Args:
        result: What `dualgp.reference.ep_logit` returned.
        updates: How many site updates to show the state after: 0 is the start. The default is all.
        levels: The probability inside each contour and ellipse.
        names: The two coefficients'.
        ax: Where to draw.
    """
    if not isinstance(result, EPResult):
        raise TypeError(f"result must come from ep_logit, but got {type(result).__name__}.")
    updates = len(result.trace) if updates is None else updates
    gaussian, levels = result.after(updates), np.unique(_probabilities("levels", levels)).tolist()
    ellipses, model = [gaussian.ellipse(level) for level in levels], result.model
    prior = {}
    if model.prior_root.any():
        prior = {
            "prior_mean": model.prior_mean,
            "prior_covariance": model.prior.normalise().covariance,
        }
    exact = exact_logit(model.successes, model.trials, model.design, **prior)
    names, ax = _names(names, 2, "Coefficient"), _axes(ax)
    heights = exact.contour_levels(levels)
    greys = [str(shade) for shade in np.linspace(0.9, 0.72, len(levels))]
    ax.contourf(*exact.coordinates, exact.density, [*heights, np.inf], colors=greys)
    masses = ", ".join(f"{100 * level:g}%" for level in levels)
    ax.fill([], [], color="0.8", label=f"Exact ({masses})")
    ax.plot(*exact.mean, "+", color="black", ms=9, label="Exact mean", zorder=4)
    for index, ellipse in enumerate(ellipses):
        ax.plot(*ellipse, color="C0", label=None if index else f"EP ({masses})")
    ax.plot(*gaussian.mean, "o", color="C0", ms=4)
    title = "At the start"
    if updates:
        before = result.after(updates - 1).ellipse(levels[-1])
        ax.plot(*before, color="C1", linestyle=":", lw=1.2, label="One update earlier", zorder=1)
        ellipses.append(before)
        last = result.trace[updates - 1]
        title = f"Update {updates} of {len(result.trace)}: sweep {last.sweep}, row {last.row}"
    # The frame holds still from one update to the next, unless an ellipse would leave it.
    core = exact.coordinates[:, exact.density >= heights[0] / 10]
    xlim, ylim = _padded(np.hstack([core, *ellipses]).T)
    ax.set(xlim=xlim, ylim=ylim, xlabel=names[0], ylabel=names[1], title=title)
    return _with_legend(ax)


def _inducing_inputs(q: Any, data: Any, num_columns: int) -> Any:
    require_family(q)
    if data is not None:
        q.check_data(data)
    Z = np.asarray(q.hyperparameters().Z)
    if Z.shape[1] != num_columns:
        raise ValueError(
            f"q has {Z.shape[1]} input column(s), but this plot needs {num_columns}. plots.fit "
            "draws one, plots.surface draws two, and plots.calibration takes any number."
        )
    return Z


def _num_classes(likelihood: Any) -> int:
    return getattr(likelihood, "num_classes", 0)


def _expected(predictive: Any) -> Any:
    return predictive.probs if _num_classes(predictive.likelihood) else predictive.mean


def _quantity(likelihood: Any, data: Any) -> str:
    if _num_classes(likelihood) or isinstance(likelihood, likelihoods.Binomial):
        return "Probability"
    has_offset = data is not None and data.offset is not None
    return "Rate" if has_offset and isinstance(likelihood, likelihoods.LOG_LINKED) else "y"


def _points(likelihood: Any, data: Any) -> tuple:
    """Inputs, targets on the scale of the prediction at zero offset, and a legend entry."""
    rows = np.arange(data.n) if data.weights is None else np.flatnonzero(np.asarray(data.weights))
    label = "Data" if len(rows) <= _MOST_POINTS else f"Data ({_MOST_POINTS:,} of {len(rows):,})"
    rows = np.sort(np.random.default_rng(_SEED).permutation(rows)[:_MOST_POINTS])
    inputs, y = (np.asarray(array)[rows].astype(float) for array in (data.X, data.y))
    if isinstance(likelihood, likelihoods.Binomial):
        y = y[:, :1] / np.where(y[:, 1:] > 0, y[:, 1:], np.nan)
    if data.offset is None:
        return inputs, y, label
    offset = np.asarray(data.offset)[rows]
    if isinstance(likelihood, likelihoods.LOG_LINKED):
        return inputs, y / np.exp(offset), f"{label} / exposure"
    if isinstance(likelihood, likelihoods.Gaussian | likelihoods.StudentT):
        return inputs, y - offset, f"{label} - offset"
    raise ValueError(
        f"data has an offset, which cannot be taken out of a {type(likelihood).__name__}'s targets "
        "to compare them with one curve. Leave data out, or use plots.calibration."
    )


def _spans(Z: Any, data: Any) -> Any:
    return _padded(Z if data is None else np.asarray(data.X))


def _padded(points: Any) -> Any:
    low, high = points.min(axis=0), points.max(axis=0)
    margin = np.where(high > low, 0.05 * (high - low), 1.0)
    return np.column_stack([low - margin, high + margin])


def _rows(values: Any) -> Any:
    return np.atleast_2d(np.asarray(values).T)


def _probabilities(name: str, value: ArrayLike) -> Any:
    value = as_float(name, value)
    require(name, value, (value > 0) & (value < 1), "between 0 and 1", "For 95%, pass 0.95.")
    return value


def _text(label: Any) -> str:
    """`label` to the letter: matplotlib typesets `$...$`, and hides legend entries with a `_`."""
    text = str(label).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def _names(names: Any, count: int, noun: str) -> list[str]:
    if names is None:
        return [f"{noun or 'Output'} {index}" for index in range(count)]
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != count:
        raise ValueError(f"names must have {count} entries, but has {len(names)}.")
    return [_text(name) for name in names]


def _colours(count: int) -> Any:
    if count <= len(plt.rcParams["axes.prop_cycle"]):
        return to_rgba_array([f"C{index}" for index in range(count)])
    return plt.colormaps["turbo"](np.linspace(0.05, 0.95, count))


def _axes(ax: Any) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _with_legend(ax: Axes) -> Axes:
    """Below the axes, where it hides no data."""
    below = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
    style = {"ncols": 3, "frameon": False, "fontsize": "small", "columnspacing": 1.0}
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, **style)
    return ax
