"""How the estimators train inducing inputs alone, by size and likelihood."""

from collections.abc import Callable
from typing import cast

import equinox as eqx
import jax
import numpy as np
import optax

from dualgp._advice import in_stages
from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import bucket_size
from dualgp.natural_gradients.step import natural_gradient_step, partition_variational
from dualgp.objectives.bounds import elbo, tight_elbo
from dualgp.training import Progress, TrainingDiverged, fit_lbfgs, fit_natgrads, unit_free
from dualgp.variational_families.base import AbstractVariationalFamily as Family

_MOST_FOR_LBFGS = 2048  # Rows times latent functions. Beyond it, mini-batches get there sooner.
_WINDOW, _MOST_STEADY = 100, 2500  # Iterations.
_ENOUGH_GAIN = 0.01  # Nats a row, from one window to the next.
_MOST_AVERAGED = 65_536  # About how many rows the sites remember once their rate has decayed.


@in_stages()
def train(q: Family, data: Dataset, num_iters: int | None, seed: int, report: Callable) -> tuple:
    """`report(progress, history)` is called now and then, and stops training by returning True."""
    likelihood, padded = q.likelihood, data.padded(shared_size(data.n))
    bound = tight_elbo if likelihood.is_gaussian else elbo
    options: dict = {"train_data": padded, "objective": lambda q, d: -bound(q, d), "verbose": False}
    options["keep_given"] = True  # The start has been chosen.
    batch_size, history = max(512, 2 * q.num_inducing), np.zeros(0)

    def is_stopped(progress: Progress) -> bool:
        return report(progress, np.append(history, progress.info.loss))

    def on_all_rows(start: Family, most: int | None) -> tuple:
        end, losses = fit_lbfgs(
            model=start, **options, tolerance=3e-4, num_iters=most, callback=is_stopped
        )
        return end, np.append(history, losses)

    if padded.n * likelihood.num_latents <= _MOST_FOR_LBFGS or padded.n <= batch_size:
        return on_all_rows(q, num_iters)

    def run(count: int, steady: int, callback: Callable) -> tuple:
        """After `steady` iterations, the hyperparameters slow to a stop and the sites average."""
        step_size = optax.linear_schedule(0.05, 0.0, 1 + count * 9 // 10, transition_begin=steady)
        words = jax.device_put(np.array([len(history), seed], np.uint32))
        return fit_natgrads(
            model=q,
            **options,
            optim=unit_free(optax.adam(step_size, b2=0.99)),
            natgrad_lr=optax.exponential_decay(0.3, count, 1 / 30, transition_begin=steady),
            num_iters=count,
            batch_size=batch_size,
            key=jax.random.wrap_key_data(words, impl="threefry2x32"),
            check_every=_WINDOW,
            callback=callback,
        )

    stops: list[bool] = []
    enough = _ENOUGH_GAIN * np.sum(np.asarray(data.weights))

    def has_levelled(progress: Progress) -> bool:
        stops.append(is_stopped(progress))
        means = list(progress.info.loss.reshape(-1, _WINDOW).mean(1)) if num_iters is None else []
        return stops[-1] or bool(len(means) > 1 and means[-2] - means[-1] < enough)

    most = _MOST_STEADY if num_iters is None else -(-num_iters // 2)
    try:
        q, history = run(most, most, has_levelled)
    except TrainingDiverged as error:
        if not error.stayed_finite:
            raise
        # The next stage goes on from the best model, with shorter steps.
        q, history = cast(Family, error.model), np.asarray(error.history)
    rest = max(3 * _WINDOW, len(history)) if num_iters is None else num_iters - most
    if rest == 0 or stops[-1]:
        return q, np.asarray(history)
    try:
        q, losses = run(rest, 1, is_stopped)
    except TrainingDiverged as error:
        if not error.stayed_finite:
            raise
        # A few rows outweigh the rest, so that no batch stands for the table.
        history = np.append(history, np.asarray(error.history))
        left = None if num_iters is None else max(num_iters - len(history), 1)
        return on_all_rows(cast(Family, error.model), left)
    return q, np.append(history, losses)


def settle(q: Family, data: Dataset) -> Family:
    """Give sites that have only averaged recent batches one full step on all of a long table."""
    if data.n <= _MOST_AVERAGED:
        return q
    variational, hyper = partition_variational(q)
    padded = data.padded(shared_size(data.n))
    return eqx.combine(natural_gradient_step(variational, hyper, padded, None, 1.0)[0], hyper)


def shared_size(num_rows: int) -> int:
    """A size with room for `num_rows` that the other folds of a table are likely to share."""
    step = max(256, bucket_size(num_rows) // 16)
    return min(bucket_size(num_rows), -(-num_rows // step) * step)
