"""The training functions: each builds a step and hands it to the one loop."""

import warnings
from collections.abc import Iterable

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._inference.power_ep import EPSolver
from dualgp._inference.solvers import AbstractSolver, solver_for
from dualgp._numerics.arrays import (
    AnyArray,
    ArrayLike,
    Integer,
    Key,
    as_float,
    is_traced,
    is_tracing,
    require,
    require_count,
)
from dualgp._numerics.programs import Program
from dualgp.initialise.rescaling import in_units_of
from dualgp.io.archive import FilePath
from dualgp.natural_gradients.step import require_rates, require_unfrozen
from dualgp.objectives.bounds import (
    check_model_and_data,
    require_full_data,
    require_sites,
)
from dualgp.objectives.losses import NEGATIVE_ELBO, Loss, Objective, read_loss
from dualgp.parameters import rewrap
from dualgp.training.loop import train
from dualgp.training.monitor import Callback, Monitor
from dualgp.training.sources.batches import AbstractSource, Resident
from dualgp.training.sources.choice import DEFAULT_ITERATIONS, full_batch, source_for
from dualgp.training.sources.streams import Stream
from dualgp.training.steps.coordinates import Coordinates
from dualgp.training.steps.gradient import GradientStep
from dualgp.training.steps.lbfgs import LBFGSStep
from dualgp.training.steps.natural import NaturalGradientStep, Rate
from dualgp.training.steps.optimisers import Optax
from dualgp.variational_families.base import Family

_RATES_AT_A_TIME = 4096


def fit_natgrads(
    *,
    model: Family,
    train_data: Dataset | Iterable,
    objective: Objective | None = None,
    optim: Optax | None = None,
    natgrad_lr: Rate | None = None,
    beta_floor: ArrayLike | None = None,
    num_iters: Integer | None = None,
    batch_size: Integer | None = None,
    key: Key | None = None,
    n_total: ArrayLike | None = None,
    mesh: Mesh | None = None,
    check_every: Integer = 100,
    verbose: bool | int = True,
    callback: Callback | None = None,
    validation_data: Dataset | None = None,
    patience: Integer | None = None,
    checkpoint: FilePath | None = None,
) -> tuple[Family, Float[Array, " iterations"]]:
    """Train `q(u)` by natural gradients, and the hyperparameters with an Optax optimiser.

    Args:
        model: A variational family.
        train_data: A `Dataset`, in memory or memory-mapped, or a stream: any iterable of
            `Dataset`s or `(X, y)` pairs, which are shuffled and cut into batches of one size.
        objective: The loss `(q, data) -> scalar`, called on the unwrapped model. The default is
            the negative ELBO. Parameter priors are added, and every multiple trains alike.
        optim: Moves the stored, unconstrained parameters. The default is
            `dualgp.training.unit_free(optax.adam(0.02, b2=0.99))`.
        natgrad_lr: The natural-gradient rate, from 0 to 1, or an Optax schedule of them. The
            default starts at 0.1, and on mini-batches falls towards their share of the data.
        beta_floor: As for `natural_gradient_step`.
        num_iters: The number of iterations, counting any that a checkpoint holds. The default
            is 1,000, or one pass over a stream.
        batch_size: Rows per iteration, or -1 for all. The default is all of up to 100,000 rows,
            1,024 of more, and for a stream the size of its first item, within 32 to 1,024.
        key: A JAX key that fixes the order of the batches.
        n_total: The number of rows in a stream, unless its `Dataset`s have their own `n_total`.
        mesh: A `jax.sharding.Mesh`, over whose devices the rows of every batch are split.
        check_every: Iterations between callbacks, validations and checkpoints.
        verbose: Show a progress bar.
        callback: Called with a `Progress` at each check. It stops training by returning `True`.
        validation_data: Held-out rows. The model with the best density on them is returned.
        patience: Stop after this many checks with no better held-out density. The default is 10.
        checkpoint: A file that the run is saved to and resumed from. `dualgp.load` opens it too.

    Returns:
        The trained model, and the loss before each iteration.

    Raises:
        TrainingDiverged: The loss stopped being finite. It holds the last finite model.
        TrainingInterrupted: Ctrl-C was pressed. This `KeyboardInterrupt` holds the model so far.

    Example:
        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> x = np.linspace(-3, 3, 200)
        >>> data = gp.Dataset(x, np.sin(x) + 0.05 * np.cos(91 * x))
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian()
        >>> q = gp.variational_families.DualVariationalGaussian(model, x[::22])
        >>> q, history = gp.fit_natgrads(model=q, train_data=data, verbose=False)
        >>> print(q.predict_y([-np.pi / 2, np.pi / 2]).mean.round(1))
        [-1.  1.]
    """
    monitor = Monitor(mesh, check_every, verbose, callback, validation_data, patience, checkpoint)
    source, count = source_for(
        model, train_data, n_total, batch_size, key, num_iters, monitor.devices
    )
    step = NaturalGradientStep(
        _start(model, train_data, source, optim),
        source.example,
        objective=objective,
        optim=optim,
        natgrad_lr=natgrad_lr,
        beta_floor=beta_floor,
    )
    if isinstance(step.natgrad_lr, Program) and count is not None:
        _check_schedule(step.natgrad_lr, count)
    return train(step, source, count, monitor)


def fit(
    *,
    model: Family,
    train_data: Dataset | Iterable,
    objective: Objective | None = None,
    optim: Optax | None = None,
    num_iters: Integer | None = None,
    batch_size: Integer | None = None,
    key: Key | None = None,
    n_total: ArrayLike | None = None,
    mesh: Mesh | None = None,
    check_every: Integer = 100,
    verbose: bool | int = True,
    callback: Callback | None = None,
    validation_data: Dataset | None = None,
    patience: Integer | None = None,
    checkpoint: FilePath | None = None,
) -> tuple[Family, Float[Array, " iterations"]]:
    """Train every parameter of a moment family with an Optax optimiser.

    Args:
        model: A moment family. With `collapsed_elbo` as the objective any family will do, and it
            comes back holding the optimal `q(u)`.
        train_data: As for `fit_natgrads`.
        objective: As for `fit_natgrads`.
        optim: As for `fit_natgrads`.
        num_iters: As for `fit_natgrads`.
        batch_size: As for `fit_natgrads`.
        key: As for `fit_natgrads`.
        n_total: As for `fit_natgrads`.
        mesh: As for `fit_natgrads`.
        check_every: As for `fit_natgrads`.
        verbose: As for `fit_natgrads`.
        callback: As for `fit_natgrads`.
        validation_data: As for `fit_natgrads`.
        patience: As for `fit_natgrads`.
        checkpoint: As for `fit_natgrads`.

    Returns:
        The trained model, and the loss before each iteration.

    Example:
        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> x = np.linspace(-3, 3, 200)
        >>> data = gp.Dataset(x, np.sin(x) + 0.05 * np.cos(91 * x))
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian()
        >>> q = gp.variational_families.WhitenedVariationalGaussian(model, x[::22])
        >>> q, history = gp.fit(model=q, train_data=data, verbose=False)
        >>> print(q.predict_y([-np.pi / 2, np.pi / 2]).mean.round(1))
        [-1.  1.]
    """
    monitor = Monitor(mesh, check_every, verbose, callback, validation_data, patience, checkpoint)
    source, count = source_for(
        model, train_data, n_total, batch_size, key, num_iters, monitor.devices
    )
    model = _start(model, train_data, source, optim)
    step = GradientStep(model, source.example, objective=objective, optim=optim)
    return train(step, source, count, monitor)


def fit_lbfgs(
    *,
    model: Family,
    train_data: Dataset,
    objective: Objective | None = None,
    tolerance: ArrayLike = 1e-4,
    num_iters: Integer | None = None,
    mesh: Mesh | None = None,
    check_every: Integer = 10,
    verbose: bool | int = True,
    callback: Callback | None = None,
    validation_data: Dataset | None = None,
    patience: Integer | None = None,
    checkpoint: FilePath | None = None,
) -> tuple[Family, Float[Array, " iterations"]]:
    """Minimise the loss on all of the data, with no rates to choose.

    L-BFGS moves the hyperparameters, and `q(u)` is solved for afresh at each trial.

    Args:
        model: A variational family. Its `q(u)` is not used as a start.
        train_data: A `Dataset`.
        objective: As for `fit_natgrads`.
        tolerance: Stop once ten trials gain less than this many nats a row.
        num_iters: The most trials to make. The default is 1,000, and warns if that is too few.
        mesh: As for `fit_natgrads`.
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
        >>> x = np.linspace(-3, 3, 200)
        >>> data = gp.Dataset(x, np.sin(x) + 0.05 * np.cos(91 * x))
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian()
        >>> q = gp.variational_families.DualVariationalGaussian(model, x[::22])
        >>> q, history = gp.fit_lbfgs(model=q, train_data=data, verbose=False)
        >>> print(q.predict_y([-np.pi / 2, np.pi / 2]).mean.round(1))
        [-1.  1.]
    """
    monitor = Monitor(mesh, check_every, verbose, callback, validation_data, patience, checkpoint)
    check_model_and_data(model, train_data, "train_data")
    loss = read_loss(objective, rewrap(model).for_data(train_data), train_data)
    solver = solver_for(loss, model)
    return _profile("fit_lbfgs", model, train_data, loss, solver, tolerance, num_iters, monitor)


def fit_ep(
    *,
    model: Family,
    train_data: Dataset,
    power: ArrayLike = 0.5,
    tolerance: ArrayLike = 1e-4,
    num_iters: Integer | None = None,
    mesh: Mesh | None = None,
    check_every: Integer = 10,
    verbose: bool | int = True,
    callback: Callback | None = None,
    validation_data: Dataset | None = None,
    patience: Integer | None = None,
    checkpoint: FilePath | None = None,
) -> tuple[Family, Float[Array, " iterations"]]:
    """Sparse power expectation propagation, with hyperparameters learned on the EP energy.

    Args:
        model: A `DualVariationalGaussian` with one latent function.
        train_data: A `Dataset`.
        power: From near 0, which is variational inference, to 1, which is EP (FITC, for Gaussian
            noise).
        tolerance: As for `fit_lbfgs`.
        num_iters: As for `fit_lbfgs`.
        mesh: As for `fit_natgrads`.
        check_every: As for `fit_natgrads`.
        verbose: As for `fit_natgrads`.
        callback: As for `fit_natgrads`.
        validation_data: As for `fit_natgrads`.
        patience: As for `fit_natgrads`.
        checkpoint: As for `fit_natgrads`.

    Returns:
        The trained model, and the lowest negative energy after each trial.

    Example:
        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> x = np.linspace(-3, 3, 200)
        >>> data = gp.Dataset(x, np.sin(x) + 0.05 * np.cos(91 * x))
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian()
        >>> q = gp.variational_families.DualVariationalGaussian(model, x[::22])
        >>> q, history = gp.fit_ep(model=q, train_data=data, verbose=False)
        >>> print(q.predict_y([-np.pi / 2, np.pi / 2]).mean.round(1))
        [-1.  1.]
    """
    monitor = Monitor(mesh, check_every, verbose, callback, validation_data, patience, checkpoint)
    require_sites("fit_ep", model, "Build a DualVariationalGaussian from the same model.")
    if model.likelihood.num_latents != 1:
        raise TypeError(
            f"fit_ep needs a likelihood with one latent function, but "
            f"{type(model.likelihood).__name__} has more. Use fit_lbfgs or fit_natgrads."
        )
    check_model_and_data(model, train_data, "train_data")
    power = as_float("power", power).reshape(())
    require("power", power, (power > 0) & (power <= 1), "above 0 and at most 1")
    loss, solver = NEGATIVE_ELBO, EPSolver(power)
    return _profile("fit_ep", model, train_data, loss, solver, tolerance, num_iters, monitor)


def _profile(
    caller: str,
    model: Family,
    data: Dataset,
    loss: Loss,
    solver: AbstractSolver,
    tolerance: ArrayLike,
    num_iters: Integer | None,
    monitor: Monitor,
) -> tuple[Family, Array]:
    require_full_data(caller, data)
    require_unfrozen(model)
    source = full_batch(data, monitor.devices)
    start = in_units_of(model.for_data(data), data)
    coordinates = Coordinates(start, moves_q=False, unit_free=True)
    step = LBFGSStep(
        loss, None, coordinates, solver, as_tolerance(tolerance), source.batches.data.n
    )
    return until_level(caller, step, source, num_iters, monitor)


def as_tolerance(tolerance: ArrayLike) -> AnyArray:
    tolerance = as_float("tolerance", tolerance).reshape(())
    require("tolerance", tolerance, tolerance >= 0, "non-negative")
    return tolerance


def until_level(
    caller: str, step: LBFGSStep, source: Resident, num_iters: Integer | None, monitor: Monitor
) -> tuple[PyTree, Array]:
    """Train until the step stops by itself."""
    limit = DEFAULT_ITERATIONS if num_iters is None else require_count("num_iters", num_iters)
    model, history = train(step, source, limit, monitor)
    if num_iters is None and len(history) == limit and not is_tracing():
        message = f"{caller} was still improving after {limit} trials. Pass a larger num_iters."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return model, history


def _start(model: Family, data: PyTree, source: AbstractSource, optim: Optax | None) -> Family:
    """A user's own optimiser starts from the values given."""
    if optim is not None:
        return model
    model = model.for_data(source.example)
    return in_units_of(model, source.preview if isinstance(source, Stream) else data)


def _check_schedule(program: Program, num_iters: int) -> None:
    with jax.ensure_compile_time_eval():  # So that it is checked under a user's jit too.
        rates = [
            _rates(program, np.arange(start, start + _RATES_AT_A_TIME))
            for start in range(0, num_iters, _RATES_AT_A_TIME)
        ]
    if rates and not is_traced(rates):
        require_rates(np.concatenate(rates)[:num_iters], "Every rate in the natgrad_lr schedule")


@eqx.filter_jit
def _rates(program: Program, iterations: PyTree) -> Array:
    return jax.vmap(program)(iterations)
