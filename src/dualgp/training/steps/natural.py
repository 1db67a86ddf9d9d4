"""A natural step on the sites, and an optimiser's on the hyperparameters."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import ArrayLike
from dualgp._numerics.linalg import Cholesky
from dualgp._numerics.programs import Program
from dualgp._sparse.basis import Basis
from dualgp._sparse.sites import Sites
from dualgp.natural_gradients.step import StepInfo, as_floor, as_rate, natural_loss, update_sites
from dualgp.objectives.bounds import check_model_and_data
from dualgp.objectives.losses import Loss
from dualgp.parameters import rewrap
from dualgp.training.steps.base import AbstractStep
from dualgp.training.steps.optimisers import Optimiser
from dualgp.variational_families.base import AbstractVariationalFamily


class NaturalGradientState(eqx.Module):
    """`sites` are whitened by `factor`, the Cholesky factor of `Kzz` at `params`."""

    iteration: Array
    params: Any
    optimiser: Any
    factor: Cholesky
    sites: Sites


class NaturalGradientStep(AbstractStep):
    """The step of `fit_natgrads`, which documents the arguments, for use in your own loop.

    `train_data` is the data or any one batch of it: it is checked against the model, and not kept.
    """

    optimiser: Optimiser
    loss: Loss
    natgrad_lr: Any
    decay: Any
    beta_floor: Any

    def __init__(
        self,
        model: Any,
        train_data: Any,
        *,
        objective: Any = None,
        optim: Any = None,
        natgrad_lr: Any = None,
        beta_floor: ArrayLike = 1e-8,
    ):
        check_model_and_data(model, train_data, "train_data")
        self.loss = natural_loss(objective, model, train_data)
        self.optimiser = Optimiser(optim, rewrap(model), moves_q=False)
        # A constant is the default with no decay, so that the two share compiled code.
        natgrad_lr, decay = (0.1, 1 / 400) if natgrad_lr is None else (natgrad_lr, 0.0)
        is_schedule, self.decay = callable(natgrad_lr), np.float64(decay)
        self.natgrad_lr = Program(natgrad_lr, np.int64(0)) if is_schedule else as_rate(natgrad_lr)
        self.beta_floor = as_floor(beta_floor, model)

    def rate_at(self, iteration: Array, batch: Dataset) -> Array:
        if callable(self.natgrad_lr):
            return jnp.asarray(self.natgrad_lr(iteration), jnp.float64)
        # Sites remember about 2 / rate batches, so the rate falls until that is all of the data.
        lowest = self.natgrad_lr / (1 + self.decay * iteration)
        return jnp.clip(batch.n / batch.n_total, lowest, self.natgrad_lr)

    def initial_state(self) -> NaturalGradientState:
        coordinates = self.optimiser.coordinates
        params = coordinates.initial()
        basis = coordinates.hyperparameters(params).factorise()
        sites = coordinates.start.sites(basis)
        optimiser = self.optimiser.init(params)
        return NaturalGradientState(jnp.zeros((), int), params, optimiser, basis.factor, sites)

    def advance(self, state: Any, batch: Dataset) -> tuple[NaturalGradientState, StepInfo]:
        coordinates = self.optimiser.coordinates
        family, basis = coordinates.start, self._basis(state)
        rate = self.rate_at(state.iteration, batch)
        update = update_sites(family, basis, state.sites, batch, self.loss, rate, self.beta_floor)
        loss, gradient = coordinates.loss(
            state.params, update.bound, update.gradient, self.loss.scale
        )
        # While the sites lag far behind the data the gradient is huge and says little. At full
        # strength it would fill an adaptive optimiser's memory, and slow every later step.
        sites_move = callable(self.natgrad_lr) or rate > 0
        trust = jnp.where(sites_move, jnp.maximum(1.0, 2 * update.lag) ** -2, 1.0)
        gradient = jax.tree.map(lambda part: trust * part, gradient)
        params, optimiser = self.optimiser.step(state.params, state.optimiser, gradient)
        moved = coordinates.hyperparameters(params).factorise()
        sites = family.transport.carry(update.sites, basis, moved)
        state = NaturalGradientState(state.iteration + 1, params, optimiser, moved.factor, sites)
        return state, eqx.tree_at(lambda info: info.loss, update.info, loss)

    def model_of(self, state: Any) -> AbstractVariationalFamily:
        q = self.optimiser.coordinates.model(state.params)
        return q.with_sites(self._basis(state), state.sites)

    def start(self) -> AbstractVariationalFamily:
        return self.optimiser.coordinates.start

    def learned(self, state: Any) -> Any:
        return state.params, state.sites

    def _basis(self, state: NaturalGradientState) -> Basis:
        return Basis(self.optimiser.coordinates.hyperparameters(state.params), state.factor)
