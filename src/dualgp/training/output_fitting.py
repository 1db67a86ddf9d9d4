"""The training function for several correlated outputs."""

from collections.abc import Callable

import numpy as np
import paramax
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import ArrayLike, Integer, is_traced, require_count
from dualgp.kernels import AbstractKernel
from dualgp.kernels.base import require_kernel
from dualgp.likelihoods.gaussian import StackedGaussian
from dualgp.outputs import CorrelatedOutputs
from dualgp.outputs.model import Stacking
from dualgp.outputs.stacking import coregionalised, require_each_output
from dualgp.row_posteriors.models import AbstractRowPosterior
from dualgp.training.fitting import fit_lbfgs
from dualgp.training.row_fitting import fit_exact, fit_neighbours
from dualgp.variational_families import DualVariationalGaussian

_MOST_EXACT = 1500  # Observed values. A trial then costs about what a few with neighbours do.


def fit_outputs(
    *,
    kernel: AbstractKernel | paramax.NonTrainable,
    train_data: Dataset,
    inducing_inputs: ArrayLike | None = None,
    fit: Callable[..., tuple] | None = None,
    rank: Integer | None = None,
    verbose: bool | int = True,
) -> tuple[CorrelatedOutputs, Float[Array, " iterations"]]:
    """Train a GP on several outputs that inform one another, with any pattern of gaps.

    Each summand of the kernel gets its own learned covariance between the outputs, and each output
    its own constant mean and Gaussian noise. The outputs may have any units.

    Args:
        kernel: On the inputs. Its variances are relative to each output's own.
        train_data: A `Dataset` whose `y` has a column for each output, with NaN for a gap.
        inducing_inputs: `(M, D)`, for a model that holds no rows. Each output starts with them all.
        fit: The training function, with any options bound by `functools.partial`. By default it is
            `fit_lbfgs` with inducing inputs, `fit_exact` up to 1,500 observed values, and otherwise
            `fit_neighbours`. It sees the stacked model, and so do its callback and checkpoints.
        rank: How many functions the outputs share in each summand. By default one fewer than the
            outputs, which allows any covariance, up to 4.
        verbose: As for `fit_natgrads`.

    Returns:
        The trained model, and the losses that `fit` gave, which are for standardised outputs.

    Example:
        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> x = np.linspace(0, 12, 60)
        >>> y = np.column_stack([np.sin(x), np.where(x < 7, -10 * np.sin(x), np.nan)])
        >>> data = gp.Dataset(x, y + 0.01 * np.random.default_rng(0).normal(size=y.shape))
        >>> q, _ = gp.fit_outputs(kernel=gp.kernels.RBF(), train_data=data, verbose=False)
        >>> print(q.marginals([3.5 * np.pi])[0].round(0))
        [[-1. 10.]]
    """
    kernel, stacking = require_kernel("kernel", kernel), _standardising(train_data)
    kernel.check_columns(stacking.num_columns)
    data = stacking.dataset(train_data, "train_data")
    rank = None if rank is None else require_count("rank", rank)
    model = coregionalised(kernel, StackedGaussian(num_outputs=len(stacking.spread)), data, rank)
    if inducing_inputs is None:
        fit = fit or (fit_exact if data.n <= _MOST_EXACT else fit_neighbours)
        q, history = fit(model=model, train_data=data, verbose=verbose)
    else:
        family = DualVariationalGaussian(model, stacking.inputs(inducing_inputs))
        q, history = (fit or fit_lbfgs)(model=family, train_data=data, verbose=verbose)
    if isinstance(q, AbstractRowPosterior):
        in_own_units = paramax.unwrap(q.log_evidence) - stacking.log_unit(data)
        q = q._replace(log_evidence=paramax.non_trainable(in_own_units))
    return CorrelatedOutputs(q, stacking), history


def _standardising(data: Dataset) -> Stacking:
    if not isinstance(data, Dataset) or is_traced(data) or data.y.shape[1] < 2:
        raise ValueError(
            "fit_outputs takes a dualgp.Dataset whose y has two or more columns, outside jit."
        )
    count, host = data.y.shape[1], data.on_host()
    stacking = Stacking((0.0,) * count, (1.0,) * count, data.X.shape[1], data.input_names)
    stacking.check(data, "train_data")
    y = np.asarray(host.y if host.offset is None else host.y - host.offset, float)
    weights = ~np.isnan(y) * (1.0 if host.weights is None else np.asarray(host.weights)[:, None])
    require_each_output(weights > 0, tuple(range(count)))
    first = y[weights.argmax(0), np.arange(count)]
    shifted = np.nan_to_num(y - first)  # Exactly zero for a constant output.
    centre = np.average(shifted, axis=0, weights=weights)
    spread = np.sqrt(np.average((shifted - centre) ** 2, axis=0, weights=weights))
    if not spread.all():  # Its evidence would grow without limit, at the others' expense.
        raise ValueError(f"Output {spread.argmin()} of y never varies. Drop it.")
    return stacking._replace(centre=tuple((first + centre).tolist()), spread=tuple(spread.tolist()))
