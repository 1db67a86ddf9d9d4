"""The training functions: each builds a step and hands it to the one loop."""

import warnings
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._inference.power_ep import EPSolver
from dualgp._inference.solvers import AbstractSolver, variational_solver
from dualgp._numerics.arrays import (
    ArrayLike,
    as_float,
    is_traced,
    is_tracing,
    require,
    require_count,
)
from dualgp._numerics.programs import Program
from dualgp.initialise.rescaling import in_units_of
from dualgp.natural_gradients.step import require_rates, require_unfrozen
from dualgp.objectives.bounds import (
    check_model_and_data,
    require_family,
    require_full_data,
    require_sites,
)
from dualgp.objectives.losses import recognise
from dualgp.training.loop import NEEDS_THE_HOST, train
from dualgp.training.monitor import Monitor
from dualgp.training.sources.batches import AbstractSource, Gathered, all_rows, shuffled
from dualgp.training.sources.devices import AbstractDevices, OneDevice, devices_of
from dualgp.training.sources.shuffling import seed_of
from dualgp.training.sources.streams import Stream
from dualgp.training.steps.coordinates import Coordinates
from dualgp.training.steps.gradient import GradientStep
from dualgp.training.steps.lbfgs import LBFGSStep
from dualgp.training.steps.natural import NaturalGradientStep
from dualgp.variational_families.base import AbstractVariationalFamily

Fitted = tuple[AbstractVariationalFamily, Float[Array, " iterations"]]

_DEFAULT_ITERATIONS = 1000
_BATCH_FROM_DISK = 1024
_RATES_AT_A_TIME = 4096


def fit_natgrads(
    *,
    model: Any,
    train_data: Any,
    objective: Any = None,
    optim: Any = None,
    natgrad_lr: Any = None,
    beta_floor: ArrayLike = 1e-8,
    num_iters: Any = None,
    batch_size: Any = None,
    key: Any = None,
    n_total: Any = None,
    mesh: Any = None,
    check_every: Any = 100,
    **monitoring: Any,
) -> Fitted:
    """Train `q(u)` by natural gradients, and the hyperparameters with an Optax optimiser.

    Args:
        model: A variational family.
        train_data: A `Dataset`, in memory or memory-mapped, or a stream: any iterable of
            `Dataset`s or `(X, y)` pairs, which are shuffled and cut into batches of one size.
        objective: The loss `(q, data) -> scalar`, called on the unwrapped model. The default is
            the negative ELBO. Parameter priors are added to either.
        optim: Moves the stored, unconstrained parameters. The default is
            `dualgp.training.unit_free(optax.adam(0.02, b2=0.99))`.
        natgrad_lr: The natural-gradient rate, from 0 to 1, or an Optax schedule of them. The
            default starts at 0.1, and on mini-batches falls towards their share of the data.
        beta_floor: As for `natural_gradient_step`.
        num_iters: The number of iterations, counting any that a checkpoint holds. The default
            is 1,000, or one pass over a stream.
        batch_size: Rows per iteration, or -1 for all. The default is all of those in memory, 1,024
            from disk, and for a stream the size of its first item, within 32 to 1,024.
        key: A JAX key that fixes the order of the batches.
        n_total: The number of rows in a stream, unless its `Dataset`s have their own `n_total`.
        mesh: A `jax.sharding.Mesh`, over whose devices the rows of every batch are split.
        check_every: Iterations between callbacks, validations and checkpoints.
        **monitoring: `verbose` shows a progress bar (the default). `callback` is called with a
            `Progress`, and stops training by returning `True`. With `validation_data`, training
            stops after `patience` (10) checks with no better held-out density, and returns the
            best model. `checkpoint` is a file that the run is saved to and resumed from.

    Returns:
        The trained model, and the loss before each iteration. Ctrl-C returns those so far.

    Raises:
        TrainingDiverged: The loss stopped being finite. It holds the last finite model.
    """
    monitor = _monitor("fit_natgrads", mesh, check_every, monitoring)
    source, num_iters = _source(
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
    if callable(natgrad_lr) and num_iters is not None:
        _check_schedule(natgrad_lr, num_iters)
    return train(step, source, num_iters, monitor)


def fit(
    *,
    model: Any,
    train_data: Any,
    objective: Any = None,
    optim: Any = None,
    num_iters: Any = None,
    batch_size: Any = None,
    key: Any = None,
    n_total: Any = None,
    mesh: Any = None,
    check_every: Any = 100,
    **monitoring: Any,
) -> Fitted:
    """Train every parameter of a moment family with an Optax optimiser.

    The arguments and results are those of `fit_natgrads`. With `collapsed_elbo` as the objective
    any family will do, and it comes back holding the optimal `q(u)`.
    """
    monitor = _monitor("fit", mesh, check_every, monitoring)
    source, num_iters = _source(
        model, train_data, n_total, batch_size, key, num_iters, monitor.devices
    )
    model = _start(model, train_data, source, optim)
    step = GradientStep(model, source.example, objective=objective, optim=optim)
    return train(step, source, num_iters, monitor)


def fit_lbfgs(
    *,
    model: Any,
    train_data: Any,
    objective: Any = None,
    tolerance: ArrayLike = 1e-4,
    num_iters: Any = None,
    mesh: Any = None,
    check_every: Any = 10,
    **monitoring: Any,
) -> Fitted:
    """Maximise the bound on all of the data, with no rates to choose.

    L-BFGS moves the hyperparameters, and `q(u)` is solved for afresh at each trial.

    Args:
        model: A variational family. Its `q(u)` is not used as a start.
        train_data: A `Dataset`.
        objective: The negative of one of the bounds in `dualgp.objectives`.
        tolerance: Stop once ten trials gain less than this many nats a row.
        num_iters: The most trials to make. The default is 1,000, and warns if that is too few.
        mesh: As for `fit_natgrads`.
        check_every: As for `fit_natgrads`.
        **monitoring: As for `fit_natgrads`.

    Returns:
        The trained model, and the lowest loss after each trial.
    """
    monitor = _monitor("fit_lbfgs", mesh, check_every, monitoring)
    check_model_and_data(model, train_data, "train_data")
    loss = recognise(objective, model, train_data)
    if loss.term is None:
        raise ValueError(
            "fit_lbfgs solves for q(u) exactly, so objective must be the negative of elbo, "
            "dual_elbo, tight_elbo or collapsed_elbo. For any other loss, use fit_natgrads."
        )
    solver = variational_solver(loss.term, model.model.likelihood)
    return _fit_profiled(
        "fit_lbfgs", model, train_data, solver, loss.scale, tolerance, num_iters, monitor
    )


def fit_ep(
    *,
    model: Any,
    train_data: Any,
    power: ArrayLike = 0.5,
    tolerance: ArrayLike = 1e-4,
    num_iters: Any = None,
    mesh: Any = None,
    check_every: Any = 10,
    **monitoring: Any,
) -> Fitted:
    """Sparse power expectation propagation, with hyperparameters learned on the EP energy.

    `power` runs from near 0, which is variational inference, to 1, which is EP (FITC, for Gaussian
    noise). `model` is a `DualVariationalGaussian` with one latent function. The other arguments
    are those of `fit_lbfgs`, and the losses returned are the negative energy.
    """
    monitor = _monitor("fit_ep", mesh, check_every, monitoring)
    require_sites("fit_ep", model, "Build a DualVariationalGaussian from the same model.")
    likelihood = model.model.likelihood
    if likelihood.num_latents != 1:
        raise TypeError(
            f"fit_ep needs a likelihood with one latent function, but {type(likelihood).__name__} "
            f"has {likelihood.num_latents}. Use fit_lbfgs or fit_natgrads."
        )
    check_model_and_data(model, train_data, "train_data")
    power = as_float("power", power).reshape(())
    require("power", power, (power > 0) & (power <= 1), "above 0 and at most 1")
    solver = EPSolver(power)
    return _fit_profiled(
        "fit_ep", model, train_data, solver, np.float64(1), tolerance, num_iters, monitor
    )


def _fit_profiled(
    caller: str,
    model: Any,
    data: Any,
    solver: AbstractSolver,
    scale: Any,
    tolerance: Any,
    num_iters: Any,
    monitor: Monitor,
) -> Fitted:
    require_full_data(caller, data)
    require_unfrozen(model)
    tolerance = as_float("tolerance", tolerance).reshape(())
    require("tolerance", tolerance, tolerance >= 0, "non-negative")
    source = _all_rows(data, monitor.devices)
    coordinates = Coordinates(in_units_of(model, data), moves_q=False, unit_free=True)
    step = LBFGSStep(coordinates, solver, scale, tolerance, source.batches.data.n)
    limit = _DEFAULT_ITERATIONS if num_iters is None else require_count("num_iters", num_iters)
    model, history = train(step, source, limit, monitor)
    if num_iters is None and len(history) == limit and not is_tracing():
        message = f"{caller} was still improving after {limit} trials. Pass a larger num_iters."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return model, history


def _monitor(caller: str, mesh: Any, check_every: Any, options: dict) -> Monitor:
    if unknown := options.keys() - {
        "verbose",
        "callback",
        "validation_data",
        "patience",
        "checkpoint",
    }:
        raise TypeError(f"{caller} has no argument {min(unknown)!r}. See help(dualgp.{caller}).")
    if "patience" in options and options.get("validation_data") is None:
        raise ValueError("patience counts checks on validation_data, but there is none.")
    return Monitor(devices=devices_of(mesh), check_every=check_every, **options)


def _source(
    model: Any,
    data: Any,
    n_total: Any,
    batch_size: Any,
    key: Any,
    num_iters: Any,
    devices: AbstractDevices,
) -> tuple[AbstractSource, int | None]:
    """Where the batches come from, and how many to take. `None` is as many as there are."""
    require_family(model)
    seed, wants_all = seed_of(key), np.array_equal(batch_size, -1)
    size = None if batch_size is None or wants_all else require_count("batch_size", batch_size)
    if num_iters is not None:
        num_iters = require_count("num_iters", num_iters, minimum=0)
    if isinstance(data, Iterable):
        _require_host()
        if wants_all:
            raise ValueError("batch_size=-1 asks for all of the rows, but train_data is a stream.")
        options = {"n_total": n_total, "batch_size": size, "num_iters": num_iters}
        return Stream(data, model, seed=seed, devices=devices, **options), num_iters
    model.check_data(data, "train_data")
    if n_total is not None:
        raise ValueError(
            "n_total is for a stream. For one Dataset, use Dataset(X, y, n_total=...)."
        )
    num_iters = _DEFAULT_ITERATIONS if num_iters is None else num_iters
    size = _BATCH_FROM_DISK if batch_size is None and data.on_disk else size
    if size is None or size >= data.n:
        return _all_rows(data, devices), num_iters
    if isinstance(devices, OneDevice) and not data.on_disk:
        return shuffled(data, seed, size), num_iters
    _require_host()
    return Gathered(data, seed, size, devices), num_iters


def _start(model: Any, data: Any, source: AbstractSource, optim: Any) -> Any:
    """A user's own optimiser starts from the values given."""
    if optim is not None:
        return model
    return in_units_of(model, source.preview if isinstance(source, Stream) else data)


def _all_rows(data: Dataset, devices: AbstractDevices) -> Any:
    if not isinstance(devices, OneDevice):
        _require_host()
    return all_rows(data, devices)


def _require_host() -> None:
    if is_tracing():
        raise ValueError(NEEDS_THE_HOST)


def _check_schedule(schedule: Any, num_iters: int) -> None:
    with jax.ensure_compile_time_eval():  # So that it is checked under a user's jit too.
        program = Program(schedule, np.int64(0))
        rates = [
            _rates(program, np.arange(start, start + _RATES_AT_A_TIME))
            for start in range(0, num_iters, _RATES_AT_A_TIME)
        ]
    if rates and not is_traced(rates):
        require_rates(np.concatenate(rates)[:num_iters], "Every rate in the natgrad_lr schedule")


@eqx.filter_jit
def _rates(program: Any, iterations: Any) -> Array:
    return jax.vmap(program)(iterations)
