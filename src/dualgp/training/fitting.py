"""The training functions: each builds a step and hands it to the one loop."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from dualgp._advice import StillImprovingWarning, warn
from dualgp._data.dataset import Dataset
from dualgp._inference.power_ep import EPSolver
from dualgp._inference.solvers import AbstractSolver, solver_for
from dualgp._initialise.start import has_unset, sample_of, started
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
    to_device,
)
from dualgp._numerics.programs import Program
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
from dualgp.training.migration.starts import as_in_0_1, start_in_0_1
from dualgp.training.monitor import Callback, Monitor
from dualgp.training.sources.batches import AbstractSource, Resident
from dualgp.training.sources.choice import DEFAULT_ITERATIONS, full_batch, source_for
from dualgp.training.sources.streams import Stream
from dualgp.training.steps.coordinates import Coordinates
from dualgp.training.steps.gradient import GradientStep
from dualgp.training.steps.lbfgs import LBFGSStep
from dualgp.training.steps.natural import NaturalGradientStep, Rate
from dualgp.training.steps.optimisers import Optax
from dualgp.variational_families.base import AbstractVariationalFamily

_RATES_AT_A_TIME = 4096


def fit_natgrads[Family: AbstractVariationalFamily](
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
    keep_given: bool = False,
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
        keep_given: Start from the values that were given, even if the data clearly favour others.
            A run with your own `optim` always does. See `dualgp.initialise`.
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
        TrainingDiverged: The loss stopped being finite, or ended far above its best. It holds
            the last finite model, or the best.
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
    options: dict = {"objective": objective, "optim": optim}
    options |= {"natgrad_lr": natgrad_lr, "beta_floor": beta_floor}
    step = _stepping(NaturalGradientStep, model, train_data, source, monitor, keep_given, **options)
    if isinstance(step.natgrad_lr, Program) and count is not None:
        _check_schedule(step.natgrad_lr, count)
    return train(step, source, count, monitor)


def fit[Family: AbstractVariationalFamily](
    *,
    model: Family,
    train_data: Dataset | Iterable,
    objective: Objective | None = None,
    optim: Optax | None = None,
    num_iters: Integer | None = None,
    batch_size: Integer | None = None,
    key: Key | None = None,
    n_total: ArrayLike | None = None,
    keep_given: bool = False,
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
        keep_given: As for `fit_natgrads`.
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
    options: dict = {"objective": objective, "optim": optim}
    step = _stepping(GradientStep, model, train_data, source, monitor, keep_given, **options)
    return train(step, source, count, monitor)


def fit_lbfgs[Family: AbstractVariationalFamily](
    *,
    model: Family,
    train_data: Dataset,
    objective: Objective | None = None,
    tolerance: ArrayLike = 1e-4,
    num_iters: Integer | None = None,
    keep_given: bool = False,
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
        keep_given: As for `fit_natgrads`.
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
    coordinates = _coordinates("fit_lbfgs", model, train_data, monitor, keep_given)
    loss = read_loss(objective, coordinates.start, train_data)
    solver = solver_for(loss, model)
    return _profile(
        "fit_lbfgs", coordinates, train_data, loss, solver, tolerance, num_iters, monitor
    )


def fit_ep[Family: AbstractVariationalFamily](
    *,
    model: Family,
    train_data: Dataset,
    power: ArrayLike = 0.5,
    tolerance: ArrayLike = 1e-4,
    num_iters: Integer | None = None,
    keep_given: bool = False,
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
        keep_given: As for `fit_natgrads`.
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
    coordinates = _coordinates("fit_ep", model, train_data, monitor, keep_given)
    return _profile("fit_ep", coordinates, train_data, loss, solver, tolerance, num_iters, monitor)


def _stepping[Built: (NaturalGradientStep, GradientStep)](
    kind: Callable[..., Built],
    model: AbstractVariationalFamily,
    data: Dataset | Iterable,
    source: AbstractSource,
    monitor: Monitor,
    keep_given: bool,
    **options: object,
) -> Built:
    """A step of this `kind`, whose start is chosen by more than one batch."""
    rows = source.take_first_block() if isinstance(source, Stream) else cast(Dataset, data)
    build = partial(kind, train_data=source.example, start_from=rows, **options)
    if monitor.began_in_0_1:
        start = start_in_0_1(model, rows, rescales=options["optim"] is None)
        return as_in_0_1(build(start, keep_given=True))
    return build(model, keep_given=keep_given)


def _coordinates(
    caller: str, model: AbstractVariationalFamily, data: Dataset, monitor: Monitor, keep_given: bool
) -> Coordinates:
    require_full_data(caller, data)
    require_unfrozen(model)
    model, sample = rewrap(model).for_data(data), sample_of(data)
    if monitor.began_in_0_1:
        start = start_in_0_1(model, data, rescales=True)
        return as_in_0_1(Coordinates(start, sample, moves_q=False))
    if has_unset(model):  # Then no fit has seen it, and its q(u) is not used as a start.
        model = model.with_stored(*map(to_device, model.stored_prior()))
    return Coordinates(started(model, sample, keep_given), sample, moves_q=False)


def _profile(
    caller: str,
    coordinates: Coordinates,
    data: Dataset,
    loss: Loss,
    solver: AbstractSolver,
    tolerance: ArrayLike,
    num_iters: Integer | None,
    monitor: Monitor,
) -> tuple[PyTree, Array]:
    source = full_batch(data, monitor.devices)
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
        warn(message, StillImprovingWarning)
    return model, history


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
