"""The training functions: each builds a step and hands it to the one loop."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from dualgp.arrays import ArrayLike, as_float, is_traced, require, require_count
from dualgp.ep import EPSolver
from dualgp.losses import recognise
from dualgp.natural_gradients import require_rates, require_unfrozen
from dualgp.objectives import check_model_and_data, require_full_data, require_sites
from dualgp.parameters import rewrap
from dualgp.solvers import AbstractSolver, variational_solver
from dualgp.training.batches import FullBatch, batches_of
from dualgp.training.coordinates import Coordinates
from dualgp.training.lbfgs import LBFGSStep
from dualgp.training.loop import train
from dualgp.training.monitor import Monitor
from dualgp.training.steps import GradientStep, NaturalGradientStep
from dualgp.variational_families import AbstractVariationalFamily

Fitted = tuple[AbstractVariationalFamily, Float[Array, " iterations"]]

_RATES_AT_A_TIME = 4096


def fit_natgrads(
    *,
    model: Any,
    train_data: Any,
    objective: Any = None,
    optim: Any = None,
    natgrad_lr: Any = 0.1,
    beta_floor: ArrayLike = 1e-8,
    num_iters: Any = 1000,
    batch_size: Any = None,
    key: Any = None,
    check_every: Any = 100,
    **monitoring: Any,
) -> Fitted:
    """Train `q(u)` by natural gradients, and the hyperparameters with an Optax optimiser.

    Args:
        model: A variational family.
        train_data: A `Dataset`.
        objective: The loss `(q, data) -> scalar`, called on the unwrapped model. The default is
            the negative ELBO. Parameter priors are added to either.
        optim: Moves the stored, unconstrained parameters. The default is Adam in coordinates
            that are free of the data's units.
        natgrad_lr: The natural-gradient rate, from 0 to 1, or an Optax schedule of them.
        beta_floor: As for `natural_gradient_step`.
        num_iters: The number of iterations, counting any that a checkpoint holds.
        batch_size: Rows per iteration. The default is all of them.
        key: A JAX key that fixes the order of the batches.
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
    monitor = Monitor(check_every=check_every, **monitoring)
    batches, example = _batches(model, train_data, batch_size, key)
    step = NaturalGradientStep(
        model,
        example,
        objective=objective,
        optim=optim,
        natgrad_lr=natgrad_lr,
        beta_floor=beta_floor,
    )
    num_iters = require_count("num_iters", num_iters, minimum=0)
    if callable(natgrad_lr):
        _check_schedule(step.natgrad_lr, num_iters)
    return train(step, batches, num_iters, monitor)


def fit(
    *,
    model: Any,
    train_data: Any,
    objective: Any = None,
    optim: Any = None,
    num_iters: Any = 1000,
    batch_size: Any = None,
    key: Any = None,
    check_every: Any = 100,
    **monitoring: Any,
) -> Fitted:
    """Train every parameter of a moment family with an Optax optimiser.

    The arguments and results are those of `fit_natgrads`. With `collapsed_elbo` as the objective
    any family will do, and it comes back holding the optimal `q(u)`.
    """
    monitor = Monitor(check_every=check_every, **monitoring)
    batches, example = _batches(model, train_data, batch_size, key)
    step = GradientStep(model, example, objective=objective, optim=optim)
    return train(step, batches, require_count("num_iters", num_iters, minimum=0), monitor)


def fit_lbfgs(
    *,
    model: Any,
    train_data: Any,
    objective: Any = None,
    tolerance: ArrayLike = 1e-4,
    num_iters: Any = 1000,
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
        num_iters: The most trials to make.
        check_every: As for `fit_natgrads`.
        **monitoring: As for `fit_natgrads`.

    Returns:
        The trained model, and the lowest loss after each trial.
    """
    monitor = Monitor(check_every=check_every, **monitoring)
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
    num_iters: Any = 1000,
    check_every: Any = 10,
    **monitoring: Any,
) -> Fitted:
    """Sparse power expectation propagation, with hyperparameters learned on the EP energy.

    `power` runs from near 0, which is variational inference, to 1, which is EP (FITC, for Gaussian
    noise). `model` is a `DualVariationalGaussian` with one latent function. The other arguments
    are those of `fit_lbfgs`, and the losses returned are the negative energy.
    """
    monitor = Monitor(check_every=check_every, **monitoring)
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
    coordinates = Coordinates(rewrap(model), moves_q=False, unit_free=True)
    step = LBFGSStep(coordinates, solver, scale, tolerance, data.n)
    batches = FullBatch(jax.device_put(data))
    return train(step, batches, require_count("num_iters", num_iters), monitor)


def _batches(model: Any, data: Any, batch_size: Any, key: Any) -> tuple:
    """The source of batches, and one batch like those that the step will see."""
    check_model_and_data(model, data, "train_data")
    batches = batches_of(data, batch_size, key)
    return batches, batches.example()


def _check_schedule(program: Any, num_iters: int) -> None:
    with jax.ensure_compile_time_eval():
        rates = [
            _rates(program, np.arange(start, start + _RATES_AT_A_TIME))
            for start in range(0, num_iters, _RATES_AT_A_TIME)
        ]
    if rates and not is_traced(rates):
        require_rates(np.concatenate(rates)[:num_iters], "Every rate in the natgrad_lr schedule")


@eqx.filter_jit
def _rates(program: Any, iterations: Any) -> Array:
    return jax.vmap(program)(iterations)
