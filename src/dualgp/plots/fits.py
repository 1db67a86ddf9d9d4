"""A model of one or two input columns, over its data."""

from collections.abc import Iterable
from typing import cast

import jax
import numpy as np
import paramax
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize
from scipy.special import ndtri

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import ArrayLike, check_inputs, require, require_count
from dualgp.distributions import Marginals
from dualgp.explanations.views import AbstractView, AbstractViewed, Explained, Name, viewing
from dualgp.likelihoods import LOG_LINKED, Binomial, Gaussian, Predictive, StudentT
from dualgp.outputs import CorrelatedOutputs
from dualgp.plots import common
from dualgp.plots.common import axes_or_new, legend_names, num_classes, palette, with_legend
from dualgp.plots.planes import Plane
from dualgp.prediction.fitted import AbstractFittedModel, require_fitted

_MOST_POINTS = 5000
_INDUCING: dict = {"marker": "^", "color": "black", "linestyle": "", "label": "Inducing inputs"}


def fit(
    q: Explained,
    data: object = None,
    *,
    X: ArrayLike | None = None,
    level: ArrayLike = 0.95,
    latent: bool = False,
    names: Iterable | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A model of one input column: its predictive mean and interval, data and inducing inputs.

    Args:
        q: Any fitted model, or a fitted estimator.
        data: A `Dataset` to draw under the fit. An estimator needs its `X`, or `(X, y)`.
        X: Where to predict. The default spans the data, or else the inducing inputs.
        level: The probability inside the band.
        latent: Draw the latent functions instead, which needs nothing from the likelihood.
        names: One for each class, output or latent function.
        ax: Where to draw.

    Example:
        >>> import jax
        >>> import dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian(0.1)
        >>> q = gp.variational_families.DualVariationalGaussian(model, [0.0, 1.0, 2.0])
        >>> data = gp.Dataset([0.2, 0.9, 1.7], [1.0, 0.3, -0.5])
        >>> ax = gp.plots.fit(gp.update(q, data), data)
    """
    if isinstance(q, CorrelatedOutputs | AbstractViewed):
        if latent:
            raise ValueError("latent is for a model's own inputs. Use plots.components or effect.")
        with viewing(q, data) as view:
            return _in_own_units(view, X, common.probabilities("level", level).item(), names, ax)
    data = cast(Dataset | None, data)
    (Z, [(low, high)]), likelihood = _frame(q, data, 1), q.likelihood
    x = np.linspace(low, high, 400) if X is None else np.sort(check_inputs("X", X, 1)[:, 0])
    level = common.probabilities("level", level).item()
    classes = 0 if latent else num_classes(likelihood)
    curves, band, quantity = _curves(q, x, data, level, latent)
    noun = "Class" if classes else "Latent" * latent
    names = legend_names(names, max(classes, len(curves)), noun)
    ax, colours = axes_or_new(ax), palette(len(curves))
    alone = len(curves) == 1
    for k, (curve, colour) in enumerate(zip(curves, colours, strict=True)):
        ax.plot(x, curve, color=colour, label="Mean" if alone else names[k], zorder=3)
        if band is not None:
            label = f"{100 * level:g}% {band[2]}" if k == 0 else None
            ax.fill_between(x, band[0][k], band[1][k], color=colour, alpha=0.22, lw=0, label=label)
    if data is not None and not latent:
        inputs, y, label = _points(likelihood, data)
        style: dict = {"s": 9, "alpha": 0.5, "lw": 0, "zorder": 2}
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
    if len(Z):
        ax.plot(Z, np.full(len(Z), 0.015), ms=4, transform=ax.get_xaxis_transform(), **_INDUCING)
    ax.margins(y=0.07)
    ax.set(xlim=limits, xlabel="x", ylabel=f"P({names[1]})" if classes == 2 else quantity)
    return with_legend(ax)


def _in_own_units(
    view: AbstractView, X: object, level: float, names: Iterable | None, ax: Axes | None
) -> Axes:
    _require_columns(len(view.names), 1)
    if view.levels:
        raise ValueError("The column holds levels, so draw it with plots.effect.")
    grid = view.grid(0, 400) if X is None else np.sort(view.read(0, X))
    curves, classes = view.expected([grid]).T, num_classes(view.model.likelihood)
    own = [common.output_label(view, k) for k in range(len(curves))]
    labels = own if names is None else legend_names(names, len(curves), "")
    ax, colours, y = axes_or_new(ax), palette(len(curves)), view.targets()
    x, alone = common.along(ax.xaxis, view, 0, grid), len(curves) == 1
    band = None if classes else view.interval([grid], level)
    rows = _some(np.flatnonzero(view.weights))[0]
    for k, colour in enumerate(colours):
        ax.plot(x, curves[k], color=colour, label="Mean" if alone else labels[k], zorder=3)
        if band is not None:
            label = None if k else f"{100 * level:g}% predictive interval"
            ax.fill_between(
                x, band[0][:, k], band[1][:, k], color=colour, alpha=0.22, lw=0, label=label
            )
        if y is not None:
            strip = np.where(y[:, 0] == k, 1.04 + 0.16 * k / len(curves), np.nan)
            heights, shade = strip if classes else y[:, k], "0.25" if alone else colour
            ax.scatter(view.columns[0][rows], heights[rows], color=shade, s=9, alpha=0.5, lw=0)
    quantity = "Probability" if classes else own[0] if alone else "y"
    ax.set(xlabel=common.column_label(view, 0), ylabel=quantity)
    return with_legend(ax)


def _curves(
    q: AbstractFittedModel, x: np.ndarray, data: Dataset | None, level: float, latent: bool
) -> tuple:
    """The curves `(K, N)`, their band `(lower, upper, meaning)` if any, and the axis label."""
    likelihood = q.likelihood
    marginals = Marginals(*q.marginals(x))
    mean, variance = np.asarray(marginals.mean), np.asarray(marginals.variance)
    reach = ndtri((1 + level) / 2) * np.sqrt(variance)
    if latent:
        return _rows(mean), (_rows(mean - reach), _rows(mean + reach), "interval of f"), "f"
    predictive = likelihood(marginals)
    if num_classes(likelihood) > 2:
        return _rows(predictive.probs), None, "Probability"
    quantity = _quantity(likelihood, data)
    if quantity == "y":
        lower, upper = map(_rows, predictive.interval(level))
        return _rows(predictive.mean), (lower, upper, "predictive interval"), quantity
    if likelihood.num_latents == 2:  # Two softmax classes depend on the difference alone.
        reach = np.outer(np.linalg.norm(reach, axis=1), [0, 1])
    # New labels would fill 0 to 1, and new counts depend on their exposure. These means rise with
    # f, so its quantiles give theirs.
    certain = jax.device_put([(f, 0 * variance) for f in (mean - reach, mean + reach)])
    lower, upper = (_expected(likelihood(Marginals(*end)))[-1:] for end in certain)
    band = lower, upper, f"interval of the {quantity.lower()}"
    return _expected(predictive)[-1:], band, quantity


def surface(
    q: Explained,
    data: object = None,
    *,
    output: Name | None = None,
    names: Iterable | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A model of two input columns: its class probabilities or predictive mean.

    Args:
        q: Any fitted model. An estimator, or correlated outputs, get the first map of `maps`.
        data: A `Dataset` to draw on top, or an estimator's `X`.
        output: The class or output to show. By default, several classes each colour the region
            where they are likeliest, more strongly where they are more certain.
        names: One for each class or output.
        ax: Where to draw.
    """
    if isinstance(q, CorrelatedOutputs | AbstractViewed):
        with viewing(q, data) as view:
            _require_columns(len(view.names), 2)
            view.outputs = view.outputs if names is None else list(names)
            (plane := Plane(view, view.names, None)).draw_mean(ax := axes_or_new(ax), output)
            plane.mark_rows(ax)
        return ax
    data = cast(Dataset | None, data)
    (Z, spans), likelihood = _frame(q, data, 2), q.likelihood
    classes = num_classes(likelihood)
    grid = np.meshgrid(*(np.linspace(low, high, 120) for low, high in spans))
    values = _expected(q.predict_y(np.column_stack([axis.ravel() for axis in grid])))
    values = values.reshape(-1, *grid[0].shape)
    names, colours = legend_names(names, len(values), "Class" * bool(classes)), palette(len(values))
    shown = require_count("output", int(classes == 2) if output is None else output, minimum=0)
    require("output", shown, shown < len(values), f"below {len(values)}")
    inputs, y, label = (None, None, "") if data is None else _points(likelihood, data)
    ax = axes_or_new(ax)
    dots: dict = {"s": 16, "edgecolors": "white", "linewidths": 0.4, "zorder": 3}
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
        mesh = ax.pcolormesh(*grid, values[shown], norm=scale, shading="gouraud", rasterized=True)
        quantity = names[shown] if len(values) > 1 else _quantity(likelihood, data)
        ax.figure.colorbar(mesh, ax=ax, label=f"{quantity} (predictive mean)")
        if data is not None:
            ax.scatter(inputs[:, 0], inputs[:, 1], c=y[:, shown], norm=scale, label=label, **dots)
    for k in range(classes):
        members = np.empty((0, 2)) if data is None else inputs[y[:, 0] == k]
        ax.scatter(*members.T, color=colours[k], label=names[k], **dots)
    if len(Z):
        ax.plot(*Z.T, ms=6, mec="white", mew=0.6, zorder=4, **_INDUCING)
    ax.set(xlim=spans[0], ylim=spans[1], xlabel="x[0]", ylabel="x[1]")
    return with_legend(ax)


def _boundary(ax: Axes, grid: tuple, margin: np.ndarray) -> None:
    if margin.min() < 0 < margin.max():
        ax.contour(*grid, margin, [0], colors="0.3", linewidths=0.8)


def _frame(q: AbstractFittedModel, data: Dataset | None, num_columns: int) -> tuple:
    """The inducing inputs, and the range to draw for each column."""
    require_fitted(q)
    if data is not None:
        q.check_data(data)
    Z = np.asarray(paramax.unwrap(getattr(q, "inducing_inputs", np.empty((0, q.num_columns)))))
    _require_columns(Z.shape[1], num_columns)
    shown = paramax.unwrap(getattr(q, "inputs", Z)) if data is None else data.X
    return Z, common.padded(np.asarray(shown))


def _require_columns(found: int, needed: int) -> None:
    if found != needed:
        raise ValueError(
            f"q has {found} input column(s), but this plot needs {needed}. plots.fit draws one, "
            "plots.surface draws two, and plots.effect, maps and calibration take any number."
        )


def _some(rows: np.ndarray) -> tuple[np.ndarray, str]:
    """As many of the `rows` as are worth drawing, and their legend entry."""
    label = "Data" if len(rows) <= _MOST_POINTS else f"Data ({_MOST_POINTS:,} of {len(rows):,})"
    return np.sort(np.random.default_rng(common.SEED).permutation(rows)[:_MOST_POINTS]), label


def _expected(predictive: Predictive) -> np.ndarray:
    return _rows(predictive.probs if num_classes(predictive.likelihood) else predictive.mean)


def _quantity(likelihood: object, data: Dataset | None) -> str:
    if num_classes(likelihood) or isinstance(likelihood, Binomial):
        return "Probability"
    has_offset = data is not None and data.offset is not None
    return "Rate" if has_offset and isinstance(likelihood, LOG_LINKED) else "y"


def _points(likelihood: object, data: Dataset) -> tuple:
    """Inputs, targets on the scale of the prediction at zero offset, and a legend entry."""
    rows = np.arange(data.n) if data.weights is None else np.flatnonzero(np.asarray(data.weights))
    rows, label = _some(rows)
    inputs, y = (np.asarray(array)[rows].astype(float) for array in (data.X, data.y))
    if isinstance(likelihood, Binomial):
        successes, trials = np.hsplit(y, 2)
        y = successes / np.where(trials > 0, trials, np.nan)
    if data.offset is None:
        return inputs, y, label
    offset = np.asarray(data.offset)[rows]
    if isinstance(likelihood, LOG_LINKED):
        return inputs, y / np.exp(offset), f"{label} / exposure"
    if isinstance(likelihood, Gaussian | StudentT):
        return inputs, y - offset, f"{label} - offset"
    raise ValueError(
        f"data has an offset, which cannot be taken out of a {type(likelihood).__name__}'s targets "
        "to compare them with one curve. Leave data out, or use plots.calibration."
    )


def _rows(values: ArrayLike) -> np.ndarray:
    return np.atleast_2d(np.asarray(values).T)
