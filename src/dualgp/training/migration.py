"""Resume a checkpoint that other software wrote, whose record of its run cannot be compared."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from dualgp._data.dataset import Dataset
from dualgp.objectives.losses import NEGATIVE_ELBO
from dualgp.parameters import log_prior
from dualgp.training.sources.batches import AbstractSource
from dualgp.training.sources.shuffling import batches_per_epoch
from dualgp.training.steps.base import AbstractStep
from dualgp.training.steps.optimisers import Optimiser

_REPLAYED = 4


def replay(
    step: AbstractStep, source: AbstractSource, saved: np.ndarray, is_format_1: bool = False
) -> Bool[np.ndarray, " steps"]:
    """Whether each of the first steps of this run gives the `saved` loss."""
    window, count = source.window(0, min(len(saved), _REPLAYED))
    state, losses = step.init(), []
    for iteration in range(count):
        batch = _batch_at(window, np.int64(iteration))
        if is_format_1:
            batch = _as_it_was_padded(batch, iteration, source.epoch_rows)
        state, info = step(state, batch)
        losses.append(info.loss)
    return np.isclose(losses, saved[:count], rtol=1e-6, atol=0)


_batch_at = eqx.filter_jit(lambda window, iteration: window.at(iteration).unpadded())


def _as_it_was_padded(batch: Dataset, iteration: int, num_rows: int) -> Dataset:
    """Release 0.1 filled a short batch with weightless copies of its first row."""
    per_epoch, turns = batches_per_epoch(num_rows, batch.n), np.arange(batch.n)
    is_own = iteration % per_epoch + per_epoch * turns < num_rows
    if num_rows % batch.n == 0:
        return batch
    rows, factor = batch.take(turns * is_own), is_own * (per_epoch * batch.n / num_rows)
    return rows.replace(weights=factor if rows.weights is None else factor * rows.weights)


def as_in_format_1(run: dict) -> dict:
    """A run without what format 1 did not store."""
    return {**run, "infos": [eqx.tree_at(lambda i: i.gradient_scale, run["infos"][0], None)]}


def from_format_1(run: dict, step: AbstractStep, source: AbstractSource) -> dict | None:
    """A run of release 0.1 in today's terms, or `None` if it is not that of `step`."""
    (info,), scale = run["infos"], float(step.loss.scale(source.example))
    matches = replay(step, source, info.loss, is_format_1=True)
    if not matches.all():
        # That release stepped in another way on some losses, and weighed their priors by 1.
        excess = (scale - 1) * float(log_prior(step.start()))
        is_alike = matches[0] or replay(step, source, info.loss[:1] - excess, is_format_1=True)[0]
        if not is_alike or eqx.tree_equal(step.loss.in_numbers(source.example), NEGATIVE_ELBO):
            return None
    if (optimiser := getattr(step, "optimiser", None)) is not None:
        for name in ("state", "best_state"):
            run[name] = _converted(optimiser, run[name], scale, bool(matches.all()))
    unknown = np.full(len(info.loss), np.nan)
    return {**run, "infos": [dataclasses.replace(info, gradient_scale=unknown)]}


def _converted(optimiser: Optimiser, state: PyTree, scale: float, was_whitened: bool) -> PyTree:
    """The optimiser's memory as if it had seen the gradients over `scale`."""
    params, coordinates = state.params, optimiser.coordinates

    def after(size: float) -> PyTree:
        gradient = jax.tree.map(lambda part: jnp.full_like(part, size), params)
        return optimiser.update(gradient, optimiser.init(params), params, jnp.ones(()))[1]

    def rescaled(saved: Array, once: Array, twice: Array) -> Array:
        degrees = [d for d in (1, 2) if eqx.is_inexact_array(saved) and jnp.any(once != 0)]
        degrees = [d for d in degrees if jnp.allclose(twice, 2**d * once, atol=0)]
        return saved / scale ** degrees[0] if degrees else saved

    memory = state.optimiser
    memory = memory if scale == 1 else jax.tree.map(rescaled, memory, after(1e-6), after(2e-6))
    if coordinates.whitens and not was_whitened:  # Then its memory of q(u) is of no use either.
        params = coordinates.of(coordinates.filled(params))
        memory = optimiser.init(params)
    return dataclasses.replace(state, params=params, optimiser=memory)
