"""The training functions of the models that keep a site on each row."""

import jax
import numpy as np
import paramax
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._inference.row_models import Neighbourhoods, exact_posterior
from dualgp._inference.row_sites import DenseSolver, RoundSolver
from dualgp._initialise.start import sample_of, started
from dualgp._local.dense import require_size
from dualgp._local.neighbours import reference_rows
from dualgp._numerics.arrays import ArrayLike, Integer, is_tracing, require_count, spread_over
from dualgp.gps import JointModel
from dualgp.io.archive import FilePath
from dualgp.mean_functions import Linear
from dualgp.objectives.bounds import check_joint_model
from dualgp.objectives.losses import NEGATIVE_ELBO
from dualgp.parameters import rewrap
from dualgp.row_posteriors import ExactPosterior, NeighbourPosterior
from dualgp.training.fitting import as_tolerance, until_level
from dualgp.training.monitor import Callback, Monitor
from dualgp.training.sources.batches import all_rows
from dualgp.training.steps.coordinates import Coordinates, trainable
from dualgp.training.steps.rows import ExactStep, NeighbourStep
from dualgp.variational_families import DualVariationalGaussian


def fit_exact(
    *,
    model: JointModel,
    train_data: Dataset,
    tolerance: ArrayLike = 1e-6,
    num_iters: Integer | None = None,
    keep_given: bool = False,
    check_every: Integer = 10,
    verbose: bool | int = True,
    callback: Callback | None = None,
    validation_data: Dataset | None = None,
    patience: Integer | None = None,
    checkpoint: FilePath | None = None,
) -> tuple[ExactPosterior, Float[Array, " iterations"]]:
    """Train the dense GP by L-BFGS, on up to 10,000 rows.

    For Gaussian noise this maximises the marginal likelihood. For any other likelihood it maximises
    the ELBO of the best Gaussian posterior over all of the rows. Parameter priors are added.

    Args:
        model: `prior * likelihood`.
        train_data: A `Dataset`. The model that is returned holds these rows.
        tolerance: Stop once ten trials gain less than this many nats a row.
        num_iters: The most trials to make. With 0, the hyperparameters stay exactly as given.
        keep_given: As for `fit_natgrads`.
        check_every: As for `fit_natgrads`.
        verbose: As for `fit_natgrads`.
        callback: As for `fit_natgrads`.
        validation_data: As for `fit_natgrads`.
        patience: As for `fit_natgrads`.
        checkpoint: As for `fit_natgrads`.

    Returns:
        The trained model, and the lowest loss after each trial.

    Example:
        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> x = np.linspace(-3, 3, 15)
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian()
        >>> q, _ = gp.fit_exact(model=model, train_data=gp.Dataset(x, np.sin(x)), verbose=False)
        >>> print(q.marginals([np.pi / 6])[0].round(4))
        [0.5]
    """
    monitor = Monitor(None, check_every, verbose, callback, validation_data, patience, checkpoint)
    check_joint_model("fit_exact", model, train_data)
    require_size("fit_exact", train_data.n, rewrap(model).likelihood.num_latents)
    data, tolerance = jax.device_put(train_data), as_tolerance(tolerance)
    if _only_conditions(num_iters):
        return exact_posterior(rewrap(model), data, None), jax.device_put(np.zeros(0))
    shared = NEGATIVE_ELBO, None, _coordinates(model, data, keep_given)
    step = ExactStep(*shared, DenseSolver(), tolerance, data.n, data)
    return until_level("fit_exact", step, all_rows(data, monitor.devices), num_iters, monitor)


def fit_neighbours(
    *,
    model: JointModel,
    train_data: Dataset,
    num_neighbours: Integer = 24,
    num_inducing: Integer = 64,
    tolerance: ArrayLike | None = None,
    num_iters: Integer | None = None,
    keep_given: bool = False,
    check_every: Integer = 10,
    verbose: bool | int = True,
    callback: Callback | None = None,
    validation_data: Dataset | None = None,
    patience: Integer | None = None,
    checkpoint: FilePath | None = None,
) -> tuple[NeighbourPosterior, Float[Array, " iterations"]]:
    """Train a GP that is nearly exact, in time and memory that are about linear in the rows.

    Inducing values carry the broad shape of the function. What they leave out is kept among each
    row's nearest neighbours, in the kernel's own metric.

    Args:
        model: `prior * likelihood`.
        train_data: A `Dataset`. The model that is returned holds these rows.
        num_neighbours: Of each training row. A new row has four times as many. 0 gives FITC.
        num_inducing: Inducing inputs, which are placed by k-means. 0 gives Vecchia's model.
        tolerance: Stop once rounds of eight trials gain less than this many nats a row. It also
            sets how many rows the hyperparameters learn from: `2 / tolerance`, from 2,048 to
            65,536. It is 1e-3 by default, or 1e-4 for the sake of a `Linear` mean's coefficients.
        num_iters: The most trials to make. With 0, the hyperparameters stay exactly as given.
        keep_given: As for `fit_natgrads`.
        check_every: As for `fit_natgrads`.
        verbose: As for `fit_natgrads`.
        callback: As for `fit_natgrads`. Asking for its `.model` costs a pass over the rows.
        validation_data: As for `fit_natgrads`.
        patience: As for `fit_natgrads`.
        checkpoint: As for `fit_natgrads`.

    Returns:
        The trained model, and the lowest loss of its round after each trial.

    Example:
        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(0, 200, 3000)
        >>> data = gp.Dataset(x, np.sin(x) + 0.03 * rng.normal(size=3000))
        >>> model = gp.gps.Prior(gp.kernels.Matern52(2.0)) * gp.likelihoods.Gaussian()
        >>> q, _ = gp.fit_neighbours(model=model, train_data=data, verbose=False)
        >>> print(q.marginals([40.5 * np.pi])[0].round(1))
        [1.]
    """
    monitor = Monitor(None, check_every, verbose, callback, validation_data, patience, checkpoint)
    means = check_joint_model("fit_neighbours", model, train_data).prior.mean_functions
    if is_tracing():
        raise ValueError(
            "fit_neighbours searches for neighbours on the host, so call it outside jit."
        )
    sizes = {"num_neighbours": num_neighbours, "num_inducing": num_inducing}
    neighbours, inducing = (require_count(*size, minimum=0) for size in sizes.items())
    if tolerance is None:
        tolerance = 1e-4 if any(isinstance(mean, Linear) for mean in means) else 1e-3
    tolerance = float(as_tolerance(tolerance))
    host = Neighbourhoods(jax.device_put(train_data), neighbours, inducing, tolerance)
    return train_neighbours(model, host, num_iters, keep_given, monitor)


def train_neighbours(
    model: JointModel,
    host: Neighbourhoods,
    num_iters: Integer | None,
    keep_given: bool,
    monitor: Monitor,
) -> tuple[NeighbourPosterior, Float[Array, " iterations"]]:
    """`fit_neighbours`, for a caller that has more to ask of the `host` afterwards."""
    data, tolerance = host.data, as_tolerance(host.tolerance)
    if _only_conditions(num_iters):
        model = rewrap(model)
        return host.posterior(model, host.first_round(model)), jax.device_put(np.zeros(0))
    coordinates = _coordinates(model, data, keep_given)
    size = sum(leaf.size for leaf in jax.tree.leaves(trainable(coordinates.start, False)))
    solver = RoundSolver(host.first_round(coordinates.start.model, num_params=size))
    step = NeighbourStep(NEGATIVE_ELBO, None, coordinates, solver, tolerance, data.n, data, host)
    return until_level("fit_neighbours", step, all_rows(data, monitor.devices), num_iters, monitor)


def _only_conditions(num_iters: Integer | None) -> bool:
    return num_iters is not None and require_count("num_iters", num_iters, minimum=0) == 0


def _coordinates(model: JointModel, data: Dataset, keep_given: bool) -> Coordinates:
    """Those of a sparse family, whose `Z` is a few of the rows."""
    rows, sample = reference_rows(data.on_host().X.astype(float)), sample_of(data)
    Z = rows[spread_over(len(rows), int(np.clip(data.n // 4, 1, len(rows))))]
    start = started(rewrap(model), sample, keep_given)
    return Coordinates(
        DualVariationalGaussian(start, paramax.non_trainable(Z)), sample, moves_q=False
    )
