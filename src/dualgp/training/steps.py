"""Pure training steps: `step(state, batch) -> (state, info)`, where a state is only arrays."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dualgp.arrays import ArrayLike
from dualgp.compilation import compiled, with_one_blas_thread
from dualgp.dataset import Dataset
from dualgp.linalg import Cholesky
from dualgp.losses import Loss, check_sign, recognise
from dualgp.natural_gradients import (
    StepInfo,
    as_floor,
    as_rate,
    natural_loss,
    update_sites,
)
from dualgp.objectives import check_model_and_data, conjugate_sites
from dualgp.one_pass import one_pass
from dualgp.parameters import log_prior, rewrap, trainable_mask
from dualgp.posterior import Basis, Design
from dualgp.rows import Rows
from dualgp.sites import Sites
from dualgp.training.optimisers import Optimiser
from dualgp.training.programs import Program
from dualgp.transports import Linearisation
from dualgp.variational_families import AbstractVariationalFamily, WhitenedVariationalGaussian


class AbstractStep(eqx.Module):
    """What the loop runs. Every state has an `iteration`, which counts the steps taken."""

    def init(self) -> Any:
        """The state before the first step."""
        return _init(self)

    def __call__(self, state: Any, batch: Dataset) -> tuple[Any, StepInfo]:
        """One step on a `Dataset`. Give a mini-batch its `n_total`."""
        return with_one_blas_thread(_advance, self.start().num_inducing, self, state, batch)

    def model(self, state: Any) -> AbstractVariationalFamily:
        """The model that `state` stands for."""
        return _model(self, state)

    def is_done(self, state: Any) -> Any:
        return False

    def warn_if_unfinished(self, state: Any) -> None:
        """Called on the last state of a run that was not interrupted."""

    @abc.abstractmethod
    def start(self) -> AbstractVariationalFamily:
        """The model before training."""

    @abc.abstractmethod
    def learned(self, state: Any) -> Any:
        """The arrays in `state` that must be finite for the model to be."""

    @abc.abstractmethod
    def initial_state(self) -> Any: ...

    @abc.abstractmethod
    def advance(self, state: Any, batch: Dataset) -> tuple[Any, StepInfo]: ...

    @abc.abstractmethod
    def model_of(self, state: Any) -> AbstractVariationalFamily: ...


@compiled
def _init(step: AbstractStep) -> Any:
    # A weakly typed leaf would make the second call of the loop compile again.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), step.initial_state())


_advance = compiled(lambda step, state, batch: step.advance(state, batch))
_model = compiled(lambda step, state: step.model_of(state))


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


class GradientState(eqx.Module):
    iteration: Array
    params: Any
    optimiser: Any


class GradientStep(AbstractStep):
    """The step of `fit`, which documents the arguments, for use in your own loop."""

    optimiser: Optimiser
    loss: Loss
    original: AbstractVariationalFamily | None
    collapsed_on: Dataset | None

    def __init__(self, model: Any, train_data: Any, *, objective: Any = None, optim: Any = None):
        check_model_and_data(model, train_data, "train_data")
        model = rewrap(model)
        self.loss = recognise(objective, model, train_data)
        is_free = jax.tree.leaves(trainable_mask(model.stored_nodes()))
        moves_q = any(is_free) and not self.loss.is_collapsed
        if moves_q and model.stores_sites:
            raise TypeError(
                "fit takes plain gradient steps, which do not keep the sites of a "
                "DualVariationalGaussian valid. Use fit_natgrads or fit_lbfgs."
            )
        if not self.loss.is_collapsed:
            check_sign(self.loss, model, train_data)
        # Steps of one size cannot suit the moments of u, whose scales span those of Kzz.
        optimiser = Optimiser(optim, model, moves_q)
        is_unit_free = optimiser.coordinates.units is not None
        whitens = is_unit_free and moves_q and all(is_free) and self.loss.custom is None
        self.original = model if whitens else None
        self.collapsed_on = train_data if self.loss.is_collapsed and all(is_free) else None
        if whitens:
            model = _convert(model, WhitenedVariationalGaussian(model.model, model.inducing_inputs))
            optimiser = Optimiser(optim, model, moves_q)
        self.optimiser = optimiser

    def start(self) -> AbstractVariationalFamily:
        return self.original or self.optimiser.coordinates.start

    def learned(self, state: Any) -> Any:
        return state.params

    def initial_state(self) -> GradientState:
        params = self.optimiser.coordinates.initial()
        return GradientState(jnp.zeros((), int), params, self.optimiser.init(params))

    def advance(self, state: Any, batch: Dataset) -> tuple[GradientState, StepInfo]:
        is_plain = self.loss.term is not None and not self.loss.is_collapsed
        has_closed_form = is_plain and not self.start().stores_sites
        differentiate = self._in_one_pass if has_closed_form else self._by_autodiff
        loss, gradient = differentiate(state.params, batch)
        moved = self.optimiser.step(state.params, state.optimiser, gradient)
        return GradientState(state.iteration + 1, *moved), plain_info(loss)

    def _by_autodiff(self, params: Any, batch: Dataset) -> tuple[Array, Any]:
        def total(params: Any) -> Array:
            q = self.optimiser.coordinates.model(params)
            return self.loss(q, batch) - self.loss.scale * log_prior(q)

        return jax.value_and_grad(total)(params)

    def _in_one_pass(self, params: Any, batch: Dataset) -> tuple[Array, Any]:
        assert self.loss.term is not None
        coordinates, scale = self.optimiser.coordinates, self.loss.scale
        q, basis = coordinates.model(params), coordinates.hyperparameters(params).factorise()
        point = Linearisation.at(basis, q.posterior(basis))
        result = one_pass(Design(basis, Rows.of(batch)), point, self.loss.term, q.transport)

        def tangent_loss(params: Any) -> Array:
            """Has the loss's gradient in `q(u)`: the target sites stand in for the rows."""
            posterior = coordinates.model(params).posterior(basis)
            return scale * (posterior.kl() - result.target.expected_log(posterior))

        loss, gradient = coordinates.loss(params, result.bound, result.gradient, scale)
        return loss, jax.tree.map(jnp.add, gradient, jax.grad(tangent_loss)(params))

    def model_of(self, state: Any) -> AbstractVariationalFamily:
        q = self.optimiser.coordinates.model(state.params)
        if self.original is not None:
            return _convert(q, self.original)
        if self.collapsed_on is None:
            return q
        # The collapsed bound never looks at q(u), so the one that it stands for is put in here.
        basis = q.hyperparameters().factorise()
        return q.with_sites(basis, conjugate_sites(Design(basis, Rows.of(self.collapsed_on)))[1])


@compiled
def _convert(q: AbstractVariationalFamily, like: AbstractVariationalFamily) -> Any:
    """`q` in the family of `like`."""
    basis = q.hyperparameters().factorise()
    like = eqx.tree_at(lambda q: (q.model, q.inducing_inputs), like, (q.model, q.inducing_inputs))
    return like.with_sites(basis, q.sites(basis))


def plain_info(loss: Array) -> StepInfo:
    """The info of a step that has no rate, guard or floor to report."""
    return StepInfo(loss, jnp.zeros(()), jnp.array(False), jnp.zeros((), int))
