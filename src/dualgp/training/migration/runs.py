"""Resume a checkpoint that other software wrote, whose record of its run cannot be compared."""

import dataclasses
from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, PyTree

from dualgp._data.dataset import Dataset
from dualgp.objectives.losses import as_written
from dualgp.training.sources.batches import AbstractSource
from dualgp.training.sources.shuffling import batches_per_epoch
from dualgp.training.steps.base import AbstractStep
from dualgp.training.steps.optimisers import Optimiser

_REPLAYED = 4


def replay(
    step: AbstractStep, source: AbstractSource, saved: np.ndarray, like_0_1: Callable | None = None
) -> Bool[np.ndarray, " steps"]:
    """Whether each of the first steps of this run gives the `saved` loss.

    `like_0_1(batch)` gives the step that release 0.1 took on a batch, which is then one of its own.
    """
    window, count = source.window(0, min(len(saved), _REPLAYED))
    state, losses = None, []
    for iteration in range(count):
        batch = _batch_at(window, np.int64(iteration))
        if like_0_1 is not None:
            step = like_0_1(batch := _as_it_was_padded(batch, iteration, source.epoch_rows))
        state, info = step(state or step.init(), batch)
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


def from_format_1(run: dict, step: PyTree, source: AbstractSource, score: Callable) -> dict | None:
    """A run of release 0.1 in today's terms, or `None` if it is not that of `step`."""
    (info,), scale = run["infos"], float(step.loss.scale(source.example))
    matches = replay(step, source, info.loss, lambda _: step)
    is_alike = bool(matches.all())
    if not hasattr(step, "optimiser"):  # The first move of L-BFGS used to depend on the scale.
        is_ours = is_alike or (scale != 1 and matches[0])
    else:
        is_alike = is_alike or bool(replay(step, source, info.loss, partial(_scaled, step)).all())
        is_ours = is_alike or (
            step.reader and replay(step, source, info.loss, partial(_as_written, step)).all()
        )
        for name in ("state", "best_state"):
            run[name] = _converted(step.optimiser, run[name], scale, is_alike)
    if not is_ours or (
        run["checked_at"] and not np.isclose(score(run["best_state"]), run["best_score"])
    ):
        return None
    unknown = np.full(len(info.loss), np.nan)
    return {**run, "infos": [dataclasses.replace(info, gradient_scale=unknown)]}


def _scaled(step: PyTree, batch: Dataset) -> AbstractStep:
    """Release 0.1 gave the optimiser the gradient of a multiple of a bound as it was."""
    update = Partial(_update_at_scale, step.optimiser.rule.update, step.loss.scale(batch))
    return eqx.tree_at(lambda step: step.optimiser.rule.update, step, update)


def _update_at_scale(update: Callable, scale: Array, gradient: PyTree, *rest: PyTree) -> tuple:
    return update(jax.tree.map(lambda part: scale * part, gradient), *rest)


def _as_written(step: PyTree, batch: Dataset) -> AbstractStep:
    """On a loss that it did not recognise, release 0.1 used no scale, floor or whitening."""
    coordinates = step.optimiser.coordinates._replace(whitens=False)
    optimiser = eqx.tree_at(lambda optimiser: optimiser.coordinates, step.optimiser, coordinates)
    floor = {"beta_floor": None} if hasattr(step, "beta_floor") else {}
    loss = as_written(step.reader.objective, step.start(), batch)
    return step.fixed(loss)._replace(optimiser=optimiser, **floor)


def _converted(optimiser: Optimiser, state: PyTree, scale: float, was_whitened: bool) -> PyTree:
    """The optimiser's memory as if it had seen the gradients over `scale`."""
    params, coordinates = state.params, optimiser.coordinates

    def after(size: float) -> PyTree:
        gradient = jax.tree.map(lambda part: jnp.full_like(part, size), params)
        return optimiser.rule.update(gradient, optimiser.init(params), params, jnp.ones(()))[1]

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
